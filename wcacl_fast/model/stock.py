"""Reading a model of `transformers`, from the hub or from a folder, with whatever head it has."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
import transformers
from huggingface_hub import is_offline_mode
from huggingface_hub import utils as hub
from huggingface_hub.errors import GatedRepoError
from tokenizers import Tokenizer
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, cached_file

from wcacl_fast import clock
from wcacl_fast.errors import InputError
from wcacl_fast.model.encoders import PackedEncoder

if TYPE_CHECKING:  # it takes a second and a half to import
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

SEQUENCES, TOKENS, SPANS = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
_BY_LAYER = ("layer_types", "mlp_layer_types", "attention_window", "attn_layers")  # keys that may be lists
_OF_A_HEAD = re.compile(r"(classifier|score|qa_outputs)\.")


class StockModel(NamedTuple):
    model: "PreTrainedModel"
    weights: dict[str, Tensor]  # without those that its files lack
    purpose: str | None  # SEQUENCES, TOKENS or SPANS, if it was trained for one of them
    tokenizer: PreTrainedTokenizerBase
    is_cut: bool  # whether it has lost its top layers, which any head of its own was trained to read


@contextmanager
def quietly() -> Iterator[None]:
    """Loading reports unused weights, which alarms for no reason, and draws random ones for missing heads.

    The process may be someone else's, so it gets back its logging and its generator.
    """
    verbosity, had_bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    hub_had_bars = not hub.are_progress_bars_disabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()
        if hub_had_bars == hub.are_progress_bars_disabled():
            (hub.enable_progress_bars if hub_had_bars else hub.disable_progress_bars)()


def commit_of(name: str, revision: str | None) -> str | None:
    """All of a hub model's files are then read at that commit, though its branch may move meanwhile."""
    if Path(name).is_dir():
        if revision:
            raise InputError(f"model.revision is for a model on the hub, and {name} is a folder. Remove it.")
        return None
    try:
        with quietly(), clock.fetching():
            return Path(str(cached_file(name, CONFIG_NAME, revision=revision))).parent.name
    except Exception as error:  # the hub's client has no one base class
        asked = f"{name!r} at model.revision {revision!r}" if revision else repr(name)
        raise InputError(f"model.encoder: cannot load {asked}: {_explained(error, name)}") from error


def read_stock(
    name: str,
    commit: str | None,
    packed: Mapping[str, type[PackedEncoder]],
    dropout: float | None,
    layers: int | None,
    random_seed: int | None,
) -> StockModel:
    """`dropout`, if given, replaces every rate of the encoder. With a `random_seed`, no weights are read."""
    try:
        with quietly():
            config = _config(name, commit, dropout)
            if is_cut := bool(layers and layers != config.num_hidden_layers):
                _keep_lowest(config, layers or 0, name)
            if random_seed is None:
                encoder = packed.get(config.model_type, PackedEncoder)
                model, missing, purpose = _trained(name, commit, config, encoder)
            else:
                torch.default_generator.manual_seed(random_seed)
                model = transformers.AutoModel.from_config(
                    config, dtype=torch.float32, trust_remote_code=False
                )
                missing, purpose = set(), None
            with clock.fetching():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    name, revision=commit, trust_remote_code=False
                )
        _require_whole(model, missing, tokenizer)
    except InputError:
        raise
    except Exception as error:  # the hub's client and the readers of each file share no base class
        raise InputError(f"model.encoder: cannot load {name!r}: {_explained(error, name)}") from error
    weights = {key: value for key, value in model.state_dict().items() if key not in missing}
    return StockModel(model, weights, purpose, tokenizer, is_cut)


def read_tokenizer(name: str) -> Tokenizer:
    """Fetches none of the weights. It neither pads nor cuts."""
    try:
        with quietly(), clock.fetching():
            tokenizer = Tokenizer.from_file(str(cached_file(name, "tokenizer.json")))
    except OSError as error:
        raise InputError(f"model.encoder: cannot load {name!r}: {_explained(error, name)}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _explained(error: Exception, name: str) -> str:
    """Gives the cause and the remedy in one line."""
    if isinstance(error.__cause__ or error, GatedRepoError):
        return (
            f"it is gated. Ask for access at https://huggingface.co/{name}, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        )
    lines = (str(error).strip() or type(error).__name__).splitlines()
    # The hub's later lines hold its remedy. Those of other errors list hundreds of architectures.
    cause = " ".join(filter(None, lines) if isinstance(error, OSError) else lines[:1]).rstrip(".")
    remedy = "Check the name and the network, or give a folder that holds an encoder and its tokeniser."
    if is_offline_mode() and not Path(name).is_dir():
        remedy += " For a node with no network, `wcacl check` fetches it, with --for-gpu if that has a GPU."
    return f"{cause}. {remedy}"


def with_a_row_for_every_token(stock: StockModel) -> StockModel:
    """A tokeniser may have gained tokens that the weights know nothing of. Each starts as the average one."""
    rows = getattr(stock.model.config, "vocab_size", None)
    tokens = max(stock.tokenizer.get_vocab().values()) + 1
    if rows is None or tokens <= rows:
        return stock
    log.warning(
        "The tokeniser has %d tokens more than the encoder has embeddings. They get new ones.", tokens - rows
    )
    with quietly():
        table = stock.model.resize_token_embeddings(tokens, mean_resizing=False).weight.data
    table[rows:] = table[:rows].mean(0)
    return stock


def _trained(
    name: str, commit: str | None, config: PretrainedConfig, encoder: type[PackedEncoder]
) -> tuple["PreTrainedModel", set[str], str | None]:
    """The model, the weights that its files lack, and its purpose."""
    architecture = (config.architectures or [""])[0]
    purpose = next((each for each in (SEQUENCES, TOKENS, SPANS) if architecture.endswith(each)), None)
    auto_class = getattr(transformers, f"AutoModel{purpose}" if purpose else encoder.loads_as)
    with clock.fetching():
        model, report = auto_class.from_pretrained(
            name,
            revision=commit,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,  # or on a GPU it would download code from the hub, and fail without a network
            output_loading_info=True,
        )
    if unused := sorted(filter(_OF_A_HEAD.match, report["unexpected_keys"])):
        log.warning(
            "%s has a trained head (%s) that is not used, since the `architectures` in its config.json name "
            "no classifier or model for question answering.",
            *(name, unused[0]),
        )
    return model, set(report["missing_keys"]), purpose


def _config(name: str, commit: str | None, dropout: float | None) -> PretrainedConfig:
    config = transformers.AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=False)
    only_generates = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if only_generates or config.is_encoder_decoder or getattr(config, "is_decoder", False):
        raise ValueError(f"this {config.model_type} model generates text, and is not an encoder")
    if getattr(config, "attention_type", None) == "block_sparse":
        # BigBird would switch to this for good, at its first short text.
        config.attention_type = "original_full"
    if dropout is not None:
        rates = [key for key, value in vars(config).items() if "drop" in key and type(value) in (int, float)]
        config.update({key: dropout for key in rates if "layerdrop" not in key})
    return config


def _keep_lowest(config: PretrainedConfig, layers: int, name: str) -> None:
    """`transformers` then builds the shallower model, and passes over the other layers' weights."""
    if layers > config.num_hidden_layers:
        raise InputError(f"model.layers is {layers}, but {name} has {config.num_hidden_layers}. Lower it.")
    if getattr(config, "num_hidden_groups", 1) > 1 or hasattr(config, "block_sizes"):  # ALBERT and Funnel
        raise InputError(f"model.layers: the layers of {name} come in groups, and cannot be cut. Remove it.")
    lists = {key: value for key in _BY_LAYER if isinstance(value := getattr(config, key, None), list | tuple)}
    config.update({"num_hidden_layers": layers} | {key: value[:layers] for key, value in lists.items()})


def _require_whole(model: "PreTrainedModel", missing: set[str], tokenizer: PreTrainedTokenizerBase) -> None:
    """`transformers` makes up for missing weights, or a missing vocabulary, without failing."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if absent := sorted(key for key in missing if key.startswith(prefix) and "pooler" not in key):
        raise ValueError(f"its weights lack {absent[0]}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokeniser files")

"""Starting points: a model on the hub, a folder, or an earlier run."""

import copy
import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from wcacl_fast.data.examples import CLASSIFIER, Head
from wcacl_fast.errors import InputError
from wcacl_fast.model.families import family_of
from wcacl_fast.model.heads import Dense, Heads
from wcacl_fast.model.network import Network
from wcacl_fast.model.packed import PackedEncoder
from wcacl_fast.model.padded import PaddedEncoder
from wcacl_fast.model.storage import HEAD_NAMES, MODEL_FOLDER, load_heads, own_pooler

log = logging.getLogger(__name__)

_QA_HEAD = Head("qa", "qa", ("start", "end"))
_CLASSES_WITH_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


@dataclass(frozen=True)
class Pretrained:
    tokenizer: PreTrainedTokenizerBase
    encoder: PackedEncoder | PaddedEncoder
    pooler: Dense | None
    heads: dict[Head, Dense]
    classifier: tuple[Head, Dense] | None = None  # a hub model's, which has no task's name
    is_a_run: bool = False

    @property
    def known_heads(self) -> dict[str, Head]:
        return {head.name: head for head in self._trained}

    @property
    def _trained(self) -> dict[Head, Dense]:
        return self.heads | dict([self.classifier] if self.classifier else [])

    def checksum(self) -> int:
        """Of the weights as they are now. Their names and order may change with `transformers`."""
        layers = [*self._trained.values(), self.pooler or ()]
        tensors = [*self.encoder.parameters(), *(part for layer in layers for part in layer)]
        sums = sorted(zlib.crc32(tensor.detach().contiguous().numpy().data) for tensor in tensors)
        return zlib.crc32(str(sums).encode())

    def require_faithful(self) -> None:
        """For a new run. One that exists was trained as the encoder is computed now, and so is right."""
        config, key = self.encoder.config, "position_embedding_type"
        written = getattr(config, key, None) or "absolute"
        if written != "absolute" and not self.is_a_run and not hasattr(type(config)(), key):
            raise InputError(
                f"model.encoder: {config.name_or_path} sets {key} to {written!r}, which `transformers` no "
                f"longer computes for {config.model_type}: it would run as if positions were absolute, and "
                "not as it was trained. Choose another encoder."
            )

    def has_trained(self, head: Head) -> bool:
        return bool(self._trained_rows(head))

    def network(
        self, heads: Sequence[Head] = (), dropouts: Mapping[str, float] | None = None, seed: int = 0
    ) -> Network:
        """The encoder itself, not a copy, under the heads that it has and those asked for."""
        config, generator = self.encoder.config, torch.Generator().manual_seed(seed)

        def fresh(outputs: int) -> Dense:
            weight = torch.randn(outputs, config.hidden_size, generator=generator)
            return Dense(weight * getattr(config, "initializer_range", 0.02), torch.zeros(outputs))

        pooler = self.pooler or fresh(config.hidden_size)
        matrices = {}
        for head in {head.name: head for head in (*self.heads, *heads)}.values():
            matrices[head] = dense = fresh(len(head.labels))
            trained = self._trained_rows(head)
            for row, (weight, bias) in trained.items():
                dense.weight[row], dense.bias[row] = weight, bias
            if not trained and (theirs := self._classifier_for(head)):
                log.warning(
                    "Task %r gets a new head: its labels %s are not those of the encoder's classifier, %s.",
                    *(head.name, list(head.labels), list(theirs.labels)),
                )
        family = family_of(config)
        activation = family.pooler_activation if family else "tanh"
        return Network(self.encoder, Heads(matrices, pooler, activation, dropouts or {}))

    def _classifier_for(self, head: Head) -> Head | None:
        theirs = self.known_heads.get(CLASSIFIER)
        return theirs if theirs and theirs.kind == head.kind else None

    def _trained_rows(self, head: Head) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """Labels are matched by name: two models may order the same labels differently."""
        if known := self.known_heads.get(head.name):
            return dict(enumerate(zip(*self._trained[known], strict=True)))  # new labels come last
        if (theirs := self._classifier_for(head)) is None:
            return {}
        dense = self._trained[theirs]
        if head.kind == "regression":  # its one output needs no name, and predicts what it did before
            return {0: (dense.weight[0] / head.deviation, (dense.bias[0] - head.mean) / head.deviation)}
        wanted, given = ([label.casefold() for label in each.labels] for each in (head, theirs))
        if sorted(wanted) != sorted(given) and wanted[: len(given)] != given:
            return {}
        return {wanted.index(label): row for label, row in zip(given, zip(*dense, strict=True), strict=True)}


def load_pretrained(name: str, dropout: float | None = None) -> Pretrained:
    """`dropout`, if given, replaces every rate of the encoder."""
    folder = Path(name, MODEL_FOLDER) if Path(name, MODEL_FOLDER, HEAD_NAMES).is_file() else Path(name)
    model, missing, tokenizer = _download(str(folder) if folder.is_dir() else name, dropout)
    backbone, family = model.base_model, family_of(model.config)
    weights = {key: value for key, value in model.state_dict().items() if key not in missing}

    def dense(prefix: str) -> Dense | None:
        parts = weights.get(f"{prefix}.weight"), weights.get(f"{prefix}.bias")
        return None if parts[0] is None or parts[1] is None else Dense(parts[0], parts[1])

    own = next((key for key, module in model.named_modules() if module is own_pooler(backbone)), "")
    pooler = (dense(family.pooler) if family else None) or dense(own)
    heads = {_QA_HEAD: span} if (span := dense("qa_outputs")) else {}
    classifier = None
    if is_a_run := (folder / HEAD_NAMES).is_file():
        pooler, heads = load_heads(folder)
    else:
        classifier = _classifier(model, dense)

    if family:
        encoder = PackedEncoder(model.config, family, backbone.state_dict())
        return Pretrained(
            tokenizer, encoder, copy.deepcopy(pooler), copy.deepcopy(heads), classifier, is_a_run
        )
    log.warning("%s runs padded, which is slower: only BERT, DistilBERT and RoBERTa run packed.", name)
    return Pretrained(tokenizer, PaddedEncoder(backbone), pooler, heads, classifier, is_a_run)


def _classifier(model: PreTrainedModel, dense: Callable[[str], Dense | None]) -> tuple[Head, Dense] | None:
    config, family = model.config, family_of(model.config)
    tags = type(model).__name__.endswith("ForTokenClassification")
    if not (family or _classifies_as_we_do(model, tags)):
        if tags or type(model).__name__.endswith("ForSequenceClassification"):
            log.warning(
                "The classifier of this %s model is built unlike ours, and is not used.", config.model_type
            )
        return None
    if (matrix := dense(family.classifier if family and not tags else "classifier")) is None:
        return None
    labels = tuple(config.id2label[row] for row in range(len(matrix.bias)))
    if tags:
        kind = "tagging"
    elif config.problem_type == "multi_label_classification":
        kind = "multilabel"
    else:
        kind = "classification" if len(labels) > 1 else "regression"
    return Head(CLASSIFIER, kind, labels), matrix


def _classifies_as_we_do(model: PreTrainedModel, tags: bool) -> bool:
    """With one matrix, on every token or else on the encoder's own pooler."""
    added = {name for name, _ in model.named_parameters() if not name.startswith(model.base_model_prefix)}
    pools = own_pooler(model.base_model) is not None
    return added == {"classifier.weight", "classifier.bias"} and (tags or pools)


def _download(name: str, dropout: float | None) -> tuple[PreTrainedModel, set[str], PreTrainedTokenizerBase]:
    """The model with whatever head it has, the weights that its files lack, and its tokeniser."""
    transformers.logging.set_verbosity_error()  # its report on unused weights alarms for no reason
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _require_encoder(config)
        if dropout is not None:
            rates = [
                key for key, value in vars(config).items() if "drop" in key and type(value) in (int, float)
            ]
            config.update({key: dropout for key in rates if "layerdrop" not in key})
        architecture = (config.architectures or [""])[0]
        suffix = next((suffix for suffix in _CLASSES_WITH_HEADS if architecture.endswith(suffix)), "")
        model, report = getattr(transformers, f"AutoModel{suffix}").from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        _require_whole(model, report["missing_keys"], tokenizer)
    except Exception as error:  # the hub's client and the readers of each file share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(
            f"model.encoder: cannot load {name!r}: {cause}. Check the name and the network, or give a folder "
            "that holds an encoder and its tokeniser."
        ) from error
    return model, set(report["missing_keys"]), tokenizer


def _require_encoder(config: PretrainedConfig) -> None:
    only_generates = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if only_generates or config.is_encoder_decoder or getattr(config, "is_decoder", False):
        raise ValueError(f"this {config.model_type} model generates text, and is not an encoder")


def _require_whole(model: PreTrainedModel, missing: set[str], tokenizer: PreTrainedTokenizerBase) -> None:
    """`transformers` makes up for missing weights, or a missing vocabulary, without failing."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if absent := sorted(key for key in missing if key.startswith(prefix) and "pooler" not in key):
        raise ValueError(f"its weights lack {absent[0]}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokeniser files")

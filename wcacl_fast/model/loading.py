"""Opens a starting point: a model on the hub, a folder, or an earlier run."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from wcacl_fast.data.examples import CLASSIFIER, Head
from wcacl_fast.errors import InputError
from wcacl_fast.model.activations import activation_named
from wcacl_fast.model.base import Base
from wcacl_fast.model.encoders import PACKED, Encoder, PackedEncoder, PaddedEncoder
from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.packed import UnsupportedVariant
from wcacl_fast.model.heads import LINEAR
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.pooling import PoolerDesign, Pooling, Weights
from wcacl_fast.model.network import OwnWeights
from wcacl_fast.model.sentence_modules import SentenceModules
from wcacl_fast.model.sentence_pooling import sentence_pooling
from wcacl_fast.model.stock import (
    SEQUENCES,
    SPANS,
    TOKENS,
    StockModel,
    commit_of,
    read_stock,
    with_a_row_for_every_token,
)
from wcacl_fast.model.storage import HEAD_NAMES, MODEL_FOLDER, load_heads, require_intact, stock_pooler

log = logging.getLogger(__name__)

_QA_HEAD = Head("qa", "qa", ("start", "end"))
# Their files name no prompt. The name may be the hub's, a folder's, or that of the hub's cache.
_E5 = re.compile(r"(^|/|--)(multilingual-)?e5-(small|base|large)(-v2)?(/snapshots/\w+)?/?$")
_TWO_LAYERS = (  # as the classifiers of `transformers` name them
    ("classifier.dense", "classifier.out_proj"),
    ("pre_classifier", "classifier"),
    ("pooler.dense", "classifier"),
)


def load_base(
    name: str,
    dropout: float | None = None,
    *,
    revision: str | None = None,
    layers: int | None = None,
    pooling: Pooling | Literal["auto"] | None = None,
    random_seed: int | None = None,
    unpadded: Sequence[str] | None = None,
    grows_table: bool = True,
    keeps_trained_parts: bool = True,
) -> Base:
    """`dropout`, if given, replaces every rate of the encoder. With a `random_seed`, the weights are new.

    `pooling` defaults to that of the model's own heads. `unpadded` narrows the families that run packed.
    A model that is cut to fewer `layers` loses its heads.
    """
    folder = Path(name, MODEL_FOLDER) if Path(name, MODEL_FOLDER, HEAD_NAMES).is_file() else Path(name)
    source = str(folder) if folder.is_dir() else name
    packed = {each: PACKED[each] for each in unpadded or PACKED}
    require_intact(folder)
    commit = commit_of(source, revision)
    stock = read_stock(source, commit, packed, dropout, layers, random_seed)
    if grows_table:
        stock = with_a_row_for_every_token(stock)
    pooler_name = _name_of_stock_pooler(stock)  # before the padded route takes it out
    encoder = _encoder(name, stock, packed)
    if keeps_trained_parts and not encoder.stock_classifier:
        encoder.stock_classifier = _observed_classifier(stock)
    if (folder / HEAD_NAMES).is_file() and random_seed is None:
        design, pooler, heads = load_heads(folder, encoder)
        if pooling not in (None, "auto", trained := design.pooling):
            raise InputError(
                f"model.pooling is {pooling!r}, but the heads of {name} were trained with {trained!r}. "
                "Remove the key, or start from that run's own starting point."
            )
        return Base(stock.tokenizer, encoder, design, pooler, {} if stock.is_cut else heads, is_a_run=True)
    base = _from_stock(source, commit, stock, encoder, pooler_name, pooling)
    if keeps_trained_parts:
        modules = SentenceModules(source, commit)
        base = replace(
            base, tokenizer=modules.with_its_case(base.tokenizer), trained_length=modules.trained_length()
        )
        if prefix := base.prefix or modules.default_prompt() or ("query: " if _E5.search(name) else None):
            encoder.config.text_prefix = prefix
        if random_seed is None and not base.known_heads:
            above, weights = modules.layers(base.design.pooling, is_chosen=pooling != "auto")
            design = PoolerDesign(base.design.pooling, on_sentences=False, layers=above)
            base = replace(base, design=design, pooler=weights) if above else base
    if stock.is_cut:
        return replace(base, heads={}, classifier=None, embeds_sentences=False)
    return base if random_seed is None else replace(base, embeds_sentences=False)


def _from_stock(
    name: str,
    commit: str | None,
    stock: StockModel,
    encoder: Encoder,
    pooler_name: str,
    pooling: Pooling | Literal["auto"] | None,
) -> Base:
    """With as much of the model's own pooler and head as suits the pooling."""
    layout = encoder.stock_classifier or StockClassifier(dense=pooler_name)
    pooler = _pooler(stock, layout) or _pooler(stock, layout._replace(dense=pooler_name))
    span = _last_layer(stock, layout.spans if stock.purpose == SPANS else "qa_outputs")
    heads = {_QA_HEAD: OwnWeights(span)} if span else {}
    classifier = _classifier(stock, encoder, pools=bool(pooler_name))
    trained_with = layout.pooler.pooling if classifier and stock.purpose == SEQUENCES else None
    as_sentences = sentence_pooling(name, commit) if pooling == "auto" and not trained_with else None
    if pooling == "auto":
        pooling = trained_with or as_sentences or layout.pooler.pooling
        log.info("model.pooling: %s calls for %r.", name, pooling)
    design = replace(layout.pooler, pooling=pooling or trained_with or "first")
    if trained_with not in (None, design.pooling):
        log.warning(
            "The classifier of %s was trained with model.pooling = %r, and is not used.", name, trained_with
        )
        classifier = None
    if design.pooling == "mean" and not (layout.can_average and pooler):  # no new layer comes between
        design, pooler = replace(design, on_sentences=False), None
    base = Base(stock.tokenizer, encoder, design, pooler, heads, classifier)
    return replace(base, commit=commit, embeds_sentences=as_sentences == "mean")


def _encoder(name: str, stock: StockModel, packed: Mapping[str, type[PackedEncoder]]) -> Encoder:
    backbone, reason = stock.model.base_model, f"only {', '.join(packed)} models run without padding"
    if architecture := packed.get(backbone.config.model_type):
        try:
            return architecture(backbone.config, backbone.state_dict())
        except UnsupportedVariant as variant:
            reason = str(variant)
    log.warning("%s runs padded, which is slower: %s.", name, reason)
    return PaddedEncoder(backbone)


@torch.no_grad()
def _observed_classifier(stock: StockModel) -> StockClassifier | None:
    """Finds two layers on the first token that give the model's own logits."""
    model, tokens = stock.model, torch.arange(5, 13)[None]
    for dense, output in _TWO_LAYERS:
        if stock.purpose == SEQUENCES and {f"{dense}.bias", f"{output}.bias"} <= stock.weights.keys():
            hidden = model.get_submodule(dense)(model.base_model(tokens).last_hidden_state[:, 0])
            errors = {
                name: (model.get_submodule(output)(activation_named(name)(hidden)) - model(tokens).logits)
                .abs()
                .max()
                for name in ("tanh", "gelu", "relu")
            }
            if errors[best := min(errors, key=errors.__getitem__)] < 1e-5:
                return StockClassifier(dense, output, pooler=PoolerDesign(activation=best))
    return None


def _name_of_stock_pooler(stock: StockModel) -> str:
    """Empty if the encoder has none."""
    linear = stock_pooler(stock.model.base_model)
    return next((name for name, module in stock.model.named_modules() if module is linear), "")


def _pooler(stock: StockModel, layout: StockClassifier) -> Weights | None:
    names = {
        "weight": f"{layout.dense}.weight",
        "bias": f"{layout.dense}.bias",
        "norm_weight": f"{layout.norm}.weight",
        "norm_bias": f"{layout.norm}.bias",
    }
    return _copied(stock, {part: names[part] for part in layout.pooler.parts})


def _last_layer(stock: StockModel, module: str) -> HeadWeights | None:
    parts = _copied(stock, {"weight": f"{module}.weight", "bias": f"{module}.bias"})
    return HeadWeights(LINEAR, parts) if parts else None


def _copied(stock: StockModel, names: Mapping[str, str]) -> Weights | None:
    """None unless all are there. Copies let go of the file that the whole model is mapped from."""
    if any(name not in stock.weights for name in names.values()):
        return None
    return {part: stock.weights[name].clone() for part, name in names.items()}


def _classifier(stock: StockModel, encoder: Encoder, pools: bool) -> tuple[Head, OwnWeights] | None:
    if stock.purpose not in (SEQUENCES, TOKENS):
        return None
    config, layout, tags = encoder.config, encoder.stock_classifier, stock.purpose == TOKENS
    if not (layout or (_adds_one_matrix(stock) and (tags or pools))):
        log.warning(
            "The classifier of this %s model is built unlike ours, and is not used.", config.model_type
        )
        return None
    if (matrix := _last_layer(stock, layout.output if layout and not tags else "classifier")) is None:
        return None
    labels = tuple(config.id2label[row] for row in range(len(matrix.parts["bias"])))
    if tags:
        kind = "tagging"
    elif config.problem_type == "multi_label_classification":
        kind = "multilabel"
    else:
        kind = "classification" if len(labels) > 1 else "regression"
    return Head(CLASSIFIER, kind, labels), OwnWeights(matrix)


def _adds_one_matrix(stock: StockModel) -> bool:
    model = stock.model
    added = {name for name, _ in model.named_parameters() if not name.startswith(model.base_model_prefix)}
    return added == {"classifier.weight", "classifier.bias"}

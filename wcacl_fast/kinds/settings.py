"""What a task's settings come to, once its preset and the model's heads have had their say."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from wcacl_fast.data.examples import Head
from wcacl_fast.data.presets import Preset, preset_of
from wcacl_fast.errors import suggest
from wcacl_fast.kinds.base import Kind, refusal
from wcacl_fast.kinds.classification import Classification
from wcacl_fast.kinds.multilabel import Multilabel
from wcacl_fast.kinds.qa import SpanQA
from wcacl_fast.kinds.ranking import Ranking
from wcacl_fast.kinds.regression import Regression
from wcacl_fast.kinds.tagging import Tagging
from wcacl_fast.terms import COMPARING_HEADS, ERRORS, SAN

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

KINDS: dict[str, type[Kind]] = {
    kind.name: kind for kind in (Classification, Multilabel, Regression, Ranking, SpanQA, Tagging)
}
HEAD_DROPOUT = 0.1


def resolved(config: TaskConfig) -> TaskConfig:
    """The settings with their kind and dropout filled in. It reads no data."""
    preset = preset_of(config)
    dropouts = (config.dropout, preset.dropout if preset else None, HEAD_DROPOUT)
    dropout = next(rate for rate in dropouts if rate is not None)
    config = config.replace(kind=preset.kind if preset else config.kind, dropout=dropout)
    if mistake := _mistake(config, preset):
        raise refusal(config, mistake)
    return config


def labels_pairs(config: TaskConfig) -> bool:
    """Whether each label is of two texts as a whole. `config` is `resolved`."""
    preset = preset_of(config)
    has_two = len(preset.columns.text if preset else config.text) == 2
    return has_two and not (config.joins_texts or KINDS[config.kind].per_token)


def labels_one_text(config: TaskConfig) -> bool:
    """Whether each label is of a single text as a whole. `config` is `resolved`."""
    return not (labels_pairs(config) or KINDS[config.kind].per_token)


def _mistake(config: TaskConfig, preset: Preset | None) -> str | None:
    kind = KINDS[config.kind]
    for key, value in config:
        takers = [other.name for other in KINDS.values() if key in other.keys]
        if value is not None and takers and kind.name not in takers:
            return f"`{key}` is for the kinds {takers}, and this is {kind.name!r}. Remove it, or set `kind`."
    for metric in config.metric or ():
        if metric not in kind.known_metrics:
            return f"the kind {kind.name!r} has no metric {metric!r}. {suggest(metric, kind.known_metrics)}"
    if len({metric in ERRORS for metric in config.metric or ()}) > 1:
        return "`metric` mixes an error, where lower is better, with a score. Choose one of the two."
    remedy = 'Remove it, or give two `text` columns, with `texts = "pair"`.'
    if config.head_type in COMPARING_HEADS and not labels_pairs(config):
        return f"the head_type {config.head_type!r} compares two texts. {remedy}"
    if config.head_type == SAN and (kind.head_kind != "classification" or not labels_pairs(config)):
        return f"the head_type {SAN!r} classifies pairs of texts. {remedy}"
    if (config.windows or 1) > 1 and not labels_one_text(config):
        return "`windows` is for a label of one whole text, not of a pair or of tokens. Remove it."
    if config.descriptions and not labels_one_text(config):
        return "`descriptions` are for the classes of single texts, not of pairs. Remove them."
    if preset and not (preset.hub or config.path):
        return f"the preset {config.preset!r} reads its original files. Give their folder as `path`."
    return None


def default_head(config: TaskConfig) -> str:
    """The name of the head that the task gets unless it borrows one."""
    return KINDS[resolved(config).kind].default_head(config)


def head_name(config: TaskConfig, known_heads: Collection[str]) -> str:
    """The head that the task names; else its own, unless the model lacks that and has its preset's."""
    default, preset = default_head(config), preset_of(config)
    if config.head not in (None, default):
        if config.head not in known_heads:
            remedy = suggest(config.head, known_heads) if known_heads else "It has none: remove `head`."
            raise refusal(config, f"the model has no head {config.head!r}. {remedy}")
        return config.head
    if preset and preset.head and not config.head and default not in known_heads:
        return next((name for name in known_heads if name.lower() == preset.head.lower()), default)
    return default


def reading_head(config: TaskConfig, head: Head) -> TaskConfig:
    """The `resolved` settings of a task that reads this head. If it is borrowed, a preset maps its labels."""
    config, preset = resolved(config), preset_of(config)
    if head.name == default_head(config):
        return config
    label_map = config.label_map or (dict(preset.label_map) if preset else None)
    return config.replace(head=head.name, label_map=label_map or None)

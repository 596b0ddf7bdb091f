"""The tables [glue] and [[task]]."""

from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from wcacl_fast.config.section import (
    BelowOne,
    Count,
    Length,
    Name,
    Natural,
    Positive,
    Section,
)
from wcacl_fast.terms import TaskTerms, listed

MOST_TASKS = 1000
GLUE_TASKS = ("CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI", "QNLI", "RTE")
_GLUE_PAIRS_WITH_CLASSES = ("MRPC", "QQP", "MNLI", "QNLI", "RTE")


def _spelt(value: Any) -> Any:
    """Labels are text, but TOML lets one write 1 for "1"."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def _weights(value: Any) -> Any:
    weights: Any = value.values() if isinstance(value, dict) else [None]
    if value in (None, "balanced", "softened") or all(
        type(w) in (int, float) and 0 < w < inf for w in weights
    ):
        return value
    raise ValueError('write "balanced", "softened", or labels and positive numbers such as { spam = 5 }')


def _texts(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    if all(name > 0 if type(name) is int else isinstance(name, str) and name for name in names):
        return names
    raise ValueError("write the name of a column, in quotes, or its position, from 1")


def _columns(value: Any) -> Any:
    names = _texts(value or None)
    return names[0] if len(names) == 1 else names


def _places(value: Any) -> Any:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise ValueError("write the name of a file, in quotes, or a list of them")
    return names if len(names) > 1 else names[0]


Places = Annotated[Name | tuple[Name, ...], BeforeValidator(_places)]
Column = Name | Count
Label = Annotated[Name, BeforeValidator(_spelt)]
ClassWeights = Annotated[
    Literal["balanced", "softened"] | dict[Name, float] | None, BeforeValidator(_weights)
]


class GlueConfig(Section):
    path: Name | None = None
    """The folder that holds CoLA, SST-2 and the rest. Default: `nyu-mll/glue` from the hub."""
    tasks: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)] = list(GLUE_TASKS)
    """Which of the eight tasks to train, named as their folders."""
    prefix: str | None = None
    """Every task's `prefix`."""
    standardise: bool | None = None
    """STS-B's `standardise`."""
    class_weights: ClassWeights = None
    """CoLA's `class_weights`."""
    head_type: Name | None = None
    """The `head_type` of the five tasks that classify pairs: MRPC, QQP, MNLI, QNLI and RTE."""

    def task(self, name: str) -> "TaskConfig":
        keys: dict[str, dict[str, Any]] = {
            "CoLA": {"class_weights": self.class_weights},
            "STS-B": {"standardise": self.standardise},
            **{pairs: {"head_type": self.head_type} for pairs in _GLUE_PAIRS_WITH_CLASSES},
        }
        path = str(Path(self.path, name)) if self.path else None
        return TaskConfig(name=name, preset=name.lower(), path=path, prefix=self.prefix, **keys.get(name, {}))


class TaskConfig(Section, TaskTerms):
    name: Name
    """Names the task and its head."""
    kind: Literal["classification", "multilabel", "regression", "ranking", "qa", "tagging"] = "classification"
    """What the label is. A preset knows its own kind."""
    train: Places | None = None
    """The training file, a list of files, a pattern such as `"2026-*.csv"`, or a folder with a folder for
    each class. With `dataset`, the name of a split (default `train`)."""
    dev: Places | None = None
    """The evaluation file or split. Default: a tenth of `train`, held out."""
    split_by: Name | None = None
    """A column of `train`, and of `dev` and `test` if they have it. Rows that share its value are never both
    trained on and scored, by any task that names it."""
    test: Places | None = None
    """A file or split that is scored once, at the end, and never used to choose a model."""
    unlabelled: Places | None = None
    """Files of rows that have the task's text and need no label. The model learns from them with
    `train.teacher` or `train.self_teach`."""
    text: Annotated[list[Column], BeforeValidator(_texts), Field(min_length=1)] = ["text"]
    """The column that holds the text, or several. A whole number names a column by its position, from 1, in
    a file that has no header."""
    texts: Literal["joined", "pair"] | None = None
    """Whether several `text` columns are one document, or two texts to compare. Default: `pair` for two
    columns, and `joined` for more."""
    words: bool | None = None
    """Whether a `text` column lists words, which are then joined by spaces. `tagging` needs no such key."""
    prefix: str | None = None
    """Put before each text, as some encoders expect: `"query: "` for E5. For `qa`, before the question."""
    label: Annotated[Column | list[Column], BeforeValidator(_columns)] = "label"
    """The column that holds the label. For `multilabel` also a list of columns, each of 1 and 0."""
    group: Name | None = None
    """For `ranking`: the column whose value the candidates of one query share. For `tagging`, in a table with
    a row for each word: the one that the words of a sentence share."""
    separator: Name | None = None
    """For `multilabel`: what stands between the labels in a cell. Default: a comma."""
    flags: bool | None = None
    """For `multilabel`: whether the label is a 1 or 0 for each class, and not the classes' names. Within one
    cell, a class is named by its position, from 0. Default: `true` for several columns."""
    not_labels: list[Label] | None = None
    """Cells of the label's column whose rows are left out, such as `"-"` or a header's second line."""
    layer: Count | None = None
    """For `tagging`, where spans overlap: 1 learns the outermost, 2 those within them, and so on."""
    tidy: bool | None = None
    """`false` takes every row as it is written: [nothing is merged or left out](data.md#what-is-tidied).
    Default: `true`."""
    unit: Annotated[list[Name], BeforeValidator(listed)] | None = None
    """For `regression`: what may stand before or after a number, such as `"$"` or `["day", "days"]`."""
    decimal: Literal[".", ","] | None = None
    """For `regression`: the decimal mark. The other one may then part thousands. Needed only where a number
    such as 1.200 could mean either."""
    sheet: Name | None = None
    """The sheet of a workbook. Default: the one that holds the columns."""
    class_names: bool | None = None
    """For Parquet that `datasets` wrote: whether a class is read as its name, or as its number. Default: as
    its name, unless the task's other keys call classes by number."""
    encoding: Name = "utf-8"
    """The encoding of text files."""
    dataset: Name | None = None
    """A data set on the hub, to read instead of files."""
    subset: Name | None = None
    """The configuration of `dataset`, if it has several."""
    preset: Name | None = None
    """A known data set, such as `rte`, in place of `kind`, `train`, `dev`, `text` and `label`."""
    path: Name | None = None
    """The folder of the preset's original files. Default for GLUE's tasks: the hub."""
    head: Name | None = None
    """A head of the model, or of another task, to use in place of one's own. Default: the preset's. All
    `qa` tasks share the head `qa`; one that gives its own name here gets a head to itself."""
    head_type: Name | None = None
    """How the head is built. `linear` is one matrix. `san`, for classes of pairs, lets one text attend to
    the other. `siamese`, for any label of a pair, encodes the texts apart and compares them. `aligned`
    also matches their tokens. Default: `linear`, or a trained head's own."""
    label_map: Annotated[dict[Name, Label], Field(min_length=1)] | None = None
    """For each of the task's labels, the head's. For `regression`: two points of a straight line."""
    metric: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)] | None = None
    """The metric that is the task's score, or several to average. Default: the kind's or the preset's."""
    positive: Label | None = None
    """The class that `f1`, `roc_auc` and `average_precision` are about, or that marks a right answer in
    `ranking`. Default: `1`; in a classification with two other classes, the rarer, unless their names say."""
    class_weights: ClassWeights = None
    """Weights in the loss: `balanced`, its square root `softened`, or a table by label, in which the
    others have 1. `{}`: none."""
    descriptions: dict[Name, Name] | None = None
    """For classes of single texts: what any of them means, in words. A solved head
    [also learns from these and the classes' names](model.md#class-names-and-descriptions)."""
    standardise: bool | None = None
    """For `regression`: a new head learns the labels scaled to a mean of 0 and a deviation of 1. Answers
    keep the labels' own unit. Default: `true`, but `false` for a preset."""
    weight: Positive = 1.0
    """Multiplies the task's loss in the eyes of the curriculum, or its chance under other strategies."""
    max_rows: Count | None = None
    """Train on a random sample of at most this many rows."""
    max_length: Length | None = None
    """Overrides `model.max_length`."""
    windows: Count | None = None
    """For a label of one whole text: a longer text is read in up to so many windows of `max_length` tokens,
    which are pooled. The rest is cut off. Default: 1."""
    overlap: Natural | None = None
    """For `qa` and `tagging`: tokens shared by neighbouring windows. Default: a third of `max_length`."""
    scheme: Literal["bio", "iob1", "bioes", "none"] | None = None
    """For `tagging`: answers are the likeliest sequence of tags that this scheme allows. `bioes` also stands
    for BILOU and BMES. Default: `none`, which gives each word its likeliest tag."""
    max_answer_length: Count | None = None
    """For `qa`: the most tokens of an answer. Default: the longest among the training answers, and at least
    30."""
    dropout: BelowOne | None = None
    """Dropout before the head. Default: 0.1, or the preset's."""

    @model_validator(mode="after")
    def _has_texts_to_combine(self) -> Self:
        if (self.texts or self.joins_texts) and (self.preset or self.kind == "qa"):
            raise ValueError("a preset or a `qa` task knows its texts: remove `text` and `texts`")
        if self.texts == "pair" and len(self.text) != 2:
            raise ValueError('a pair is two `text` columns: name two, or set `texts = "joined"`')
        return self

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.preset and (self.train or self.dev or self.dataset):
            raise ValueError("a preset finds its own files: give its folder as `path`, or remove `preset`")
        if self.path and not self.preset:
            raise ValueError("`path` belongs to a `preset`: name your own file with `train`")
        if not (self.preset or self.train or self.dataset):
            raise ValueError("it has no data: give a file as `train`, a `preset` or a hub `dataset`")
        if self.subset and not self.dataset:
            raise ValueError("`subset` belongs to a `dataset`: name one, or remove `subset`")
        return self

    @model_validator(mode="after")
    def _has_fitting_columns(self) -> Self:
        if self.preset:
            if self.text != ["text"] or self.label != "label" or self.group or self.split_by:
                raise ValueError("a preset knows its columns: remove `text`, `label`, `group` and `split_by`")
        elif self.kind == "ranking" and not self.group:
            raise ValueError("a ranking needs `group`: name the column that says whose candidate a row is")
        elif self.kind != "multilabel" and isinstance(self.label, list):
            raise ValueError('`label` is one column: for a column per label, set `kind = "multilabel"`')
        elif self.kind == "tagging" and len(self.text) > 1:
            raise ValueError("`text` is one column for tagging: name the one that holds the words")
        elif self.kind != "tagging" and len(set(map(type, self.text + _texts(self.label)))) > 1:
            raise ValueError(
                "give both `text` and `label` as positions, for a file with no header, or both as names"
            )
        elif both := set(self.text).intersection(_texts(self.label)):
            raise ValueError(
                f"{both.pop()!r} is both `text` and `label`: name another column for one of them"
            )
        return self

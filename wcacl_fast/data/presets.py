"""Known data sets: where their original files and their hub copies keep things, and how they are scored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.sources import Columns, FileSource, FolderSource, HubSource, Source
from wcacl_fast.errors import InputError, suggest

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

GLUE_ON_THE_HUB = "nyu-mll/glue"


@dataclass(frozen=True)
class Hub:
    subset: str
    text: tuple[str, ...] = ("sentence1", "sentence2")
    spellings: Mapping[str, str] = field(default_factory=dict)
    splits: Mapping[str, str] = field(default_factory=lambda: {"train": "train", "dev": "validation"})


@dataclass(frozen=True)
class Preset:
    text: tuple[str, ...]
    label: str
    labels: tuple[str, ...]  # spelt as in the original files
    hub: Hub | None = None
    kind: str = "classification"
    metrics: tuple[str, ...] = ("accuracy",)
    dropout: float | None = None
    # By split, its names in order of preference. A labelled test file comes before the dev file.
    files: Mapping[str, str] = field(default_factory=lambda: {"train": "train.tsv", "dev": "dev.tsv"})
    folders: Mapping[str, str] = field(default_factory=dict)  # name -> label, where a row is a file
    header: tuple[str, ...] = ()  # for files that have none
    group: str | None = None
    escapes: tuple[tuple[str, str], ...] = ()
    head: str | None = None  # the head that it borrows, if the model has it
    label_map: Mapping[str, str] = field(default_factory=dict)

    def file(self, path: Path, encoding: str, original: bool = False) -> Source:
        """Only GLUE's original files are known to have broken rows; in any other, one is an error."""
        if self.folders and path.is_dir():
            return FolderSource(self.columns, path, encoding, self.folders)
        layout = Layout(verbatim=True, header=self.header, has_broken_rows=original and self.hub is not None)
        return FileSource(self.columns, path, encoding, layout)

    @property
    def columns(self) -> Columns:
        labels = (self.group, self.label) if self.group else (self.label,)
        return Columns(self.text, labels, unlabelled=("-", "-1"), escapes=self.escapes)

    def sources(self, folder: str | None, encoding: str) -> dict[str, Source]:
        """By split, "train" first. The folder holds the original files, or belongs to a copy of the hub's."""
        if folder is None:
            return self._on_hub(GLUE_ON_THE_HUB)
        paths = {split: _first_existing(Path(folder), names.split()) for split, names in self.files.items()}
        if self.hub and not any(path.exists() for path in paths.values()):
            for root in (Path(folder), Path(folder).parent):
                if any(root.glob(f"{self.hub.subset}/*.parquet")):
                    return self._on_hub(str(root))
        return {split: self.file(path, encoding, original=True) for split, path in paths.items()}

    def _on_hub(self, dataset: str) -> dict[str, Source]:
        hub = self.hub
        assert hub is not None
        columns = Columns(hub.text, ("label",))
        return {
            split: HubSource(columns, name, dataset, hub.subset, spellings=hub.spellings)
            for split, name in hub.splits.items()
        }


def _first_existing(folder: Path, names: list[str]) -> Path:
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


_BINARY = ("0", "1")
_ENTAILMENT = ("entailment", "not_entailment")
_NLI = ("entailment", "neutral", "contradiction")
_SICK_PAIR = ("sentence_A", "sentence_B")
_SICK_FILES = {"train": "SICK_train.txt", "dev": "SICK_test_annotated.txt SICK_trial.txt"}
_PAIR = ("sentence1", "sentence2")

PRESETS = {
    "cola": Preset(
        ("sentence",),
        "label",
        _BINARY,
        Hub("cola", ("sentence",), {"unacceptable": "0", "acceptable": "1"}),
        metrics=("matthews",),
        dropout=0.05,
        header=("source", "label", "mark", "sentence"),
    ),
    "sst-2": Preset(
        ("sentence",), "label", _BINARY, Hub("sst2", ("sentence",), {"negative": "0", "positive": "1"})
    ),
    "mrpc": Preset(
        ("#1 String", "#2 String"),
        "Quality",
        _BINARY,
        Hub("mrpc", _PAIR, {"not_equivalent": "0", "equivalent": "1"}),
        metrics=("accuracy", "f1"),
    ),
    "sts-b": Preset(
        _PAIR, "score", ("score",), Hub("stsb"), kind="regression", metrics=("pearson", "spearman")
    ),
    "qqp": Preset(
        ("question1", "question2"),
        "is_duplicate",
        _BINARY,
        Hub("qqp", ("question1", "question2"), {"not_duplicate": "0", "duplicate": "1"}),
        metrics=("accuracy", "f1"),
    ),
    "mnli": Preset(
        _PAIR,
        "gold_label",
        _NLI,
        Hub(
            "mnli",
            ("premise", "hypothesis"),
            splits={"train": "train", "matched": "validation_matched", "mismatched": "validation_mismatched"},
        ),
        dropout=0.3,
        files={"train": "train.tsv", "matched": "dev_matched.tsv", "mismatched": "dev_mismatched.tsv"},
    ),
    "qnli": Preset(("question", "sentence"), "label", _ENTAILMENT, Hub("qnli", ("question", "sentence"))),
    "rte": Preset(_PAIR, "label", _ENTAILMENT, Hub("rte")),
    "imdb": Preset(
        ("text",),
        "label",
        _BINARY,
        files={"train": "train.tsv train aclImdb/train", "dev": "test.tsv test aclImdb/test"},
        folders={"neg": "0", "pos": "1"},
        escapes=(("<br />", "\n"),),
        head="SST-2",
        label_map={"0": "0", "1": "1"},
    ),
    "yelp": Preset(
        ("text",),
        "label",
        ("1", "2"),
        files={"train": "train.csv", "dev": "test.csv"},
        header=("label", "text"),
        escapes=((r"\n", "\n"), (r"\"", '"')),
        head="SST-2",
        label_map={"1": "0", "2": "1"},
    ),
    "sick-r": Preset(
        _SICK_PAIR,
        "relatedness_score",
        ("relatedness_score",),
        kind="regression",
        metrics=("pearson", "spearman"),
        files=_SICK_FILES,
        head="STS-B",
        label_map={"1": "0", "5": "5"},
    ),
    "sick-e": Preset(
        _SICK_PAIR,
        "entailment_judgment",
        tuple(label.upper() for label in _NLI),
        files=_SICK_FILES,
        head="MNLI",
        label_map={label.upper(): label for label in _NLI},
    ),
    "snli": Preset(
        _PAIR,
        "gold_label",
        _NLI,
        files={"train": "snli_1.0_train.txt", "dev": "snli_1.0_test.txt snli_1.0_dev.txt"},
        head="MNLI",
        label_map={label: label for label in _NLI},
    ),
    "scitail": Preset(
        ("premise", "hypothesis"),
        "label",
        ("entails", "neutral"),
        files={
            "train": "train.tsv scitail_1.0_train.tsv tsv_format/scitail_1.0_train.tsv",
            "dev": "test.tsv scitail_1.0_test.tsv tsv_format/scitail_1.0_test.tsv "
            "dev.tsv scitail_1.0_dev.tsv tsv_format/scitail_1.0_dev.tsv",
        },
        header=("premise", "hypothesis", "label"),
        head="RTE",
        label_map={"entails": "entailment", "neutral": "not_entailment"},
    ),
    "wikiqa": Preset(
        ("Question", "Sentence"),
        "Label",
        _BINARY,
        kind="ranking",
        metrics=("map", "mrr"),
        files={"train": "WikiQA-train.tsv", "dev": "WikiQA-test.tsv WikiQA-dev.tsv"},
        group="QuestionID",
        head="QNLI",
        label_map={"0": "not_entailment", "1": "entailment"},
    ),
}


def preset_of(task: TaskConfig) -> Preset | None:
    if not (name := task.preset):
        return None
    if name.lower() not in PRESETS:
        raise InputError(f"task {task.name!r}: there is no preset {name!r}. {suggest(name, PRESETS)}")
    return PRESETS[name.lower()]

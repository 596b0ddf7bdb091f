"""Which files are the train, dev and test rows of one data set, going by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wcacl_fast.data.files import matching, subfolders
from wcacl_fast.data.locations import SPLITS
from wcacl_fast.errors import InputError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation", "eval", "testa"), "dev"),
    **dict.fromkeys(("test", "testing", "testb"), "test"),
}
_SUFFIX = re.compile(
    r"(\.(csv|tsv|txt|jsonl?|ndjson|parquet|pq|xls[xm]|conllu?|iob2?|bio))?(\.gz)?$", re.IGNORECASE
)
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")  # as the hub cuts a split into files
_PLACE_IN_A_SERIES = re.compile(
    r"(-?(\d{4,}|\b\d+\b|\b(q|w|week|part|batch|month|round)-?\d+|\b(january|february|march|april|may|june"
    r"|july|august|september|october|november|december|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec)\b))+",
    re.IGNORECASE,
)
_BETWEEN_WORDS = re.compile(r"[-_. ]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True, eq=False)
class DataSet:
    name: str
    files: dict[str, list[Path]]  # by split, with "train" first

    def joined(self, other: "DataSet") -> "DataSet":
        files = {split: self.files.get(split, []) + other.files.get(split, []) for split in SPLITS}
        name = _PLACE_IN_A_SERIES.sub("", self.name).strip("-") or self.name
        return DataSet(name, {split: paths for split, paths in files.items() if paths})


def are_parts_of_a_series(first: DataSet, second: DataSet) -> bool:
    """Whether their files' names differ only in a date, or in the number of a part."""
    names = [_parsed(data_set.files["train"][0])[1] for data_set in (first, second)]
    stems = {_PLACE_IN_A_SERIES.sub("", name).strip("-") for name in names}
    return len(stems) == 1 and all(map(_PLACE_IN_A_SERIES.search, names))


def paired(files: Sequence[Path]) -> list[DataSet]:
    """A file that names no split has training rows. So has one whose "test" pairs it with nothing."""
    groups: dict[tuple[Path, str], list[tuple[str, Path]]] = {}
    files = [path for given in files for path in _within(given)]
    for path in {path.resolve(): path for path in files}.values():
        folder, name, split = _parsed(path)
        groups.setdefault((folder, name), []).append((split, path))
    data_sets = []
    for (folder, name), members in groups.items():
        found = {split: [path for its_split, path in members if its_split == split] for split in SPLITS}
        by_split = {split: paths for split, paths in found.items() if paths}
        if any(sum(not _SHARD.search(_stem(path)) for path in paths) > 1 for paths in by_split.values()):
            raise InputError(
                f"{', '.join(str(path) for _, path in members)}: by their names, two of these hold the same "
                "split of one data set. Leave one out, or rename it."
            )
        if "train" not in by_split:
            if len(files) > 1:
                raise InputError(
                    f"{members[0][1]} is named like {members[0][0]} rows, but no file has the training "
                    "rows for it. Name them alike, as in reviews.csv and reviews-dev.csv."
                )
            by_split = {"train": [members[0][1]]}
        data_sets.append(DataSet(name or folder.name or "task", by_split))
    return data_sets


def _within(path: Path) -> list[Path]:
    """Expands a pattern that the shell has left, and a folder whose folders are splits."""
    splits = [
        path / name for name in subfolders(path) if name.lower() in SPLIT_WORDS and subfolders(path / name)
    ]
    return splits or matching(path)


def _stem(path: Path) -> str:
    return _SUFFIX.sub("", path.name, count=1)


def _parsed(path: Path) -> tuple[Path, str, str]:
    """The folder and the name that the splits share, and the split. The last word that names one counts."""
    folder, words = path.absolute().parent, _BETWEEN_WORDS.split(_SHARD.sub("", _stem(path)))
    for place in reversed(range(len(words))):
        if split := SPLIT_WORDS.get(words[place].lower()):
            return folder, "-".join(words[:place] + words[place + 1 :]), split
    if split := SPLIT_WORDS.get(folder.name.lower()):
        return folder.parent, "-".join(words), split
    return folder, "-".join(words), "train"

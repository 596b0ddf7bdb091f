"""Which files are the train, dev and test rows of one data set, going by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wcacl_fast.errors import InputError

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation", "eval", "testa"), "dev"),
    **dict.fromkeys(("test", "testing", "testb"), "test"),
}
_SUFFIX = re.compile(
    r"(\.(csv|tsv|txt|jsonl?|ndjson|parquet|pq|xls[xm]|conllu?|iob2?|bio))?(\.gz)?$", re.IGNORECASE
)
_BETWEEN_WORDS = re.compile(r"[-_. ]+|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True, eq=False)
class DataSet:
    name: str
    files: dict[str, Path]  # by split, with "train" first


def paired(files: Sequence[Path]) -> list[DataSet]:
    """A file that names no split has training rows. So has one whose "test" pairs it with nothing."""
    groups: dict[tuple[Path, str], list[tuple[str, Path]]] = {}
    for path in {path.resolve(): path for path in files}.values():
        folder, name, split = _parsed(path)
        groups.setdefault((folder, name), []).append((split, path))
    data_sets = []
    for (folder, name), members in groups.items():
        by_split = dict(sorted(members, key=lambda member: ("train", "dev", "test").index(member[0])))
        if len(by_split) < len(members):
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
            by_split = {"train": members[0][1]}
        data_sets.append(DataSet(name or folder.name or "task", by_split))
    return data_sets


def _parsed(path: Path) -> tuple[Path, str, str]:
    """The folder and the name that the splits share, and the split. The last word that names one counts."""
    folder, words = path.absolute().parent, _BETWEEN_WORDS.split(_SUFFIX.sub("", path.name, count=1))
    for place in reversed(range(len(words))):
        if split := SPLIT_WORDS.get(words[place].lower()):
            return folder, "-".join(words[:place] + words[place + 1 :]), split
    if split := SPLIT_WORDS.get(folder.name.lower()):
        return folder.parent, "-".join(words), split
    return folder, "-".join(words), "train"

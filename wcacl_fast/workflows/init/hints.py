"""What the user has told `init`."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.errors import InputError, suggest

_KINDS = [kind for kind in get_args(TaskConfig.model_fields["kind"].annotation) if kind != "ranking"]


class Hints(NamedTuple):
    """A column applies to the files that have it."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = ()
    kinds: Sequence[str] = ()  # KIND, or COLUMN=KIND
    encoding: str = "utf-8"
    sheet: str | None = None
    combining: str | None = None  # the key `texts`
    decimal: str | None = None
    split_by: str | None = None  # "" for none

    def kind_of(self, column: str = "") -> str | None:
        kinds = {plain(name): kind for name, _, kind in (hint.rpartition("=") for hint in self.kinds)}
        for kind in kinds.values():
            if kind not in _KINDS:
                raise InputError(f"--kind: `init` knows no kind {kind!r}. {suggest(kind, _KINDS)}")
        return kinds.get(plain(column)) or kinds.get("")

    def require_all_among(self, columns: Sequence[str]) -> None:
        known = set(map(plain, columns))
        for name in (
            *self.texts,
            *self.labels,
            self.split_by,
            *(hint.rpartition("=")[0] for hint in self.kinds),
        ):
            if name and plain(name) not in known:
                raise InputError(f"no file has a column {name!r}. {suggest(name, columns)}")

"""What all readers of tables share: rows, finding columns by name, and typed values as text."""

import datetime
import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from wcacl_fast.data.formats.annotations import choices_in, span_entries
from wcacl_fast.errors import InputError, suggest

HEADER_WITHIN = 50  # rows
FLAGS = {
    **dict.fromkeys(("1", "1.", "1.0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.", "0.0", "false", "no", ""), False),
}


class Row(NamedTuple):
    """It has a cell per column asked for, or none if it is broken and its layout allows that."""

    place: str  # "line 7" in a text file, else "row 7"
    cells: Sequence[Any]  # text, or a list of texts where the source allows lists


class LeftOut(Row):
    """A row that its labeller has set aside. It can still be answered."""

    reason: str

    @classmethod
    def of(cls, row: Row, reason: str) -> "LeftOut":
        left_out = cls(*row)
        left_out.reason = reason
        return left_out


class Reviewed(Row):
    """A row that its labeller has seen, so that an empty cell is an answer."""


class Flagged(list[str]):
    """The classes that apply, of a cell that has a 1 or 0 under each name, as spaCy's `cats`."""

    @classmethod
    def of(cls, value: Mapping[Any, Any]) -> "Flagged | None":
        flags = {str(name): FLAGS.get(str(flag).lower() or "?") for name, flag in value.items()}
        return cls(filter(flags.get, flags)) if flags and None not in flags.values() else None


def changed(row: Row, **fields: Any) -> Row:
    """Keeps what its labeller has said of it."""
    new = row._replace(**fields)
    return LeftOut.of(new, row.reason) if isinstance(row, LeftOut) else new


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def n_named(columns: Sequence[str], header: Sequence[str]) -> int:
    """How many of the columns the header holds."""
    names = set(map(plain, header))
    return sum(plain(column) in names for column in set(columns))


def find_column(column: str, header: Sequence[str], where: str) -> int:
    """An exact match, or else one that differs only in case and spaces."""
    matches = [index for index, name in enumerate(header) if name == column]
    matches = matches or [index for index, name in enumerate(header) if plain(name) == plain(column)]
    if len(matches) > 1:
        raise InputError(f"{where}: {len(matches)} columns are named {column!r}. Rename all but one.")
    if not matches:
        raise MissingColumn(column, header, where)
    return matches[0]


def find_columns(
    columns: Sequence[str], header: Sequence[str], where: str, repeatable: Sequence[str]
) -> list[int | list[int]]:
    """Gives each one's index, or for a `repeatable` name that the header repeats, all of them."""
    repeats = {
        column: [index for index, name in enumerate(header) if name.strip() == column.strip()]
        for column in repeatable
    }
    return [
        repeats[column] if len(repeats.get(column, ())) > 1 else find_column(column, header, where)
        for column in columns
    ]


def picked(fields: Sequence[Any], indices: Sequence[int | list[int]]) -> list[Any]:
    """Columns of one name give a list of what they hold, as Jira exports labels."""
    return [
        fields[at] if isinstance(at, int) else [fields[one].strip() for one in at if fields[one].strip()]
        for at in indices
    ]


def is_title(names: Sequence[str], following: Sequence[Sequence[str]]) -> bool:
    """Whether a line is too narrow or too empty to be the header of the rows that follow it."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in (names, *following)]
    is_narrow = all(len(row) > len(names) for row in following[1:])
    return len(following) > 2 and (is_narrow or 2 * filled[0] <= min(filled[2:]))


def positions(width: int) -> list[str]:
    """The names of the columns of a file that has no header."""
    return [str(number + 1) for number in range(width)]


def by_position(columns: Sequence[str], width: int, texts_alone: bool) -> list[str]:
    """Their names in a file without a header. One that has only the texts to answer has them in order."""
    if texts_alone and width == len(columns):
        return [
            str(sorted(columns, key=lambda name: (len(name), name)).index(column) + 1) for column in columns
        ]
    return list(columns)


class MissingColumn(InputError):
    def __init__(self, column: str, header: Sequence[str], where: str) -> None:
        names = [name[:40] for name in header[:30]]
        super().__init__(
            f"{where}: there is no column {column!r}. {suggest(column, names)} "
            "The task's `text` and `label` name columns of the header. In a file that has none, give their "
            "positions, as in text = 2 and label = 1."
        )


def spell(value: Any, column: str, where: str) -> Any:
    """A typed value as a CSV file would hold it; a list, item by item."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    if (choices := choices_in(value)) is not None:
        return choices
    if span_entries(value) is not None:
        return json.dumps(value, default=str)
    if isinstance(value, Mapping) and (flagged := Flagged.of(value)) is not None:
        return flagged
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return [spell(item, column, where) for item in value]
    raise wrong_type(value, column, where)


def require_whole_characters(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: an escape such as \\ud83d is half of a character. Remove it.") from None


def wrong_type(value: Any, column: str, where: str) -> InputError:
    return InputError(
        f"{where}: column {column!r} holds a value of type {type(value).__name__}. Name a column with one "
        "text or number per row; lists of them are for the kinds `multilabel` and `tagging`."
    )

"""Lists that were printed into a cell."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from wcacl_fast.data.formats.annotations import choices_in, parsed
from wcacl_fast.data.formats.columns import FLAGS, Flagged

_ITEM = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|\d++""")
_LIST = re.compile(rf"\[(?:(?:{_ITEM.pattern})[\s,]*+)*+\]")
_BRACKETED = re.compile(r"\[(.*)\]|(?:c|set)?\((.*)\)|\{(.*)\}", re.DOTALL)
_NUMPYS = re.compile(r"np\.\w+\(([^()]*)\)")  # np.str_('late')


def cell_list(cell: str | list[str]) -> list[str] | None:
    """A cell's list: its own, or one as JSON, Python or NumPy print it."""
    if isinstance(cell, list):
        return cell
    if (choices := choices_in(cell)) is not None:
        return choices
    if _LIST.fullmatch(cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(SyntaxError, ValueError):  # encoding fails on half of a character
                return [str(parse(item)).encode().decode() for item in _ITEM.findall(cell)]
    return None


def cell_items(cell: str | list[str], separator: str | None) -> list[str]:
    """A cell's list, or else its text split (None: at spaces)."""
    if (items := cell_list(cell)) is not None:
        return items
    return [item.strip() for item in str(cell).split(separator) if item.strip()]


def label_list(cell: str | list[str], separator: str = ",") -> list[str] | None:
    """Reads labels between any brackets too: a tuple, a set, R's or SQL's array, or flags by name."""
    if (items := cell_list(cell)) is not None:
        return items
    if not (match := _BRACKETED.fullmatch(text := _NUMPYS.sub(r"\1", str(cell).strip()))):
        return None
    value = parsed(text)
    if isinstance(value, dict) and value:
        return Flagged.of(value)
    if isinstance(value, list | tuple | set):
        if any(isinstance(item, list | tuple | dict) for item in value):
            return None
        return sorted(map(str, value)) if isinstance(value, set) else list(map(str, value))
    inner = "".join(filter(None, match.groups()))
    if re.search(r"[][(){}]", inner):
        return None
    are_numbers = re.fullmatch(r"[\d.\s]+|[\sTrueFals]+", inner)  # NumPy parts them by spaces
    return [item.strip("'\"") for item in cell_items(inner, None if are_numbers else separator)]


def label_items(cell: str | list[str], separator: str) -> list[str]:
    items = label_list(cell, separator)
    return cell_items(cell, separator) if items is None else items


def joined_labels(labels: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields a label that is others joined by a mark, with that mark, once for each mark."""
    known = set(labels)
    for mark in "#|;,/+&":
        joined = [one for one in known if mark in one and set(map(str.strip, one.split(mark))) <= known]
        if joined:
            yield min(joined), mark


def flags_in(cell: str | list[str]) -> list[bool] | None:
    """Reads a 1 or 0 for each class, with any marks between them. Any other cell gives None."""
    items = label_list(cell)
    items = re.findall(r"[^\s,;|]+", str(cell)) if items is None else items
    flags = [FLAGS.get(item.lower()) for item in items]
    return None if None in flags else list(map(bool, flags))

"""JSON files that are one object, with the rows somewhere inside."""

from collections.abc import Iterator
from typing import Any

from wcacl_fast.data.formats.annotations import flattened, span_entries
from wcacl_fast.errors import InputError


def rows_in(document: dict[str, Any], source: str) -> list[Any] | None:
    """Finds a list of objects, or a table as pandas writes it. None says that the object is one row."""
    is_label_studios = (flat := flattened(document)) is not document and str in map(type, flat.values())
    if isinstance(document.get("text"), str) or is_label_studios:
        return None
    match document:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
        case {"schema": dict(), "data": list(rows)}:
            return rows
    if document and all(isinstance(cells, dict) and "0" in cells for cells in document.values()):
        index = next(iter(document.values()))
        return [{name: cells.get(row) for name, cells in document.items()} for row in index]
    if not (lists := dict(_lists_of_objects(document, ""))):
        return None
    rows = max(lists.values(), key=len)
    if len(alike := [key for key, other in lists.items() if other[0].keys() == rows[0].keys()]) > 1:
        raise InputError(f"{source}: it has rows under each of {alike}. Save each list as a file of its own.")
    return rows


def _lists_of_objects(document: dict[str, Any], path: str) -> Iterator[tuple[str, list[Any]]]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _lists_of_objects(value, f"{path}{key}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict) and not span_entries(value):
            yield path + key, value

"""How a task reads a file, or data in memory, whose rows need no labels."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.columns import n_named
from wcacl_fast.data.formats.fasttext import is_fasttext
from wcacl_fast.data.formats.tables import read_header
from wcacl_fast.data.locations import file_source, memory_source
from wcacl_fast.data.memory import is_path
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sources import FileSource, LinesSource, Source
from wcacl_fast.kinds import KINDS

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

_HEADER = re.compile(r'"?\w+"?([,;|]"?\w+"?)+')  # names of columns: prose has a space after a comma


def unlabelled_source(config: TaskConfig, data: Any) -> Source:
    if not is_path(data):
        return memory_source(config, data, "new")
    source = file_source(config, str(data))
    if not isinstance(source, FileSource):
        return source
    layout = replace(source.layout, keeps_empty_rows=True)
    if layout.headerless and len(config.text) == 1:  # new rows may have a header all the same
        headed = replace(layout, headerless=False)
        if n_named(["text"], read_header(source.path, source.encoding, headed)):
            return replace(source, columns=replace(source.columns, text=("text",)), layout=headed)
    if _holds_plain_lines(config, source):
        return LinesSource(source.columns, source.path, source.encoding)
    return replace(source, layout=layout)


def _holds_plain_lines(config: TaskConfig, source: FileSource) -> bool:
    """As fastText takes them: a .txt file whose first line is neither a header nor a row of a table."""
    texts, is_txt = source.columns.text, source.path.name.lower().removesuffix(".gz").endswith(".txt")
    kind = KINDS[(preset_of(config) or config).kind]
    if not is_txt or len(texts) > 1 or source.layout.headerless or kind.per_token:
        return False
    first = next(filter(str.strip, read_lines(source.path, source.encoding)), "").strip()
    names = [name.strip('" ') for name in re.split("[,;|]", first)]
    is_a_table = "\t" in first or n_named(texts, names) or _HEADER.fullmatch(first)
    return bool(first) and not (is_a_table or is_fasttext(source.path, source.encoding))

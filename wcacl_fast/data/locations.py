"""Where a task's settings say that its splits are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wcacl_fast.data.files import matching, subfolders
from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.memory import ItemSource, is_dataset, items_of
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sources import (
    Columns,
    DatasetSource,
    FileSource,
    FolderSource,
    HubSource,
    JoinedSource,
    Source,
)
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.terms import listed

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

IN_MEMORY = "<memory>"  # stands in a task's settings for a split that a program hands over
SPLITS = ("train", "dev", "test")


def sources_of(config: TaskConfig, in_memory: Mapping[str, Any] | None) -> dict[str, Source]:
    """By split. A data set in memory takes the place of the split of its name."""
    preset, columns = preset_of(config), columns_of(config)
    places = {split: place for split in SPLITS if (place := getattr(config, split))}
    sources = preset.sources(config.path, config.encoding) if preset else {}
    if config.dataset:
        for split, name in ({"train": "train"} | places).items():
            sources[split] = HubSource(
                columns, name if isinstance(name, str) else "+".join(name), config.dataset, config.subset
            )
    else:
        sources |= {split: _in_files(config, paths) for split, paths in _files_of(places).items()}
    for split, dataset in (in_memory or {}).items():
        if split in SPLITS:
            sources[split] = memory_source(config, dataset, split)
        elif split != "unlabelled":
            raise InputError(f"task {config.name!r}: there is no split {split!r}. {suggest(split, SPLITS)}")
    return sources


def paths_of(configs: Iterable[TaskConfig]) -> list[Path]:
    """Lists the files and folders that hold these tasks' rows."""
    paths = []
    for config in configs:
        parts = (part for source in sources_of(config, None).values() for part in source.parts)
        paths += [part.path for part in parts if isinstance(part, FileSource | FolderSource)]
        paths += unlabelled_paths(config)
    return paths


def unlabelled_paths(config: TaskConfig) -> list[Path]:
    return [path for place in listed(config.unlabelled or ()) for path in matching(Path(place))]


def file_source(config: TaskConfig, path: str) -> Source:
    if preset := preset_of(config):
        return preset.file(Path(path), config.encoding)
    if config.kind in ("classification", "multilabel") and (classes := subfolders(Path(path))):
        folders = dict(zip(classes, classes, strict=True))
        return FolderSource(columns_of(config), Path(path), config.encoding, folders, "**/[!.]*")
    return _file(config, Path(path))


def _file(config: TaskConfig, path: Path) -> FileSource:
    columns = columns_of(config)
    layout = Layout(
        sheet=config.sheet,
        headerless=_is_by_position(config),
        class_names=_wants_class_names(config),
        repeatable=columns.labels if config.kind == "multilabel" else (),
        tidy=config.tidies,
    )
    return FileSource(columns, path, config.encoding, layout)


def _in_files(config: TaskConfig, paths: Sequence[Path]) -> Source:
    if len(paths) == 1:
        return file_source(config, str(paths[0]))
    return JoinedSource(columns_of(config), [_file(config, path) for path in paths])


def _files_of(places: Mapping[str, str | Sequence[str]]) -> dict[str, list[Path]]:
    """A pattern for the training files passes over those that are scored."""
    found = {
        split: list(dict.fromkeys(path for one in listed(place) for path in matching(Path(one))))
        for split, place in places.items()
    }
    scored = {path for split, paths in found.items() if split != "train" for path in paths}
    if "train" in found:
        found["train"] = [path for path in found["train"] if path not in scored] or found["train"]
    return found


def _wants_class_names(config: TaskConfig) -> bool:
    if config.class_names is not None:
        return config.class_names
    weighted = config.class_weights if isinstance(config.class_weights, dict) else ()
    named = [*(config.label_map or ()), *weighted, *filter(None, [config.positive])]
    scores_f1 = config.kind == "classification" and "f1" in (config.metric or ())
    takes_one_as_positive = scores_f1 or config.kind == "ranking"
    by_number = all(map(str.isdecimal, named)) if named else takes_one_as_positive
    return config.kind != "regression" and not by_number


def memory_source(config: TaskConfig, data: Any, split: str, first: int = 1) -> Source:
    """`first` numbers its first row."""
    columns, name = columns_of(config), f"task {config.name!r}, its {split} data"
    if is_dataset(data):
        return DatasetSource(columns, name, data)
    items, kind = list(items_of(data, name)), (preset_of(config) or config).kind
    texts = ("question", "context") if kind == "qa" else columns.text
    fields = texts + (("answers",) if kind == "qa" else columns.labels)
    return ItemSource(
        columns,
        name,
        items,
        fields,
        len(texts),
        kind == "tagging" or columns.has_words,
        first,
        _is_by_position(config),
    )


def require_present(config: TaskConfig, source: Source) -> None:
    if isinstance(source, FileSource) and source.path.name == IN_MEMORY:
        raise InputError(
            f"task {config.name!r}: its data was given in memory, and a run does not store it. "
            "Give it again as `data`, or name a file."
        )


def columns_of(config: TaskConfig) -> Columns:
    if preset := preset_of(config):
        return preset.columns
    group, sentence = (None, config.group) if config.kind == "tagging" else (config.group, None)
    return Columns(
        tuple(map(str, config.text)),
        (*filter(None, [group]), *map(str, _labels(config))),
        tuple(config.not_labels or ()),
        n_joined=len(config.text) if config.joins_texts else 1,
        has_words=bool(config.words) and config.kind != "tagging",
        sentence=sentence,
    )


def _is_by_position(config: TaskConfig) -> bool:
    return any(isinstance(column, int) for column in (*config.text, *_labels(config)))


def _labels(config: TaskConfig) -> list[str | int]:
    return config.label if isinstance(config.label, list) else [config.label]

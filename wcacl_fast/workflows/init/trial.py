"""A guess is tried on every row of its files, by the readers that `check` uses, before it is written."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from wcacl_fast.config import TaskConfig
from wcacl_fast.config.file import validated
from wcacl_fast.data.formats.annotations import in_layers
from wcacl_fast.data.formats.sentences import read_sentences
from wcacl_fast.data.locations import sources_of
from wcacl_fast.data.sources import Source
from wcacl_fast.data.spellings import ByLabel
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS
from wcacl_fast.kinds.readers.base import Survey
from wcacl_fast.kinds.readers.classification import is_lone_first
from wcacl_fast.kinds.settings import resolved
from wcacl_fast.workflows.init.guessing import Guess

_LEAST_SPANS = 10  # of a layer that can be learnt


def by_layer(guess: Guess, notes: list[str]) -> Iterator[Guess]:
    """Gives a task for each layer of overlapping spans, or else the guess itself."""
    spans = Counter[tuple[str, int]]()
    for split, source in sources_of(_config(guess), None).items() if guess.keys["kind"] == "tagging" else ():
        for sentence in read_sentences(source, labelled=True):
            for layer, found in enumerate(in_layers(sentence.spans or ()), 1):
                spans[split, layer] += len(found)
    deepest = max((layer for _, layer in spans), default=1)
    for layer in range(1, deepest + 1):
        if layer == 1 or spans["train", layer] >= _LEAST_SPANS:
            yield replace(guess, keys=guess.keys | {"layer": layer}) if deepest > 1 else guess
        else:
            notes.append(
                f"{guess.files['train'][0]}: only {spans['train', layer]} span(s) lie within others as layer "
                f"{layer}. That is too few to learn from, so they get no task."
            )


def tried(guess: Guess, notes: list[str]) -> tuple[Guess, Survey]:
    """Adds the keys that only all rows show to be needed, and refuses what no key can mend."""
    keys, files = dict(guess.keys), dict(guess.files)
    config = _config(guess)
    config = config.replace(not_labels=config.not_labels or [])  # what it settles, `init` has no flag for
    reader, sources = KINDS[config.kind].reader(config), sources_of(config, None)
    surveys = {split: reader.survey(source, split == "train") for split, source in sources.items()}
    train = surveys.pop("train")
    _require_enough(config, sources["train"], train, has_dev="dev" in files)
    if config.kind == "classification" and is_lone_first(train.notes.counts):
        # In a file that was taken to have no header, that row may be one after all.
        left_out = list(train.notes.labels)[:1] if isinstance(config.label, int) else []
        keys["not_labels"] = [*keys.get("not_labels", ()), *left_out]
        notes += [
            f"{sources['train']}: only its first row has {one!r}, so that is left out." for one in left_out
        ]
    if config.kind == "tagging" and all(map(str.isdigit, train.notes.labels)):
        keys["metric"] = "accuracy"
        notes.append(
            f"{sources['train']}: its tags are numbers. To score entities, name them in a `label_map`."
        )
    known = ByLabel(dict.fromkeys([*train.notes.labels, *_inner_tags(config, train)], 0))
    for split, survey in surveys.items():
        unknown = [label for label in survey.notes.labels if label not in known]
        if not survey.texts or (unknown and len(unknown) == len(survey.notes.labels)):
            del files[split]
            notes.append(f"{sources[split]} has none of the labels that are trained on, so it is left out.")
        elif unknown and config.kind == "classification":
            keys["not_labels"] = list(dict.fromkeys([*keys.get("not_labels", ()), *unknown]))
            notes.append(
                f"{sources[split]}: no training row has {unknown[:5]}, so `not_labels` leaves those rows "
                "out, and the score says nothing about them."
            )
        elif unknown:
            raise InputError(
                f"{sources[split]}, {survey.notes.labels[unknown[0]]}: no training row has the label "
                f"{unknown[0]!r}. Correct it, or leave this file out."
            )
    return replace(guess, keys=keys, files=files), train


def _inner_tags(config: TaskConfig, train: Survey) -> list[str]:
    """A `B-` tag brings its `I-` along."""
    return [f"I-{tag[2:]}" for tag in train.notes.labels if tag[:2] == "B-" and config.kind == "tagging"]


def _require_enough(config: TaskConfig, source: Source, train: Survey, has_dev: bool) -> None:
    least = {"classification": 2, "tagging": 2, "multilabel": 1}.get(config.kind, 0)
    classes = KINDS[config.kind].reader(config).classes(source, train.notes)
    if not train.texts or len(classes) < least:
        raise InputError(
            f"{source}: {config.label!r} has too few different labels to learn from. Label more rows, or "
            "name another column with --label."
        )
    if config.kind == "classification" and not has_dev and max(train.notes.counts.values()) < 2:
        raise InputError(
            f"{source}: no class in {config.label!r} has a second row. Label more rows, name another column "
            "with --label, or give --kind regression."
        )


def _config(guess: Guess) -> TaskConfig:
    """Its paths stay as the user gave them, for messages to name."""
    paths = {split: tuple(map(str, paths)) for split, paths in guess.files.items()}
    task = {"name": "guess", **paths, **guess.keys}
    return resolved(validated({"task": [task]}, "the guessed experiment").task[0].replace(**paths))

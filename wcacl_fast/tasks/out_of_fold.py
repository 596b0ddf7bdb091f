"""Each row's logits from the model of the fold that held it out. They take the place of dev rows.

Rows carry them as extras, so they follow any sampling, and whatever scores such rows asks no model.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples, offsets_of
from wcacl_fast.data.identity import find, keys_of
from wcacl_fast.tasks.task import Task

CROSS_VALIDATION = "cross-validation"  # what a score is said to be on, if it comes from such logits
_FOLD, _LOGITS, _DISTANCE = "fold", "out_of_fold", "distance"


class OutOfFold(NamedTuple):
    """Of one task. A sequence is known by a hash of its row and its tokens."""

    keys: np.ndarray  # [N] uint64
    folds: np.ndarray  # [N]
    lengths: np.ndarray  # [N]: how many rows of the logits each has
    logits: np.ndarray
    distances: np.ndarray  # [N], from the classes that the fold trained on. NaN where it was not measured

    @classmethod
    def of(
        cls,
        task: Task,
        examples: Examples,
        fold: int,
        logits: np.ndarray,
        distances: np.ndarray | None = None,
    ) -> "OutOfFold":
        lengths = examples.lengths if task.kind.per_token else np.ones(len(examples), dtype=np.int64)
        distances = np.full(len(examples), np.nan) if distances is None else distances
        return cls(_keys(examples), np.full(len(examples), fold), lengths, logits, distances)

    @classmethod
    def joined(cls, parts: Sequence["OutOfFold"]) -> "OutOfFold":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def knows_any(self, examples: Examples) -> bool:
        return bool(np.isin(_keys(examples), self.keys).any())

    def attached_to(self, task: Task) -> Task:
        """Keeps the dev rows that it knows. Labels that the head has gained since get no probability."""
        examples, order = task.dev["dev"], np.argsort(self.keys, kind="stable")
        places, known = find(_keys(examples), self.keys[order])
        is_whole = np.bincount(examples.rows, ~known) == 0
        if not is_whole.any():
            raise task.kind.refusal(
                "it was cross-validated on other rows, or read them otherwise. Restore its file and its "
                "settings, or give other rows with --data."
            )
        examples, chosen = (
            examples.take_rows(np.flatnonzero(is_whole)),
            order[places[is_whole[examples.rows]]],
        )
        pieces = np.split(self.logits, offsets_of(self.lengths)[1:-1])
        logits = np.concatenate([pieces[place] for place in chosen])
        logits = np.pad(logits, ((0, 0), (0, task.head.width - logits.shape[1])), constant_values=-np.inf)
        extras = {**examples.extras, _FOLD: self.folds[chosen], _DISTANCE: self.distances[chosen]}
        token_extras = dict(examples.token_extras)
        (token_extras if task.kind.per_token else extras)[_LOGITS] = logits
        dev = replace(examples, extras=extras, token_extras=token_extras)
        return replace(task, dev={"dev": dev}, seen=task.seen - {"dev"}, cross_validated=True)


def carried_logits(examples: Examples) -> np.ndarray | None:
    return examples.extras.get(_LOGITS, examples.token_extras.get(_LOGITS))


def carried_distances(examples: Examples) -> np.ndarray | None:
    return examples.extras.get(_DISTANCE)


def folds_of(examples: Examples) -> np.ndarray | None:
    """[N], if these rows carry logits."""
    return examples.extras.get(_FOLD)


def _keys(examples: Examples) -> np.ndarray:
    """Runs store these, so they never change."""
    tokens = examples.tokens.astype("<i4")
    checks = [zlib.crc32(tokens[start:stop].data) for start, stop in pairwise(examples.offsets.tolist())]
    return keys_of(examples)[examples.rows] + np.array(checks, dtype=np.uint64)

"""What heads read of the encoder before any step."""

import logging
import math
import time
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.fitting.linear import LinearFit, Rows
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.model.base import Base
from wcacl_fast.model.heads import HEAD_TYPES, LINEAR
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.siamese import SiameseHeads
from wcacl_fast.model.network import Network, OwnWeights
from wcacl_fast.model.precision import lowered, train_in
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.descriptions import class_rows
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_TOKENS_A_PART, _SECONDS_BETWEEN_NEWS = 8192, 15
_MOST_TOKENS, _MOST_LOGITS = 12_000, 300_000
_STANDARD_ERRORS = 3
_ANY_HEAD = Head("any", "regression", ("",))  # a network needs one


def sample_to_solve(task: Task, rows: int, length: float, seed: int = 0) -> Examples:
    """A head on every token has an example in each, so it gets fewer rows of this mean length."""
    if task.kind.per_token:
        rows = min(rows, math.ceil(min(_MOST_TOKENS, _MOST_LOGITS / task.head.width) / length))
    return task.train.sample_rows(rows, seed)


class FrozenEncoder:
    """Every rank makes the same calls. A row goes through the encoder once, however often it is asked for."""

    def __init__(self, base: Base, precision: str, ranks: Ranks, seed: int, max_tokens: int | None) -> None:
        self._base, self._precision, self._ranks = base, precision, ranks
        self._seed, self._max_tokens = seed, max_tokens
        self._known: dict[tuple[str, bytes], np.ndarray] = {}
        self._expected: list[tuple[Task, Examples]] = []

    def expect(self, task: Task, examples: Examples) -> None:
        """These rows go first, once any is asked for, so that a resumed run rounds them as the first did."""
        self._expected.append((task, examples))

    def features(self, task: Task, examples: Examples) -> Tensor:
        """Gives a row for each sequence, or for each token. Adapters are left out: new ones change little."""
        while self._expected:
            self._encode(*self._expected.pop(0))
        return torch.from_numpy(np.concatenate(self._encode(task, examples)))

    def passing_features(self, task: Task, examples: Examples) -> Tensor:
        """Keeps none that are new, for rows that are too many to hold."""
        known, features = len(self._known), self.features(task, examples)
        while len(self._known) > known:
            self._known.popitem()
        return features

    def _encode(self, task: Task, examples: Examples) -> list[np.ndarray]:
        name, per_token = _reading(task), task.kind.per_token
        model = self._model(task)

        def keys_of(rows: Examples) -> list[tuple[str, bytes]]:
            borders = pairwise(rows.offsets.tolist())
            return [(f"{name} {rows.window}", rows.tokens[start:stop].tobytes()) for start, stop in borders]

        keys, told, done = keys_of(examples), time.monotonic(), 0
        new = examples.take_rows(examples.rows[[key not in self._known for key in keys]])
        rows_a_part = max(_TOKENS_A_PART * self._ranks.size * examples.n_rows // len(examples.tokens), 1)
        for part in new.parts(rows_a_part):
            values = model.head_logits(part, model.network.heads.heads[0])
            pieces = np.split(values, part.offsets[1:-1] if per_token else len(part))
            self._known |= zip(keys_of(part), pieces, strict=True)
            done += part.n_rows
            if time.monotonic() - told > _SECONDS_BETWEEN_NEWS:
                told = time.monotonic()
                log.info("Encoded %s of %s rows", f"{done:,}", f"{new.n_rows:,}")
        return [self._known[key] for key in keys]

    def described_classes(self, task: Task) -> Rows | None:
        """Gives a row for each class that has a name of words, or a description."""
        rows = class_rows(task, Sequencer.of(self._base.tokenizer))
        return Rows(self.features(task, rows), rows) if rows else None

    def fit(self, task: Task, examples: Examples, features: Tensor, classes: Rows | None = None) -> LinearFit:
        """This is one rank's work. The `described_classes` are further rows, if they agree with these."""
        if classes and not _agree(task, Rows(features, examples), classes):
            classes = None
        if (scales := self._scales(task)) is None:  # rows then lie at a distance of about 1 from their mean
            scales = features.var(0, correction=0).sum().clamp(min=1e-8).rsqrt().expand(features.shape[1])
        return LinearFit(features, scales, examples, task.head, classes)

    def _scales(self, task: Task) -> Tensor | None:
        of_type = HEAD_TYPES[task.config.head_type or LINEAR]
        if not issubclass(of_type, SiameseHeads):
            return None
        return of_type.scales_for_a_penalty(self._network.feature_width)

    @cached_property
    def _network(self) -> Network:
        with self._ranks.together():
            network = (
                replace(self._base, heads={}, classifier=None).copy().network([_ANY_HEAD], seed=self._seed)
            )
            train_in(self._precision, network.encoder)
        return lowered(network, self._precision, self._base.tokenizer, self._ranks.device)

    def _model(self, task: Task) -> NetworkModel:
        """Puts the encoder under a head of the task's type, whose matrix is the identity."""
        network, scales = self._network, self._scales(task)
        width = network.feature_width if scales is None else len(scales)
        kind = "tagging" if task.kind.per_token else "classification"
        head = Head("features", kind, tuple(map(str, range(width))))
        parts = {"weight": torch.eye(width), "bias": torch.zeros(width)}
        by_head = {head: OwnWeights(HeadWeights(task.config.head_type or LINEAR, parts))}
        above = Network(network.encoder, network.heads.pooler, by_head, {})
        return NetworkModel.of(above, self._ranks, self._max_tokens)


def _reading(task: Task) -> str:
    return "tokens" if task.kind.per_token else task.config.head_type or LINEAR


def _agree(task: Task, rows: Rows, classes: Rows) -> bool:
    """Says whether rows lie nearer to their own classes' texts than chance would have it."""
    ours, theirs = (np.asarray(task.kind.ideal_logits(each.examples)) > 0 for each in (rows, classes))
    belongs = ours[:, theirs.argmax(1)]  # [rows, described classes]
    vectors, directions = (F.normalize(each.features - each.features.mean(0)) for each in (rows, classes))
    leads = ((belongs - belongs.mean(0)) * (vectors @ directions.T).numpy()).sum(1)
    return leads.sum() > _STANDARD_ERRORS * np.linalg.norm(leads)

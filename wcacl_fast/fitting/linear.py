"""The best matrix on fixed features, under the loss that training has, with a cross-validated penalty."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import Examples, Head, fixed_order
from wcacl_fast.data.identity import units_of
from wcacl_fast.fitting.self_teaching import Neighbourhoods
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.objectives import mean_loss

_FOLDS, _ITERATIONS = 3, 40
# On the squared weights, beside the sum of the losses.
_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
_USUAL_PENALTY = 0.1
_BIAS_SCALE = 3.0  # the bias is penalised less, and yet stays finite for a class that has no rows


class Rows(NamedTuple):
    features: Tensor
    examples: Examples


class SummedLoss:
    """Of these rows' logits: over the rows or tokens, and over labels that are answered each by itself."""

    def __init__(self, examples: Examples, head: Head) -> None:
        self._batch, self._head = pack_all(examples), head

    def __call__(self, logits: Tensor) -> Tensor:
        answers = logits.numel() if self._head.kind == "multilabel" else len(logits)
        return mean_loss(self._head, logits, self._batch) * answers


def inner_folds(examples: Examples) -> list[np.ndarray]:
    """Flags the rows of each fold. Rows that belong together share one, and too few rows have none."""
    units = units_of(examples)
    units = fixed_order(units.max() + 1)[units]
    return [units % _FOLDS == fold for fold in range(_FOLDS) if units.max() >= _FOLDS - 1]


class LinearFit:
    """Making one chooses the penalty. The `scales` make the features suit one penalty on all of them.

    Any `extra` rows are learnt in every fold, and never held out.
    """

    def __init__(
        self, features: Tensor, scales: Tensor, examples: Examples, head: Head, extra: Rows | None = None
    ) -> None:
        self._centre, self._scales, self._examples, self._head = features.mean(0), scales, examples, head
        self._inputs = self._inputs_of(features)
        self._unlabelled: Neighbourhoods | None = None
        self._extra = [(self._inputs_of(extra.features), SummedLoss(extra.examples, head))] if extra else []
        folds = [
            [self._problem(rows) for rows in (~held_out, held_out, self._answerable(held_out))]
            for held_out in inner_folds(examples)
        ]

        self.out_of_fold, least = features.new_zeros(len(features), head.width), np.inf
        for tried, penalty in enumerate(_PENALTIES, 1):  # each starts from the answer to the one before
            solved = [
                (trained.solve(penalty, self._extra).T, held_out, judge) for trained, held_out, judge in folds
            ]
            loss = sum(
                judge.loss(judge.inputs @ layer).item() for layer, _, judge in solved if len(judge.inputs)
            )
            if tried == 1 or loss < least or (loss == least and penalty >= _USUAL_PENALTY):
                least, self._path = loss, _PENALTIES[:tried]
                for layer, held_out, _ in solved:
                    self.out_of_fold[held_out.places] = held_out.inputs @ layer
            elif penalty <= _USUAL_PENALTY:  # before that, the loss may rise while only the bias is learnt
                break

    @property
    def mean_loss(self) -> float:
        """Out of fold, as training would report it."""
        return mean_loss(self._head, self.out_of_fold, pack_all(self._examples)).item()

    def layer(self) -> tuple[Tensor, Tensor]:
        """Solves it on all rows, and gives the weight and the bias for the features as they were given."""
        layer = self._solved_on(np.ones(self._examples.n_rows, dtype=bool))
        weight = layer[:, :-1] * self._scales
        return weight, _BIAS_SCALE * layer[:, -1] - weight @ self._centre

    def learn_from(self, unlabelled: Neighbourhoods) -> bool:
        """Lets a head of classes teach itself on these rows, if it is then right more often out of fold."""
        self._unlabelled, taught, examples = unlabelled, self.out_of_fold.clone(), self._examples
        for held_out in inner_folds(examples):
            taught[held_out] = self._inputs[held_out] @ self._solved_on(~held_out).T
        weights, classes = 1 + examples.targets[:, 1:].sum(1), examples.targets[:, 0]
        before, after = (weights @ (each.argmax(1).numpy() == classes) for each in (self.out_of_fold, taught))
        if after > before:
            self.out_of_fold = taught
        else:
            self._unlabelled = None
        return bool(after > before)

    def _solved_on(self, rows: np.ndarray) -> Tensor:
        problem = self._problem(rows)
        for penalty in self._path:
            layer = problem.solve(penalty, self._extra)
        if self._unlabelled:
            # The classes' shares are those of all rows. A fold's are noisy, and would spoil its targets.
            inputs = self._inputs_of(self._unlabelled.features)
            targets = self._unlabelled.targets(inputs @ layer.T, self._examples)
            taught = inputs, partial(F.cross_entropy, target=targets, reduction="sum")
            layer = problem.solve(penalty, [*self._extra, taught])
        return layer

    def _inputs_of(self, features: Tensor) -> Tensor:
        return F.pad((features - self._centre) * self._scales, (0, 1), value=_BIAS_SCALE)

    def _answerable(self, held_out: np.ndarray) -> np.ndarray:
        """Rows of a class that the fold has not learnt would count against learning anything."""
        if self._head.kind != "classification":
            return held_out
        classes = self._examples.targets[:, 0]
        return held_out & np.isin(classes, classes[~held_out])

    def _problem(self, rows: np.ndarray) -> "_Problem":
        examples, head = self._examples, self._head
        places = np.repeat(rows[examples.rows], examples.lengths if KINDS[head.kind].per_token else 1)
        return _Problem(self._inputs, places, examples.take_rows(np.flatnonzero(rows)), head)


class _Problem:
    def __init__(self, inputs: Tensor, places: np.ndarray, examples: Examples, head: Head) -> None:
        self.inputs, self.places, self.loss = inputs[places], places, SummedLoss(examples, head)
        self._layer = inputs.new_zeros(head.width, inputs.shape[1], requires_grad=True)

    @torch.enable_grad()
    def solve(self, penalty: float, extra: Sequence[tuple[Tensor, Callable[[Tensor], Tensor]]]) -> Tensor:
        """`extra` has further inputs, each with the loss of their logits."""
        layer, parts = self._layer, [*extra]
        parts.insert(0, (self.inputs, self.loss))
        optimizer = torch.optim.LBFGS(
            [layer], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            value = penalty * layer.square().sum() + sum(loss(inputs @ layer.T) for inputs, loss in parts)
            value.backward()
            return value.detach()

        optimizer.step(objective)
        return layer.detach()

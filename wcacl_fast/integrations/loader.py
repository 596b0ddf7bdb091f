"""Hands out the batches that a strategy chooses, epoch by epoch, and matches each to its loss."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from reprlib import repr as brief
from typing import Any

import torch
from torch.utils.data import default_collate

from wcacl_fast.errors import InputError
from wcacl_fast.integrations import ranks
from wcacl_fast.integrations.feedback import Feedback
from wcacl_fast.integrations.rounds import Rounds
from wcacl_fast.integrations.scoring import Loss, Scorer, scalar
from wcacl_fast.integrations.streams import Collate, source_for
from wcacl_fast.sampling import Strategy, checks, make_strategy, strategy_options
from wcacl_fast.sampling.driver import Driver
from wcacl_fast.sampling.registry import implied_strategy

_BY_SIZE_ALONE = ("proportional", "sqrt", "annealed")


class CurriculumLoader:
    """Iterates over `(task, batch)` for one epoch. Call `observe(loss)` after training on each.

    Args:
        data: A loader per task, that is, any iterable of batches. With `batch_size`, a data set per task.
        loss: `loss(task, batch)` gives a batch's mean loss, for strategies that score batches.
        model: What is put in evaluation mode while batches are scored.
        strategy: A name of docs/sampler.md, or a `Strategy` with the tasks in the order of `data`.
            By default `robust`, unless `options` or a loaded state belong to another strategy.
        batch_size: Examples per batch and rank.
        collate: Makes a batch from a list of a data set's examples.
        sizes: Each task's number of examples. Streams without it count as equally large.
        batches_per_epoch: By default the sum of the tasks' lengths, and endless if one has none.
        prefetch: How many more batches the loop may take before it observes the first.
        seed: For the strategy and the order of the data. The same on every rank.
        options: The strategy's, such as `scoring="reuse"`.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        loss: Loss | None = None,
        model: torch.nn.Module | None = None,
        *,
        strategy: str | Strategy | None = None,
        batch_size: int | None = None,
        collate: Collate = default_collate,
        sizes: Sequence[int] | None = None,
        batches_per_epoch: int | None = None,
        prefetch: int = 0,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(data, Mapping) or not data or not all(isinstance(name, str) for name in data):
            raise InputError("Give the data as a dictionary from each task's name to its loader or data set.")
        if loss is not None and not callable(loss):
            raise InputError(f"loss must be a function of (task, batch), not {brief(loss)}.")
        if batch_size is not None:
            batch_size = checks.integer("batch_size", batch_size, least=1)
        if batches_per_epoch is not None:
            batches_per_epoch = checks.integer("batches_per_epoch", batches_per_epoch, least=1)
        self._names, self._seed = list(data), checks.seed(seed)
        self._batches_per_epoch, self._prefetch = batches_per_epoch, checks.integer("prefetch", prefetch)
        self._sources = [
            source_for(name, data[name], (self._seed, task), batch_size, collate)
            for task, name in enumerate(data)
        ]
        self._sizes, self._options, self._is_implied = sizes, options, strategy is None
        self._scorer = Scorer(loss, model)
        chosen = self._make_strategy(implied_strategy(options) if strategy is None else strategy)
        self._driver = Driver(chosen, len(data))
        guesses_losses = options.get("scoring") == "reuse" and options.get("initial_losses") is None
        self._measures_initial_losses = guesses_losses and loss is not None

        self._rounds = Rounds(self._driver, self._names, self._sources, self._scorer)
        self._feedback = Feedback(self._driver, self._names, self._scorer)
        self._trained, self._strategy_epoch = [0] * len(data), 0
        self._due: deque[int] = deque()  # the ids of batches that are chosen
        self._out: deque[int] = deque()  # handed out, and not observed yet
        self._ranks_compared = False

    def __len__(self) -> int:
        if (length := self._length()) is None:
            raise TypeError("A task is a stream of unknown length. Give batches_per_epoch to have epochs.")
        return length

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """The rest of the epoch, beginning with any batch that an earlier iterator left unobserved."""
        self._due.extendleft(reversed(self._out))
        self._out.clear()
        length = self._length()
        for _ in repeat(None) if length is None else range(length - sum(self._trained) % length):
            yield self._take()

    def observe(self, loss: torch.Tensor | float, stepped: bool = True) -> None:
        """Takes the mean training loss of the oldest batch handed out, after the optimiser's step.

        Pass `stepped=False` for a batch whose gradient has only been accumulated.
        """
        if not self._out:
            raise InputError("No batch awaits a loss: call observe() once for each batch.")
        loss = scalar(loss, "observe()")
        task, batch = self._rounds.release(id_ := self._out.popleft())
        self._trained[task] += 1
        self._feedback.after_training(id_, task, batch, loss, stepped)
        if self._out:
            self._feedback.before_training(*self._rounds.hold(self._out[0]))

    @property
    def strategy(self) -> Strategy:
        return self._driver.strategy

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return sum(self._trained) // length if (length := self._length()) else 0

    @property
    def shares(self) -> dict[str, float]:
        """Each task's part of all batches trained so far."""
        total = max(sum(self._trained), 1)
        return {name: trained / total for name, trained in zip(self._names, self._trained, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON data, without any batch. It is the same on every rank, and one may ask for it alone."""
        self._feedback.deliver()
        return {
            "format": checks.STATE_FORMAT,
            "tasks": self._names[:],
            "drawn": self._driver.drawn[:],
            "trained": self._trained[:],
            "epoch": self._strategy_epoch,
            "held": sorted(self._rounds.held),
            "due": [*self._out, *self._due],
            "in_step": self._feedback.in_step(),
            "strategy": self.strategy.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from the state of a loader with the same arguments, and reads its batches again."""
        with checks.loading(state, tasks=self._names):
            drawn, trained = (
                checks.integers(key, state[key], len(self._names)) for key in ("drawn", "trained")
            )
            held, due = (checks.integers(key, state[key]) for key in ("held", "due"))
            epoch = checks.integer("epoch", state["epoch"])
            in_step = dict(map(_id_and_score, checks.entries("in_step", state.get("in_step", []))))
            strategy = self.strategy
            if self._is_implied:
                strategy = self._make_strategy(checks.mapping("strategy", state["strategy"])["strategy"])
            strategy.load_state_dict(state["strategy"])
        self._driver.strategy, self._driver.drawn = strategy, drawn
        self._rounds.restore(sorted([*held, *in_step]))
        self._feedback.restore((id_, *self._rounds.release(id_), score) for id_, score in in_step.items())
        self._trained, self._strategy_epoch = trained, epoch
        self._due, self._out, self._ranks_compared = deque(due), deque(), False

    def _make_strategy(self, strategy: str | Strategy) -> Strategy:
        if isinstance(strategy, str):
            names = {"task_names": self._names} if "task_names" in strategy_options(strategy) else {}
            strategy = make_strategy(
                strategy, self._sizes_for(strategy), seed=self._seed, **names | self._options
            )
        elif self._options or len(getattr(strategy, "policy", ())) != len(self._names):
            raise InputError(
                f"strategy must be a name, or a Strategy of {len(self._names)} tasks with no options."
            )
        if self._scorer.loss is None and strategy.needs != "nothing":
            raise InputError('This strategy scores batches: pass loss(task, batch), or use scoring="reuse".')
        return strategy

    def _sizes_for(self, strategy: str) -> Sequence[Any]:
        if self._sizes is not None:
            return checks.entries("sizes", self._sizes, len(self._names))
        sizes = [source.size for source in self._sources]
        if None in sizes and strategy in _BY_SIZE_ALONE:
            name = self._names[sizes.index(None)]
            raise InputError(f"Task {name!r} has no length, and {strategy!r} needs one. Give sizes.")
        return [1] * len(sizes) if None in sizes else sizes

    def _length(self) -> int | None:
        if self._batches_per_epoch is None:
            lengths = [source.length for source in self._sources]
            return None if None in lengths else sum(filter(None, lengths))
        return self._batches_per_epoch

    def _take(self) -> tuple[str, Any]:
        if len(self._out) > self._prefetch:
            raise InputError(
                f"{len(self._out)} batch(es) still await a loss. Call observe(loss) after each; under "
                "Lightning, add a CurriculumCallback. If the loop takes batches ahead, raise prefetch."
            )
        if not self._ranks_compared:
            self._compare_ranks()
        if self._measures_initial_losses and not any(self._driver.drawn):
            self._rounds.measure_initial_losses()
        length = self._length()
        if length and (sum(self._trained) + len(self._out)) // length > self._strategy_epoch:
            self._feedback.deliver()
            self._rounds.new_epoch()
            self._strategy_epoch += 1
        if not self._due:
            self._feedback.deliver()
            self._due.extend(self._rounds.play())
        task, batch = self._rounds.hold(self._due[0])
        self._out.append(self._due.popleft())
        if len(self._out) == 1:
            self._feedback.before_training(task, batch)
        return self._names[task], batch

    def _compare_ranks(self) -> None:
        """Ranks that differ would train different tasks, and in the end wait for each other for ever."""
        if not ranks.agree((self.state_dict(), self.strategy.policy.tolist(), self._length(), self._seed)):
            raise InputError(
                "The ranks' samplers differ. Give each the same tasks, seed, options and saved state; and if "
                "their loaders differ in length, the same sizes and batches_per_epoch."
            )
        for name, source in zip(self._names, self._sources, strict=True) if ranks.count() > 1 else ():
            if ranks.agree(sample := source.sample()) and sample:
                raise InputError(
                    f"Task {name!r} gives every rank the same rows. Give its data set and a batch_size, to "
                    "have them shared out; or give each rank its part, as with a DistributedSampler."
                )
        self._ranks_compared = True


def _id_and_score(pair: Any) -> tuple[int, float]:
    id_, score = checks.entries("in_step", pair, 2)
    return checks.integer("in_step", id_), checks.number("in_step", score)

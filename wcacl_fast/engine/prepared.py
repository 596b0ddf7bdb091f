"""An experiment whose encoder and data are loaded, and what workflows can do with one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wcacl_fast.config import Experiment
from wcacl_fast.data.examples import Head
from wcacl_fast.engine.budget import TRIAL_STEPS, seconds_per_step
from wcacl_fast.engine.head_fitting import FittedHeads, fitted_heads, suited_tasks
from wcacl_fast.engine.placement import Placement
from wcacl_fast.engine.review import Review
from wcacl_fast.engine.start import Start
from wcacl_fast.engine.training import Training
from wcacl_fast.errors import InputError
from wcacl_fast.inference.network import Predictor
from wcacl_fast.model.network import Network
from wcacl_fast.run.checkpoints import newest_sound_checkpoint
from wcacl_fast.run.folder import GIVEN, Memory, Results, Run
from wcacl_fast.run.signals import deferred_signals
from wcacl_fast.tasks import Task
from wcacl_fast.training.course import is_timed
from wcacl_fast.training.loop import Loop

log = logging.getLogger(__name__)

_MOST_FOR_FITTING = 0.75  # of a budget, without a warning


class Prepared:
    """Get one from `prepare`. Every rank makes the same calls. Training uses it up; `variant` gives more."""

    def __init__(
        self,
        experiment: Experiment,
        tasks: Sequence[Task],
        start: Start,
        placement: Placement,
        fitted: FittedHeads | None = None,
    ) -> None:
        self.experiment = experiment  # with every default filled in
        self.tasks, self.ranks = tasks, placement.ranks
        self._start, self._placement, self._fitted = start, placement, fitted

    @property
    def known_heads(self) -> dict[str, Head]:
        """Those that the starting point comes with."""
        return self._start.known_heads

    @property
    def as_in_format_1(self) -> bool:
        """Whether it continues a folder of that format, whose tasks each held rows out by themselves."""
        return self._start.as_in_format_1

    def variant(self, experiment: Experiment, tasks: Sequence[Task]) -> "Prepared":
        """For one more run from the same starting point."""
        with self.ranks.together():
            start = self._start.again()
        return Prepared(experiment, tasks, start, self._placement)

    def targets(self, other: Experiment) -> tuple[list[Task], dict[str, Head]]:
        """Another experiment's tasks as this one's finished model would read them, and that model's heads."""
        heads = self.known_heads | {task.head.name: task.head for task in self.tasks}
        return self._start.load_tasks(other, heads), heads

    def require_trainable(self) -> None:
        """What only a new run asks of its starting point."""
        self._start.require_trainable(self.experiment)

    def network(self) -> Network:
        return self._start.network(self.experiment, self.tasks)

    def loop(self) -> Loop:
        return self._placement.loop(self.experiment, self.tasks, self._network_to_train())

    def _network_to_train(self) -> Network:
        network = self.network()
        for head, weights in self._fitted_heads().weights.items():
            network.heads.assign(head, weights)
        return network

    def _fitted_heads(self) -> FittedHeads:
        if self._fitted is None:
            self._fitted = fitted_heads(self.experiment, self.tasks, self._start, self.ranks)
        return self._fitted

    def steps_in(self, seconds: float, trial_seconds: float) -> int:
        """How many steps would take `seconds` with the fitting of heads, going by a trial on a copy."""
        key = "meta" if self.experiment.meta else "train"
        trial = self.experiment.replace(**{key: getattr(self.experiment, key).replace(steps=TRIAL_STEPS)})
        self._placement.require_resources(trial.train, self._start.packed)
        with self._placement.naming_the_limit_on_memory(trial.train):
            copy = self.variant(trial, self.tasks)
            copy._fitted = fitted = self._fitted_heads()
            if fitted.seconds > _MOST_FOR_FITTING * seconds:
                log.warning(
                    "Fitting the heads took %.0f of the %.0f seconds, which leaves few steps. "
                    "Allow more time, or set train.fit_heads = false.",
                    *(fitted.seconds, seconds),
                )
            return max(round((seconds - fitted.seconds) / seconds_per_step(copy.loop(), trial_seconds)), 1)

    def with_first_plan(self, steps: int) -> "Prepared":
        experiment = self.experiment.replace(train=self.experiment.train.replace(plans=[[0, steps]]))
        return Prepared(experiment, self.tasks, self._start, self._placement, self._fitted)

    def untrained(self, keep_in: Run | None = None) -> Predictor:
        """The starting point under this experiment's heads. It can be kept as a folder's model."""
        network = self.network()
        with self.ranks.together():
            if keep_in and self.ranks.leads:
                keep_in.save_model(network, self._start.tokenizer)
        return Predictor.of(network, self.experiment.train, self.ranks)

    def fit(self, out: Path, resume: bool = False, appraise: bool = False) -> Results:
        """`appraise` asks for a `Review`."""
        folder, ranks, train = Run(out), self.ranks, self.experiment.train
        with self.claimed(folder, resume, "train") as finished:
            if finished:
                log.info("%s is already finished.", out)
                return ranks.everyones(folder.results() if ranks.leads else None)[0]
            with ranks.together():
                review = (
                    Review(self.experiment, self.tasks, self._start, folder, ranks)
                    if appraise and ranks.leads
                    else None
                )
            if train.fit_heads and self._has_checkpoint(folder):  # which has the heads already
                self._fitted = FittedHeads({}, 0.0)
            network = self._network_to_train()
            with deferred_signals(ranks) as poll:
                training = Training(
                    network,
                    lambda network: self._placement.loop(self.experiment, self.tasks, network),
                    folder,
                    poll,
                    starts_trained=self._starts_trained(),
                    review=review,
                    seconds_so_far=self._fitted_heads().seconds,
                )
                log.info(
                    "Training %s on %d task(s) for %d steps (%s, %s) into %s",
                    *(self.experiment.model.encoder, len(self.tasks), training.loop.steps),
                    *(self._placement, train.precision, out),
                )
                return training.complete(self._start.tokenizer)

    def _has_checkpoint(self, folder: Run) -> bool:
        with self.ranks.together():
            found = self.ranks.leads and bool(newest_sound_checkpoint(folder.checkpoints))
        return self.ranks.everyones(found)[0]

    def _starts_trained(self) -> bool:
        fitted = suited_tasks(self.tasks, self._start) if self.experiment.train.fit_heads else []
        heads = {task.head for task in fitted}
        return self._start.has_trained([task for task in self.tasks if task.head not in heads])

    @contextmanager
    def claimed(self, folder: Run, resume: bool, command: str, **more: Any) -> Iterator[bool]:
        """Begins or reopens the folder, and yields whether it is finished. `more` must not change either."""
        train, placement = self.experiment.train, self._placement
        placement.require_resources(train, self._start.packed)
        with self.ranks.together():
            if is_timed(train) and not train.plans:
                raise InputError(
                    "train.minutes is only for `wcacl train` without [meta]. Remove it. "
                    "`compare` has --seconds."
                )
            if self.ranks.leads and not folder.begun:
                self.require_trainable()
        inputs = {
            "command": command,
            "data": {f"task {task.name!r}": task.fingerprint for task in self.tasks},
            "weights": self._start.checksum(),
            "ds_config": placement.identity,
            GIVEN: placement.extensions.names(),
        }
        held_out = {task.name: task.held_out for task in self.tasks if task.held_out is not None}
        memory = Memory(held_out, self._start.inherited(self.experiment))
        with (
            folder.claimed(self.ranks, resume, self.experiment, inputs | more, memory) as finished,
            placement.naming_the_limit_on_memory(train),
        ):
            yield finished

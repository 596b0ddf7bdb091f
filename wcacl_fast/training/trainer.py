"""The Trainer: takes a network through its steps, and remembers its best weights. It writes no files."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast import clock
from wcacl_fast.config import Experiment
from wcacl_fast.model.network import Network
from wcacl_fast.sampling import Strategy
from wcacl_fast.tasks import Task
from wcacl_fast.training.backends.base import WEIGHTS, Backend
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.frozen_layers import compute_once
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.meta import MamlLoop, MetaLoop
from wcacl_fast.training.multitask import MultiTaskLoop
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.schedule import Schedule

log = logging.getLogger(__name__)

Line = dict[str, Any]  # of metrics.jsonl
Judge = Callable[["Trainer"], dict[str, Any]]  # scores the weights as they are: `tasks`, `average`, `worst`

_BEST = "best"
_WARM_UP_STEPS = 3


@dataclass
class Standing:
    """What a Trainer keeps track of around its loop."""

    reviewed: int = -1  # the last step that was evaluated and logged, as far as either was due
    seconds: float = 0.0
    startup_seconds: float = 0.0  # the part of them that earlier processes spent on starting
    best_score: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0


class Trainer:
    """Every rank makes one, and the same calls. It takes over the network that it is given."""

    def __init__(
        self,
        settings: Experiment,
        tasks: Sequence[Task],
        network: Network,
        strategy: Strategy,
        ranks: Ranks,
        deepspeed: DeepSpeedSettings | None = None,
        judge: Judge | None = None,
        starts_trained: bool = False,
    ) -> None:
        """With no `judge` it never evaluates. A network that `starts_trained` competes for the best."""
        self._train, self.ranks = settings.train, ranks
        self._judge, self._starts_trained = judge, starts_trained
        self._skeleton = _without_trained_weights(network)
        self.loop = _loop(settings, tasks, network, strategy, ranks, deepspeed)
        self.standing = Standing(seconds=self.loop.backend.startup_seconds)
        self.started: float | None = None  # by `clock`, if the budget is a whole command's
        self._best: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        return self.loop.step

    @property
    def is_over(self) -> bool:
        return self.step == self.loop.steps or self.standing.evaluations_since_best == self._train.patience

    @property
    def startup_seconds(self) -> float:
        return self.standing.startup_seconds + self.loop.backend.startup_seconds

    @property
    def _seconds_of_steps(self) -> float:
        """Any step may compile a kernel or capture a graph, which says nothing about the speed."""
        return self.standing.seconds - self.startup_seconds

    @property
    def seconds_of_the_command(self) -> float | None:
        return None if self.started is None else clock.now() - self.started

    def compute_frozen_layers_once(self, poll: Callable[[], Any] = lambda: None) -> None:
        """If that saves time. Call it before the first step, also of a resumed run."""
        with self._timed():
            compute_once(self.loop, poll)

    def run(self, until: int | None = None) -> list[Line]:
        """Trains to that step, or else to the end, and returns what was logged. A pause changes nothing."""
        lines = self._take_stock()
        while not self.is_over and (until is None or self.step < until):
            with self._timed():
                self.loop.advance()
            if self.step == self.loop.steps:  # the final scores need the memory
                self.loop.backend.release_graphs()
            if self.loop.schedule.wants_the_time(self.step):
                self._settle()
                spent = self.ranks.everyones([self._seconds_of_steps, self.seconds_of_the_command])[0]
                self.loop.schedule.revise(self.step, *spent)  # all ranks go by the first one's clock
            lines += self._take_stock()
        if self.is_over:
            self._settle()
        return lines

    def seconds_per_step(self, trial_seconds: float) -> float:
        """Trains for about that long to find out. Every rank gets the same figure."""
        self.run(_WARM_UP_STEPS)
        self._settle()
        warm, is_enough = self._seconds_of_steps, False
        while not (is_enough or self.is_over):
            self.run(self.step + 1)
            is_enough = bool(self.ranks.most(self._seconds_of_steps - warm > trial_seconds))
        self._settle()
        return self.ranks.everyones((self._seconds_of_steps - warm) / (self.step - _WARM_UP_STEPS))[0]

    def network(self, best: bool = True) -> Network:
        """Gives the best weights, or else the latest, whole and in fp32 on the host. Ask when paused."""
        network = copy.deepcopy(self._skeleton)
        network.load_state_dict(
            (best and self._best) or self.loop.backend.gather(), strict=False, assign=True
        )
        return network

    def state_dict(self) -> dict[str, Any]:
        """All but `tensors` is JSON. Those are whole, so that any back end and any ranks can go on."""
        self._settle()
        backend = self.loop.backend
        return {
            "loop": self.loop.state_dict(),
            "backend": backend.state_dict(),
            "run": asdict(self.standing) | {"startup_seconds": self.startup_seconds},
            "seconds_of_the_command": self.seconds_of_the_command,
            "tensors": {which: backend.gather(which) for which in (WEIGHTS, *backend.moments)}
            | {_BEST: self._best},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        backend, tensors = self.loop.backend, state["tensors"]
        for which in (WEIGHTS, *backend.moments):
            backend.scatter(tensors[which].__getitem__, which)
        backend.load_state_dict(state["backend"])
        self.loop.load_state_dict(state["loop"])
        self.standing = Standing(**state["run"])
        self.standing.seconds += backend.startup_seconds
        if self.started is not None:  # loading again comes on top, or many restarts would leave no steps
            self.started = clock.now() - (state.get("seconds_of_the_command") or self._seconds_of_steps)
        self._best = {name: weights.clone() for name, weights in tensors.get(_BEST, {}).items()}

    def _take_stock(self) -> list[Line]:
        """An interruption in here changes nothing, so a resumed run does it again."""
        step, lines = self.step, []
        if self.standing.reviewed < step:
            judge = self._judge if self._evaluation_is_due() else None
            if judge or (step and step % self._train.log_every == 0):
                self._settle()
                dev = {"dev": self._ranked(judge(self))} if judge else {}
                lines.append(self.loop.report() | dev)
        self.standing.reviewed = step
        return lines

    def _evaluation_is_due(self) -> bool:
        loop, every = self.loop, self._train.eval_every
        if loop.step == 0:
            return bool(loop.steps and self._train.keep_best) and self._starts_trained
        if loop.step == loop.steps:
            return True
        return loop.ends_epoch() if every is None else every > 0 and loop.step % every == 0

    def _ranked(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Keeps the weights if these scores are the best so far, and returns the scores to log."""
        rows = scores.get("scored_on", "dev")
        log.info("step %d: %s average %.1f, worst %.1f", self.step, rows, scores["average"], scores["worst"])
        by_task, standing = {name: task["score"] for name, task in scores["tasks"].items()}, self.standing
        if measure := self._train.keep_best:
            score = scores[measure] if measure in ("average", "worst") else by_task[measure]
            standing.evaluations_since_best += 1
            if standing.best_score is None or score > standing.best_score:
                standing.best_score, standing.best_step = score, self.step
                standing.evaluations_since_best = 0
                self._best = {name: weights.clone() for name, weights in self.loop.backend.gather().items()}
        return scores | {"tasks": by_task}

    def _settle(self) -> None:
        with self._timed():
            self.loop.settle()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = clock.now()
        yield
        self.standing.seconds += clock.now() - started


def _loop(
    settings: Experiment,
    tasks: Sequence[Task],
    network: Network,
    strategy: Strategy,
    ranks: Ranks,
    deepspeed: DeepSpeedSettings | None,
) -> Loop:
    train, meta = settings.train, settings.meta
    if is_maml := meta and meta.algorithm == "maml":  # it takes raw gradients, and steps itself
        train = train.replace(optimizer="sgd", max_grad_norm=0.0)
        deepspeed = deepspeed and deepspeed.without_clipping()
    if train.activation_checkpointing:
        network.encoder.recompute_activations()
    if deepspeed:
        from wcacl_fast.training.backends.deepspeed.backend import zero_backend

        backend: Backend = zero_backend(network, train, ranks, deepspeed)
    else:
        backend = PlainBackend(network, train, ranks)
    if meta:
        if deepspeed and deepspeed.scheduler:
            log.warning("%s: `scheduler` has no effect under [meta].", deepspeed.path)
        return (MamlLoop if is_maml else MetaLoop)(settings, tasks, backend, strategy)
    rates = deepspeed.schedule(Schedule.of(settings, tasks).scheduled_steps) if deepspeed else None
    return MultiTaskLoop(settings, tasks, backend, strategy, rates)


def _without_trained_weights(network: Network) -> Network:
    """Makes a copy that no back end will shard, cast or hook, to be given whole fp32 weights later."""
    stand_ins = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta") if p.requires_grad else p.detach())
        for p in network.parameters()
    }
    return copy.deepcopy(network, stand_ins)

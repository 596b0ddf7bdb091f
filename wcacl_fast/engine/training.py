"""One run, from its first step or its last checkpoint to its saved model and results."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from wcacl_fast.engine.budget import Pacer
from wcacl_fast.engine.review import Review
from wcacl_fast.errors import Interrupted
from wcacl_fast.inference.network import Predictor
from wcacl_fast.model.network import Network
from wcacl_fast.run.folder import RESULTS_FORMAT, Results, Run
from wcacl_fast.run.progress import meter
from wcacl_fast.run.state import Standing, WeightsByName, restore_state, save_state
from wcacl_fast.run.tensorboard import mirror
from wcacl_fast.scoring.evaluation import Outputs, Scores, evaluate, outputs_of, summarise
from wcacl_fast.tasks import HELD_OUT, Task
from wcacl_fast.training.course import is_timed
from wcacl_fast.training.loop import Loop

log = logging.getLogger(__name__)


class Training:
    """Every rank makes one, and gets the same results."""

    def __init__(
        self,
        network: Network,
        make_loop: Callable[[Network], Loop],
        folder: Run,
        poll: Callable[[], None],
        starts_trained: bool,
        review: Review | None,
        seconds_so_far: float = 0.0,
    ) -> None:
        """`starts_trained` says that the network already does every task, and so competes for the best."""
        self.skeleton = _without_trained_weights(network)
        self.loop = make_loop(network)
        self.folder, self.poll, self.starts_trained = folder, poll, starts_trained
        self.ranks, self.train = self.loop.backend.ranks, self.loop.experiment.train
        self.backend, self.review = self.loop.backend, review
        self.standing, self.best = restore_state(folder, self.loop)
        self.last_outputs: list[Outputs] = []  # of the last step's weights, in fp32
        self.standing.seconds += seconds_so_far + self.backend.startup_seconds
        minutes = self.train.minutes if is_timed(self.train) else None
        self.pacer = Pacer(self.loop, 60 * minutes) if minutes else None

    def complete(self, tokenizer: PreTrainedTokenizerBase) -> Results:
        loop, every = self.loop, self.train.checkpoint_every
        board = self.folder.tensorboard if self.train.tensorboard and self.ranks.leads else None
        try:
            with (
                meter(loop.steps, loop.step, loop.total("tokens")) as self.meter,
                mirror(board, self.standing.reviewed + 1) as self.mirror,
            ):
                self._take_stock()
                while not self._is_over():
                    with self._timed():
                        loop.advance()
                    self._keep_pace()
                    self._take_stock()
                    self.meter.show(loop.step, loop.steps, loop.total("tokens"))
                    if every and (loop.step % every == 0 or self._is_over()):
                        self._save()
                    self.poll()
            return self._finish(tokenizer)
        except Interrupted:
            self._save()
            log.info("Saved %s at step %d.", self.folder.path, loop.step)
            raise

    def _is_over(self) -> bool:
        return (
            self.loop.step == self.loop.steps or self.standing.evaluations_since_best == self.train.patience
        )

    def _keep_pace(self) -> None:
        if self.pacer and self.pacer.is_due():
            with self._timed():
                self.loop.settle()
            standing = self._standing()
            self.pacer.revise(standing.seconds - standing.startup_seconds)

    def _take_stock(self) -> None:
        """An interruption in here changes nothing, so a resumed run does it again."""
        step = self.loop.step
        evaluates = self._evaluation_is_due()
        if self.standing.reviewed < step and (evaluates or (step and step % self.train.log_every == 0)):
            with self._timed():
                self.loop.settle()
            dev = {"dev": self._evaluate()} if evaluates else {}
            line: dict[str, Any] = self.loop.report() | dev
            self.meter.loss = line["loss"]
            with self.ranks.together():
                if self.ranks.leads:
                    self.folder.log(line)
                    self.mirror(line)
        self.standing.reviewed = step

    def _evaluation_is_due(self) -> bool:
        loop, every = self.loop, self.train.eval_every
        if loop.step == 0:
            return bool(loop.steps and self.train.keep_best) and self.starts_trained
        if loop.step == loop.steps:
            return True
        return loop.ends_epoch() if every is None else every > 0 and loop.step % every == 0

    def _evaluate(self) -> dict[str, Any]:
        if self.loop.step == self.loop.steps:
            self.last_outputs = self._final_outputs(
                self.backend.gather(), self.loop.tasks, self.train.eval_rows
            )
            scores = _measured(self.last_outputs)
        else:
            scores = evaluate(
                Predictor(self.loop.feeder, self.poll).logits, self.loop.tasks, self.train.eval_rows
            )
        log.info("step %d: dev average %.1f, worst %.1f", self.loop.step, scores["average"], scores["worst"])
        by_task = {name: task["score"] for name, task in scores["tasks"].items()}
        if self.train.keep_best:
            self._keep_if_best(
                (by_task | {key: scores[key] for key in ("average", "worst")})[self.train.keep_best]
            )
        return scores | {"tasks": by_task}

    def _keep_if_best(self, score: float) -> None:
        standing = self.standing
        standing.evaluations_since_best += 1
        if standing.best_score is None or score > standing.best_score:
            standing.best_score, standing.best_step = score, self.loop.step
            standing.evaluations_since_best = 0
            self.best = {name: weights.clone() for name, weights in self.backend.gather().items()}

    def _final_outputs(
        self, weights: WeightsByName, tasks: Sequence[Task], rows: int | None
    ) -> list[Outputs]:
        logits = Predictor.of(self._network_with(weights), self.train, self.ranks, self.poll).logits
        return [outputs_of(logits, task, rows) for task in tasks]

    def _network_with(self, weights: WeightsByName) -> Network:
        network = copy.deepcopy(self.skeleton)
        network.load_state_dict(weights, strict=False, assign=True)
        return network

    def _finish(self, tokenizer: PreTrainedTokenizerBase) -> Results:
        weights = self.best or self.backend.gather()
        keeps_last = self.standing.best_step in (None, self.loop.step)
        dev = (keeps_last and self.last_outputs) or self._final_outputs(
            weights, self.loop.tasks, self.train.eval_rows
        )
        tested = [replace(task, dev=task.test) for task in self.loop.tasks if task.test]
        test = self._final_outputs(weights, tested, None) if tested else []
        with self.ranks.together():
            if self.review:
                scores = self.review.scores(dev, test, self._network_with(weights))
            else:
                scores = _measured(dev) | ({"test": _measured(test)} if test else {})
        results = self.ranks.everyones(self._results(scores))[0]
        with self.ranks.together():
            if self.ranks.leads:
                self.folder.save_model(self._network_with(weights), tokenizer)
                if self.pacer:
                    as_it_went = self.train.replace(steps=self.loop.steps, plans=self.loop.course.plans)
                    self.folder.write_experiment(self.loop.experiment.replace(train=as_it_went))
                self.folder.finish(results)
        return results

    def _results(self, scores: Scores) -> Results:
        loop, standing = self.loop, self._standing()
        for task, tally in zip(loop.tasks, loop.tallies, strict=True):
            scores["tasks"][task.name] |= {
                "share": tally.trained / (loop.total("trained") or 1),
                "passes": tally.examples / len(task.train),
            }
        train: dict[str, float] = {"steps": loop.step}
        train |= {count: loop.total(count) for count in ("examples", "tokens", "scored_tokens")}
        train |= {"seconds": standing.seconds, "startup_seconds": standing.startup_seconds}
        train["packed"] = self.skeleton.encoder.packed
        if self.train.keep_best:
            train["best_step"], scores["chosen_on"] = standing.best_step or 0, "dev"
        if any(HELD_OUT in task.dev for task in loop.tasks):
            scores["scored_on"] = HELD_OUT
        return {"format": RESULTS_FORMAT, **scores, "train": train}

    def _standing(self) -> Standing:
        """The back end counts start-up from this process's start, and the standing that of earlier ones."""
        startup = self.standing.startup_seconds + self.backend.startup_seconds
        return replace(self.standing, startup_seconds=startup)

    def _save(self) -> None:
        with self._timed():
            self.loop.settle()
        save_state(self.folder, self.loop, self._standing(), self.best)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = perf_counter()
        yield
        self.standing.seconds += perf_counter() - started


def _measured(outputs: Sequence[Outputs]) -> Scores:
    return summarise({own.task.name: own.measure() for own in outputs})


def _without_trained_weights(network: Network) -> Network:
    """A copy that no back end will shard, cast or hook, to be given whole fp32 weights later."""
    stand_ins = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta") if p.requires_grad else p.detach())
        for p in network.parameters()
    }
    return copy.deepcopy(network, stand_ins)

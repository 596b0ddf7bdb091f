"""Whole runs in a worker, through the public interface, with what each step cost and what the run said."""

import json
import logging
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import toy_run
from reptile_reference import distance

from tests.distributed.launched import ROOT
from tests.rehearsal import pretend
from wcacl_fast import api
from wcacl_fast.training.loop import Loop

# Under SGD, an error in a gradient is one in the weights.
SGD = {"optimizer": "sgd", "lr": 0.05, "epochs": 1, "precision": "fp32"}
TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}


@dataclass
class Outcome:
    path: Path
    moved: float  # the distance from the first weights to the last
    steps: list  # the Counts of each `Loop.advance`
    warnings: list  # of all ranks

    @property
    def replays(self):
        return sum(counts.launches["replay"] for counts in self.steps)

    @property
    def fallbacks(self):
        return [text for text in self.warnings if "failed its check" in text or "graph" in text]

    def error_from(self, expected):
        """As a share of the distance that the expected run moved."""
        return distance(toy_run.weights(self.path), toy_run.weights(expected.path)) / expected.moved


def write_toy(folder, tasks=("colours", "moods", "shares"), model=(), train=(), **tables):
    model, train = {"dropout": 0.0} | dict(model), SGD | {"steps": 4, "eval_rows": 8} | dict(train)
    return toy_run.write_experiment(folder, tasks, model=model, train=train, **tables)


def on(on_cards, stage, experiment, out, function=None, card=pretend.H100, zero=(), **options):
    """`train` on one card without a stage, else on two, with the project's own ds.json at that stage."""
    if stage is None:
        return on_cards(1, card)(function or train, experiment, out, **options)
    config = json.loads((ROOT / "ds.json").read_text())
    config["zero_optimization"].update(zero, stage=stage)
    # From the usual scale, a toy's first step overflows and is skipped, which a run in fp32 does not match.
    config["fp16"] = {"enabled": "auto", "initial_scale_power": 14}
    (path := out.with_suffix(".json")).write_text(json.dumps(config))
    return on_cards(2, card)(function or train, experiment, out, ds_config=path, **options)


def train(ranks, experiment, out, ds_config=None, losses=None, free=None, **settings):
    """`free` holds by rank the bytes that its card has left for the steps. `settings` are keys of [train]."""
    overrides = [f"train.{key}={json.dumps(value)}" for key, value in settings.items()]
    advance, steps, ends = Loop.advance, [], []

    def counted(loop):
        if not steps:
            ends.append(_weights(loop))
            if ranks.rank in (free or {}):
                shortage.enter_context(pretend.only_free(free[ranks.rank]))
        with pretend.counting() as counts:
            advance(loop)
        steps.append(counts)
        if loop.step == loop.steps:
            shortage.close()
            ends.append(_weights(loop))

    with ExitStack() as shortage, mock.patch.object(Loop, "advance", counted), listening() as heard:
        api.train(api.load_experiment(experiment, overrides), out, ds_config=ds_config, losses=losses)
    everyones = [text for texts in ranks.everyones(heard) for text in texts]
    return Outcome(out, distance(*ends), steps, everyones)


def _weights(loop):
    return {name: weights.clone() for name, weights in loop.backend.gather().items()}


@contextmanager
def listening():
    """Yields a list that holds, once the block ends, what was warned of in it."""
    heard, handler, log = [], BufferingHandler(capacity=10_000), logging.getLogger("wcacl_fast")
    handler.setLevel(logging.WARNING)
    with mock.patch.object(log, "handlers", [handler]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield heard
    heard += [str(each.message) for each in caught if each.category is RuntimeWarning]
    heard += [record.getMessage() for record in handler.buffer]

"""Whole runs on launched ranks, and what it means for two runs to agree."""

import os
import signal
from contextlib import nullcontext
from functools import wraps
from unittest import mock

import pytest
import torch
import toy_run
from reptile_reference import distance

from wcacl_fast.config.file import load_experiment
from wcacl_fast.errors import Interrupted
from wcacl_fast.fitting import fit_into, make_plan
from wcacl_fast.hardware import DTYPES
from wcacl_fast.run.folder import Run
from wcacl_fast.training.backends.deepspeed.internals import import_deepspeed
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.ranks import Ranks

ALONE = Ranks(torch.device("cpu"))


def allowing_fp16(function):
    """A CPU's emulation of it is too slow for users, but it tests the loss scale."""

    @wraps(function)
    def allowed(ranks, *arguments, **options):
        if ranks.device.type != "cpu":
            return function(ranks, *arguments, **options)
        cpu = import_deepspeed().get_accelerator()
        with (
            mock.patch.object(cpu, "is_fp16_supported", lambda: True),
            mock.patch.object(cpu, "supported_dtypes", lambda: list(DTYPES.values())),
            mock.patch("wcacl_fast.fitting.planning.require_runnable_here"),
        ):
            return function(ranks, *arguments, **options)

    return allowed


def run(ranks, experiment, out, config=None, overrides=(), stop_at=None):
    """Begins or resumes. With `stop_at`, the last rank gets SIGTERM during that step."""
    advance = Loop.advance

    def advance_and_signal(loop):
        advance(loop)
        if loop.step == stop_at and ranks.rank == ranks.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    plan = make_plan(load_experiment(experiment, overrides), ranks, config, Run(out).decisions(ranks))
    with (
        mock.patch.object(Loop, "advance", advance_and_signal),
        pytest.raises(Interrupted) if stop_at else nullcontext(),
    ):
        fit_into(Run(out), plan, ranks, resume=True)
    return out


def choices(folder):
    """At every step, how many batches of each task have been trained and how many wait."""
    return [
        (line["step"], {name: (task["batches"], task["queue"]) for name, task in line["tasks"].items()})
        for line in toy_run.lines(folder)
    ]


def assert_same_run(actual, expected, start):
    assert choices(actual) == choices(expected)
    weights = toy_run.weights(expected)
    assert {value.dtype for value in toy_run.weights(actual).values()} == {torch.float32}
    assert distance(toy_run.weights(actual), weights) < 1e-3 * distance(toy_run.weights(start), weights)
    ours, theirs = toy_run.results(actual), toy_run.results(expected)
    for count in ("steps", "examples", "tokens", "scored_tokens"):
        assert ours["train"][count] == theirs["train"][count]
    for name, task in theirs["tasks"].items():
        assert ours["tasks"][name]["examples"] == task["examples"]
        assert ours["tasks"][name]["metrics"] == pytest.approx(task["metrics"], abs=0.01)

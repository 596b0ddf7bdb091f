"""SIGKILL at random moments. WCACL_KILLS=20 runs the long version.

A rank kills itself a seeded number of function calls after some landmark, so that the machine's speed has no
say in where the kill lands.
"""

import os
import random
import signal
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle, islice

import numpy as np
import pytest
import toy_run
from toy_choices import FOLDS, STEPS, among_toys, write_open_experiment

from tests.distributed.forked import Job, as_torchrun
from wcacl_fast.fitting import heads, probes, stages
from wcacl_fast.model.base import Base
from wcacl_fast.run import checkpoints, folder, keeping
from wcacl_fast.training.loop import Loop

KILLS = int(os.environ.get("WCACL_KILLS", 4))
# A moment -> the function that has just returned, at most how often, and at most how many calls follow
LANDMARKS = {
    "starting": (Base, "checksum", 1, 5000),
    "restoring": (keeping, "newest_sound_checkpoint", 1, 500),
    "training": (Loop, "advance", 4, 10_000),
    "writing": (checkpoints, "save_file", 2, 1),
    "committing": (checkpoints, "save_file", 2, 150),  # flushing, renaming and pruning
    "finishing": (folder, "save_model", 1, 600),
}
MOMENTS = ("training", "writing", "committing", "training", "restoring", "committing", "training", "starting")
# Each is the function after whose nth return the process dies, when it resumes after the one before.
STAGES = {
    "a probe": (probes, "_share_removed", 1),
    "the second fold": (Loop, "advance", STEPS // FOLDS + 1),
    "the last head": (heads, "fit_ngrams", 2),
    "the last steps": (Loop, "advance", 3),
    "the scores": (stages, "appraise", 1),
}
_IN_THE_JOB = ExitStack()


def die_later(moment, seed, size, rank):
    rng, (owner, name, most_returns, most_calls) = random.Random(seed), LANDMARKS[moment]
    victim = rng.randrange(size) if moment == "training" else 0  # the first rank does all the writing
    returns, calls = count(rng.randrange(most_returns), -1), count(rng.randrange(most_calls), -1)
    function = getattr(owner, name)

    def count_down(_frame, event, _argument):
        if event in ("call", "c_call") and next(calls) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def landmark(*arguments):
        result = function(*arguments)
        if next(returns) == 0:
            if moment == "writing":  # native code makes no calls to count, so the file is torn here
                os.truncate(arguments[1], rng.randrange(arguments[1].stat().st_size))
            sys.setprofile(count_down)
        return result

    if rank == victim:
        setattr(owner, name, landmark)


@pytest.mark.parametrize(
    ("size", "stage", "precision"), [(1, None, "fp32"), (2, 2, "fp32"), (2, 3, "bf16")], ids=str
)
def test_a_run_killed_again_and_again_ends_bit_for_bit_the_same(tmp_path, ds_config, size, stage, precision):
    steps = 4 * KILLS  # more than the kills can take it to
    train = {"steps": steps, "checkpoint_every": 2, "log_every": 1, "precision": precision}
    tasks = ("colours", "shares", "early")
    experiment = toy_run.write_experiment(tmp_path, tasks, model={"dropout": 0.1}, train=train)
    flags = ["--resume"] if stage is None else ["--resume", "--ds_config", ds_config(stage)]
    calm, killed = tmp_path / "calm", tmp_path / "killed"

    def start(out, prepare=None):
        return Job(tmp_path, ["train", experiment, "--out", out, *flags], as_torchrun(size), prepare)

    for number, moment in enumerate([*islice(cycle(MOMENTS), KILLS - 1), "finishing"]):
        with start(killed, partial(die_later, moment, f"{stage} {number}", size)) as job:
            assert sorted(job.statuses()) == [-signal.SIGKILL, 1][:size], (moment, job.outputs())
        assert "damaged" not in job.outputs()[0]
        assert moment != "writing" or any(killed.glob("checkpoints/.step-*"))
    with start(killed) as job:
        assert job.statuses() == [0] * size, job.outputs()
    with start(calm) as job:
        assert job.statuses() == [0] * size, job.outputs()

    for name in ("model/model.safetensors", "model/heads.safetensors", "metrics.jsonl"):
        assert (killed / name).read_bytes() == (calm / name).read_bytes(), name
    assert [line["step"] for line in toy_run.lines(killed)] == list(range(1, steps + 1))
    assert toy_run.results(killed)["tasks"] == toy_run.results(calm)["tasks"]
    assert {path.relative_to(killed) for path in killed.rglob("*")} == {
        path.relative_to(calm) for path in calm.rglob("*")
    }


def die_in(stage, candidates, _rank):
    _IN_THE_JOB.enter_context(among_toys(candidates))
    if not stage:
        return
    owner, name, returns = STAGES[stage]
    function, returned = getattr(owner, name), count(1)

    def landmark(*arguments, **options):
        result = function(*arguments, **options)
        if next(returned) == returns:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, landmark)


def test_the_default_procedure_resumes_after_a_kill_in_each_stage(tmp_path):
    toy, calm, killed = write_open_experiment(tmp_path), tmp_path / "calm", tmp_path / "killed"
    flags, logs = ["--resume", "--set", "train.checkpoint_every=2"], {}
    for stage, out in [*((stage, killed) for stage in STAGES), (None, killed), (None, calm)]:
        with Job(
            tmp_path, ["train", toy, "--out", out, *flags], prepare=partial(die_in, stage, tmp_path)
        ) as job:
            assert job.statuses() == [-signal.SIGKILL if stage else 0], (stage, job.outputs())
        [logs[stage]] = job.outputs()

    def stages_that_say(words):
        return [stage for stage in STAGES if words in logs[stage]]

    assert stages_that_say("Probing") == ["a probe", "the second fold"]
    assert stages_that_say("fold 1 of") == ["the second fold"]
    assert stages_that_say("fold 2 of") == ["the second fold", "the last head"]
    assert stages_that_say("Fitting the head") == ["the last head", "the last steps"]
    assert stages_that_say("Resuming at step 2") == ["the scores"]
    toy_run.assert_same_run(killed, calm)
    # Not the bytes: safetensors writes the keys of its metadata in any order.
    ours, theirs = (folder.Run(run).out_of_fold()["label"]._asdict() for run in (killed, calm))
    np.testing.assert_equal(ours, theirs)
    assert (killed / "calibration.json").read_bytes() == (calm / "calibration.json").read_bytes()
    assert {path.relative_to(killed) for path in killed.rglob("*")} == {
        path.relative_to(calm) for path in calm.rglob("*")
    }

"""When one rank is in trouble, all of them end soon, and the cause is told."""

import errno
import os
import signal
from functools import partial

import pytest
import torch
import toy_run

from tests.distributed.forked import Job, as_torchrun
from wcacl_fast.plan import reading
from wcacl_fast.run import checkpoints
from wcacl_fast.training.backends.base import Backend


@pytest.fixture
def start(tmp_path, ds_config):
    train = {"steps": 10_000, "log_every": 1, "checkpoint_every": 2}
    experiment = toy_run.write_experiment(tmp_path, train=train)

    def start(prepare=None, stage=2, flags=()):
        arguments = ["train", experiment, "--out", tmp_path / "run", "--ds_config", ds_config(stage), *flags]
        return Job(tmp_path, arguments, as_torchrun(2), prepare)

    return start


def saved_steps(folder):
    return sorted(int(path.stem.removeprefix("step-")) for path in folder.glob("run/checkpoints/step-*"))


def outcome(job):
    """A rank that was left waiting for another would take half an hour, and so has no status."""
    statuses, outputs = job.statuses(), job.outputs()
    assert "Traceback" not in "".join(outputs), outputs
    return statuses, outputs


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, [0, 1]), (signal.SIGUSR1, [1]), (signal.SIGINT, [0])]
)
def test_a_signal_saves_and_stops_every_rank(tmp_path, start, number, ranks):
    with start(flags=["--set", "train.checkpoint_every=0"]) as job:
        job.wait_until(lambda: "Training" in job.outputs()[0])
        job.signal(number, ranks)
        statuses, (first, second) = outcome(job)
    assert statuses == [128 + number] * 2
    assert saved_steps(tmp_path) == [toy_run.lines(tmp_path / "run")[-1]["step"]]
    assert "--resume" in first and second == ""


@pytest.mark.parametrize(("stage", "victim"), [(0, 0), (3, 1)])
def test_the_others_notice_a_dead_rank(tmp_path, start, stage, victim):
    with start(stage=stage) as job:
        job.wait_until(lambda: saved_steps(tmp_path))
        job.signal(signal.SIGKILL, [victim])
        statuses, outputs = outcome(job)
    assert statuses[1 - victim] == 1
    assert "lost contact with another rank" in outputs[1 - victim]


def spoil_the_second_ranks_file(path, rank):
    """As if that node had a copy of its own."""
    load_tasks = reading.load_tasks
    if rank == 1:
        reading.load_tasks = lambda configs, *rest: load_tasks(
            [own.replace(train=str(path)) if own.name == "colours" else own for own in configs], *rest
        )


def test_bad_data_on_one_rank_stops_all(tmp_path, start):
    (tmp_path / "ragged.csv").write_text("text,label\na,red\nb,green,blue\n")
    with start(partial(spoil_the_second_ranks_file, tmp_path / "ragged.csv")) as job:
        statuses, (first, second) = outcome(job)
    assert statuses == [2, 2]
    assert "rank 1" in first and "ragged.csv" in first and second == ""
    assert not (tmp_path / "run").exists()


def test_a_different_copy_of_the_data_is_refused(tmp_path, start):
    rows = (tmp_path / "colours-train.csv").read_text().splitlines()
    (tmp_path / "other.csv").write_text("\n".join(rows[:-1]))
    with start(partial(spoil_the_second_ranks_file, tmp_path / "other.csv")) as job:
        statuses, (first, _) = outcome(job)
    assert statuses == [2, 2]
    assert "rank 1" in first and "colours" in first


def spoil_a_later_pass(how, rank):
    learn = Backend.learn

    def spoilt(backend, batch, *arguments, **options):
        if rank == 1 and backend.state_dict()["steps"] == 3:
            if how == "memory":
                torch.empty(2**60, dtype=torch.uint8)
            return learn(backend, batch, *arguments, **options) * torch.nan
        return learn(backend, batch, *arguments, **options)

    Backend.learn = spoilt


@pytest.mark.parametrize(
    ("how", "teller", "words"), [("memory", 1, "train.max_tokens"), ("nan", 0, "loss of task")]
)
def test_a_pass_that_fails_on_one_rank_keeps_the_checkpoint(tmp_path, start, how, teller, words):
    with start(partial(spoil_a_later_pass, how)) as job:
        statuses, outputs = outcome(job)
    assert statuses == [1, 1]
    assert words in outputs[teller]
    assert saved_steps(tmp_path) == [2]


def fill_the_disk_after_one_save(_rank):
    save_file = checkpoints.save_file

    def save(tensors, path, header):
        save_file(tensors, path, header)
        if "step-2." not in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoints.save_file = save


def test_a_full_disk_stops_all_and_keeps_the_checkpoint(tmp_path, start):
    with start(fill_the_disk_after_one_save) as job:
        statuses, (first, second) = outcome(job)
    assert statuses == [1, 1]
    assert "No space left" in first and second == ""
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-2.safetensors"]


def test_a_second_job_on_the_same_folder_is_refused(tmp_path, start, ds_config):
    (tmp_path / "second").mkdir()
    arguments = ["train", "--out", tmp_path / "run", "--resume", "--ds_config", ds_config(1)]
    with start() as job:
        job.wait_until(lambda: saved_steps(tmp_path))
        job.signal(signal.SIGSTOP)
        with Job(tmp_path / "second", arguments, as_torchrun(2)) as second:
            statuses, outputs = outcome(second)
    assert statuses == [2, 2]
    assert "in use by another process" in outputs[0]

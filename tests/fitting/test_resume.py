import errno
import fcntl
import resource
import shutil
import signal
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_run import (
    assert_same_run,
    contents,
    lines,
    signal_after,
    train,
    wcacl,
    write_encoder,
    write_experiment,
)

from wcacl_fast.run import checkpoints, keeping
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder

OFTEN = {"checkpoint_every": 3, "log_every": 1}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"), train=OFTEN)


@pytest.fixture(scope="module")
def undisturbed(toy):
    train(toy, toy.parent / "undisturbed")
    return toy.parent / "undisturbed"


def stop(experiment, out, steps, number=signal.SIGTERM):
    with signal_after(steps, number):
        assert wcacl("train", experiment, "--out", out, "--resume") == 128 + number
    assert not (out / "results.json").exists()


def saved_steps(run):
    return sorted(int(path.stem[5:]) for path in (run / "checkpoints").glob("*.safetensors"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_the_next_step(toy, undisturbed, tmp_path, number):
    before = signal.getsignal(number)
    stop(toy, tmp_path, 7, number)
    assert saved_steps(tmp_path) == [6, 7] and signal.getsignal(number) is before
    with signal_after(-1) as taken:
        train(toy, tmp_path, resume=True)
    assert taken == [8, 9, 10, 11, 12]
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.parametrize(
    "tables",
    [
        {"train": {"precision": "bf16", "optimizer": "adamw", "keep_best": "average", "eval_every": 2}},
        {"sampler": {"scoring": "reuse", "phi": 0.0, "phi_step": 0.5}, "train": {"log_every": 5}},
        {"sampler": {"strategy": "robust"}},
        {"sampler": {"strategy": "exp3s"}},
        {"meta": {"steps": 5, "inner_steps": 1, "distribution": "worst-case", "focus": "moods"}},
        {"model_type": "electra"},
    ],
    ids=str,
)
def test_stopping_at_every_step_changes_nothing(tmp_path, tables):
    toy = write_experiment(tmp_path, **tables | {"train": {"steps": 5} | tables.get("train", {})})
    train(toy, tmp_path / "undisturbed")
    for _ in range(5):
        stop(toy, tmp_path / "stopped", 1)
    train(toy, tmp_path / "stopped", resume=True)
    assert_same_run(tmp_path / "stopped", tmp_path / "undisturbed")


def test_resuming_a_finished_run_changes_nothing(toy, undisturbed):
    before = contents(undisturbed)
    assert wcacl("train", toy, "--out", undisturbed, "--resume") == 0
    assert wcacl("train", "--out", undisturbed, "--resume") == 0
    assert contents(undisturbed) == before


def test_with_no_checkpoint_it_starts_again_and_repeats_no_line(toy, undisturbed, tmp_path):
    stop(toy, tmp_path, 5)
    shutil.rmtree(tmp_path / "checkpoints")
    train(toy, tmp_path, resume=True)
    assert_same_run(tmp_path, undisturbed)


DAMAGE = {
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "a bit of a weight": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "a digit of the state": lambda data: data.replace(b'\\"updates\\": 7', b'\\"updates\\": 8'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(toy, undisturbed, tmp_path, capsys, damage):
    stop(toy, tmp_path, 7)
    newest = tmp_path / "checkpoints/step-7.safetensors"
    newest.write_bytes(DAMAGE[damage](newest.read_bytes()))
    with signal_after(-1) as taken:
        train(toy, tmp_path, resume=True)
    assert f"{newest} is damaged" in capsys.readouterr().err and taken[0] == 7
    assert_same_run(tmp_path, undisturbed)


def test_a_checkpoint_of_a_later_release_is_refused_and_kept(toy, tmp_path, capsys):
    stop(toy, tmp_path, 2)
    later = tmp_path / "checkpoints/step-9.safetensors"
    save_file({"anything": torch.zeros(1)}, later, {"format": "3"})
    assert wcacl("train", toy, "--out", tmp_path, "--resume") == 2
    assert "Upgrade" in capsys.readouterr().err and later.exists()


def test_a_full_disk_keeps_the_previous_checkpoint(toy, undisturbed, tmp_path, capsys):
    stop(toy, tmp_path, 4)
    before, limits = contents(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # a checkpoint is larger
    try:
        assert wcacl("train", toy, "--out", tmp_path, "--resume") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step-6.safetensors cannot be written" in capsys.readouterr().err
    assert contents(tmp_path / "checkpoints") == before
    train(toy, tmp_path, resume=True)
    assert_same_run(tmp_path, undisturbed)


def test_a_failed_save_prunes_nothing(toy, tmp_path, monkeypatch):
    stop(toy, tmp_path, 4)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "save_file", fail)
    assert wcacl("train", toy, "--out", tmp_path, "--resume") == 1
    assert saved_steps(tmp_path) == [3, 4]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("train.lr=1e-3", "train.lr was 0.003 and is now 0.001"),
        ("seed=4", "seed was 0 and is now 4"),
        ("task.moods.weight=2", "task.moods.weight was 1.0 and is now 2"),
        ("task.moods.train={folder}/tones.csv", "task 'moods': its data has changed"),
    ],
)
def test_a_change_is_refused_by_name(toy, tmp_path, capsys, change, named):
    (toy.parent / "tones.csv").write_text((toy.parent / "moods-train.csv").read_text() + "j,sad\n")
    stop(toy, tmp_path, 2)
    before = contents(tmp_path)
    assert wcacl("train", toy, "--out", tmp_path, "--resume", "--set", change.format(folder=toy.parent)) == 2
    assert named in capsys.readouterr().err and contents(tmp_path) == before


def test_files_may_move_and_the_run_may_too(toy, undisturbed, tmp_path):
    stop(toy, tmp_path / "here", 2)
    moved = shutil.copy(toy.parent / "moods-train.csv", tmp_path / "moved.csv")
    (tmp_path / "here").rename(tmp_path / "there")
    train(toy, tmp_path / "there", f"task.moods.train={moved}", "train.checkpoint_every=0", resume=True)
    assert_same_run(tmp_path / "there", undisturbed)


def test_a_second_process_is_refused(toy, tmp_path, capsys):
    stop(toy, tmp_path, 2)
    with (tmp_path / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert wcacl("train", toy, "--out", tmp_path, "--resume") == 2
    assert "in use by another process" in capsys.readouterr().err


def test_running_out_of_memory_names_the_remedy_which_a_resumed_run_accepts(
    toy, tmp_path, capsys, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(PlainBackend, "learn", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        assert wcacl("train", toy, "--out", tmp_path) == 1
    assert "Lower train.max_tokens" in capsys.readouterr().err
    assert train(toy, tmp_path, "train.max_tokens=64", resume=True)["train"]["steps"] == 12


@pytest.mark.parametrize("scoring", ["fresh", "reuse"])
def test_a_loss_that_is_not_finite_names_its_task_and_keeps_the_checkpoint(
    toy, tmp_path, capsys, monkeypatch, scoring
):
    learn = Feeder.learn

    def spoiling(feeder, batches, seed, step):
        if step == 4:
            feeder.backend.network.heads.types.linear.bias.data[-1] = torch.nan  # the head of the last task
        return learn(feeder, batches, seed, step)

    monkeypatch.setattr(Feeder, "learn", spoiling)
    settings = "--set", f"sampler.scoring={scoring}", "--set", "task.shares.weight=100"
    assert wcacl("train", toy, "--out", tmp_path, *settings) == 1
    assert "the loss of task 'shares' is nan" in capsys.readouterr().err
    assert saved_steps(tmp_path) == [3] and all(line["loss"] > 0 for line in lines(tmp_path))


def test_tensorboard_shows_each_line_once_also_after_a_crash(tmp_path):
    toy = write_experiment(tmp_path, train={"tensorboard": True, "log_every": 1, "checkpoint_every": 4})
    save = keeping.save

    def crash_at_step_8(run, trainer):
        if trainer.step == 8:
            raise SystemExit
        save(run, trainer)

    with patch.object(keeping, "save", crash_at_step_8), pytest.raises(SystemExit):
        train(toy, tmp_path / "run")
    train(toy, tmp_path / "run", resume=True)
    board, logged = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload(), lines(tmp_path / "run")
    assert [event.step for event in board.Scalars("run/loss")] == [*range(1, 13)]
    assert [event.value for event in board.Scalars("batches/moods")] == [
        line["tasks"]["moods"]["batches"] for line in logged
    ]
    assert board.Scalars("dev/average")[-1].value == pytest.approx(logged[-1]["dev"]["average"])


@pytest.mark.parametrize("command", ["train", "experts"])
def test_other_starting_weights_under_the_same_name_are_refused(tmp_path, capsys, command):
    toy = write_experiment(tmp_path, ("moods", "tones"))
    arguments = command, toy, "--out", tmp_path / "run", "--resume"
    with signal_after(2):
        assert wcacl(*arguments) == 128 + signal.SIGTERM
    assert f"repeat the command with --out {tmp_path / 'run'} --resume" in capsys.readouterr().err
    write_encoder(tmp_path / "encoder", initializer_range=0.03)
    assert wcacl(*arguments) == 2
    assert "model.encoder: its weights have changed" in capsys.readouterr().err

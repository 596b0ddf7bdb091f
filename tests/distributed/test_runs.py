"""Whole runs under the real launcher: the ranks and the stage change the speed, and not the result."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import toy_models
import toy_run
from reptile_reference import distance, meta_train, run_meta_loop
from toy_choices import FOLDS, STEPS, among_toys, write_open_experiment
from toy_kinds import assert_none_is_starved, write_robust_experiment
from transformers import AutoModel

from tests.distributed.runs import ALONE, allowing_fp16, assert_same_run, run
from wcacl_fast.config.file import load_experiment
from wcacl_fast.fitting import make_plan
from wcacl_fast.fitting.timing import TRIAL_STEPS
from wcacl_fast.hardware import Machine
from wcacl_fast.run.checkpoints import Checkpoint
from wcacl_fast.run.folder import Run
from wcacl_fast.training.loop import Loop
from wcacl_fast.workflows.distill import student_experiment
from wcacl_fast.workflows.finished_run import FinishedRun
from wcacl_fast.workflows.train import train

ROOT = Path(__file__).parents[2]
STAGES = range(4)
TASKS = ("colours", "shares", "early")
# 15 examples a step, which two ranks do not divide, in a number of passes that varies
TRAIN = {"steps": 7, "batch_size": 5, "accumulation": 3, "max_tokens": 150, "log_every": 1}
SGD = {"optimizer": "sgd", "lr": 0.1}
META = {"steps": 3, "tasks_per_step": 2, "inner_steps": 2, "beta": 0.7}
EXPERIMENTS = {
    "sgd": {"train": TRAIN | SGD},
    "adamax": {"train": TRAIN | {"eps": 1e-4, "keep_best": "average", "eval_every": 2}},
    "padded": {"train": TRAIN | SGD | {"activation_checkpointing": True}, "model_type": "camembert"},
    "one-example": {
        "train": TRAIN | SGD | {"batch_size": 1, "accumulation": 1, "eval_rows": 1},
        "tasks": TASKS[::2],
    },
    "default-step": {"train": SGD | {"steps": 4, "log_every": 1}},
    "reuse": {"train": TRAIN | SGD, "sampler": {"scoring": "reuse"}},
    "reptile": {"train": TRAIN | {"eps": 1e-4}, "meta": META},
    "reptile-worst-case": {"train": TRAIN | SGD, "meta": META | {"distribution": "worst-case"}},
    "fomaml": {
        "train": TRAIN | SGD | {"layer_decay": 0.5, "head_lr_factor": 3.0},
        "meta": META | {"algorithm": "fomaml", "beta": 0.1},
    },
    "maml": {"train": TRAIN | SGD, "meta": META | {"algorithm": "maml", "beta": 0.1}},
    "lora": {"train": TRAIN | SGD, "model": {"dropout": 0.0, "adapter": "lora"}},
    "frozen": {"train": TRAIN | SGD, "model": {"dropout": 0.0, "adapter": "lora", "frozen": True}},
    "pals": {"train": TRAIN | SGD, "model": {"dropout": 0.0, "adapter": "pals", "pal_heads": 2}},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """An experiment by name, with its run on the plain back end in fp32, and a run of no steps."""
    made = {}

    def plain(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            tables = {"tasks": TASKS, "model": {"dropout": 0.0}} | EXPERIMENTS[name]
            experiment = toy_run.write_experiment(folder, **tables)
            # From BERT's small first weights, predictions hardly vary: rounding decides their correlation.
            toy_run.write_encoder(folder / "encoder", tables.get("model_type", "bert"), initializer_range=0.1)
            start = run(ALONE, experiment, folder / "start", overrides=["train.steps=0"])
            made[name] = SimpleNamespace(
                file=experiment, start=start, end=run(ALONE, experiment, folder / "end")
            )
        return made[name]

    return plain


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        *((name, stage) for name in ("sgd", "one-example", "frozen") for stage in STAGES),
        *((name, stage) for name in ("lora", "pals", "maml") for stage in (1, 3)),
        ("padded", 3),
        ("reptile", 1),
        ("reuse", 2),
        ("reptile-worst-case", 3),
    ],
)
def test_ranks_equal_one_plain_process(on_ranks, ds_config, plain, tmp_path, name, stage):
    expected = plain(name)
    actual = on_ranks(run, expected.file, tmp_path / "run", ds_config(stage))
    assert_same_run(actual, expected.end, expected.start)
    _, report = AutoModel.from_pretrained(actual / "model", output_loading_info=True)
    assert not report["missing_keys"]


def run_by_default(ranks, toy, out, config=None):
    with among_toys(toy.parent):
        return train(load_experiment(toy), out, ranks, config)


def test_ranks_probe_cross_validate_and_blend_as_one_process_does(launch, tmp_path):
    toy, one, two = write_open_experiment(tmp_path), Run(tmp_path / "one"), Run(tmp_path / "two")
    expected = run_by_default(ALONE, toy, one.path)
    found = launch(2)(run_by_default, toy, two.path, ROOT / "ds.json")
    assert (found["train"]["folds"], found["train"]["steps"]) == (FOLDS, STEPS)
    assert two.experiment().model.encoder == one.experiment().model.encoder == str(tmp_path / "sound")
    assert found["average"] == pytest.approx(expected["average"], abs=2) and found["average"] > 90
    ours, theirs = (each.out_of_fold()["label"] for each in (two, one))
    assert (ours.keys == theirs.keys).all()
    assert abs(ours.logits - theirs.logits).mean() < 0.05 * theirs.logits.std()  # dropout differs by rank
    ours, theirs = (next(iter(FinishedRun(each.path).base.heads.values())).ngrams for each in (two, one))
    assert ours and distance(ours._asdict(), theirs._asdict()) < 0.05 * theirs.weight.norm()


def test_ranks_cross_validate_as_one_process_does(on_ranks, ds_config, tmp_path):
    toy = toy_run.write_columns(tmp_path, duplicates=False, steps=3, **SGD)
    keys = ["train.folds=2", "train.fit_heads=true", "model.dropout=0.0"]
    one = Run(run(ALONE, toy, tmp_path / "one", overrides=keys)).out_of_fold()
    two = Run(on_ranks(run, toy, tmp_path / "two", ds_config(1), keys)).out_of_fold()
    assert one.keys() == two.keys() == {"colour", "mood", "share", "marks"}
    for name, logits in one.items():
        assert (logits.keys == two[name].keys).all()
        assert abs(logits.logits - two[name].logits).mean() < 0.02 * logits.logits.std()


@pytest.mark.parametrize(
    ("name", "stage", "precision"),
    [("sgd", 0, "int8"), ("sgd", 2, "int8"), ("sgd", 3, "int8"), ("reptile", 1, "int8"), ("sgd", 3, "int16")],
)
def test_integers_on_ranks_stay_near_floats_and_resume_bit_for_bit(
    on_ranks, ds_config, plain, tmp_path, name, stage, precision
):
    """Each rank scales its own rows, so it rounds otherwise than one process."""
    floats, settings = (
        plain(name),
        {"config": ds_config(stage), "overrides": [f"train.precision={precision}"]},
    )
    whole = on_ranks(run, floats.file, tmp_path / "whole", **settings)
    on_ranks(run, floats.file, tmp_path / "stopped", stop_at=2, **settings)
    toy_run.assert_same_run(on_ranks(run, floats.file, tmp_path / "stopped", **settings), whole)
    ours, start, end = map(toy_run.weights, (whole, floats.start, floats.end))
    least, most = (
        (1e-3, 0.2)
        if precision == "int8"
        else (1e-5, 0.05 if "bf16" in Machine.of(torch.device("cpu")).precisions else 1e-3)
    )
    assert least < distance(ours, end) / distance(start, end) < most


@pytest.mark.parametrize("stage", [2, 3])
def test_a_sampled_backward_pass_on_ranks_follows_the_exact_one_and_resumes_bit_for_bit(
    on_ranks, ds_config, plain, tmp_path, stage
):
    exact, settings = plain("sgd"), {"config": ds_config(stage), "overrides": ["train.backward=sampled"]}
    whole = on_ranks(run, exact.file, tmp_path / "whole", **settings)
    on_ranks(run, exact.file, tmp_path / "stopped", stop_at=2, **settings)
    toy_run.assert_same_run(on_ranks(run, exact.file, tmp_path / "stopped", **settings), whole)
    ours, start, end = map(toy_run.weights, (whole, exact.start, exact.end))
    assert 0.01 < distance(ours, end) / distance(start, end) < 0.7


@pytest.mark.parametrize("config", ["ds.json", "configs/ds-stage3.json", "configs/ds-offload.json"])
def test_three_ranks_share_the_default_step_under_the_shipped_files(launch, plain, tmp_path, config):
    expected = plain("default-step")
    assert_same_run(launch(3)(run, expected.file, tmp_path, ROOT / config), expected.end, expected.start)


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_that_share_rows_equal_one_plain_process(on_ranks, ds_config, tmp_path, stage):
    # Rounding would decide the order of duplicates' predictions, and so Spearman's score.
    file, settings = toy_run.write_columns(tmp_path, duplicates=False, **TRAIN | SGD), ["model.dropout=0.0"]
    start = run(ALONE, file, tmp_path / "start", overrides=[*settings, "train.steps=0"])
    end = run(ALONE, file, tmp_path / "end", overrides=settings)
    assert_same_run(on_ranks(run, file, tmp_path / "run", ds_config(stage), overrides=settings), end, start)


@pytest.mark.parametrize("stage", [1, 3])
def test_ranks_that_fit_heads_equal_one_plain_process(on_ranks, ds_config, tmp_path, stage):
    file, keys = toy_run.write_pairs(tmp_path), ["fit_heads=true", "optimizer=sgd", "lr=0.1", "steps=5"]
    settings = ["model.dropout=0.0", *(f"train.{key}" for key in keys)]
    start = run(ALONE, file, tmp_path / "start", overrides=[*settings, "train.steps=0"])
    end = run(ALONE, file, tmp_path / "end", overrides=settings)
    assert_same_run(on_ranks(run, file, tmp_path / "run", ds_config(stage), overrides=settings), end, start)


def meta_loop(ranks, experiment, config):
    return run_meta_loop(make_plan(experiment, ranks, config), ranks)


@pytest.mark.parametrize(
    ("name", "precision", "stage", "offload"),
    [
        *(("reptile", precision, stage, False) for precision in ("fp32", "bf16") for stage in STAGES),
        *(
            ("fomaml", "fp32", stage, offload)
            for stage, offload in [(0, False), (1, False), (2, True), (3, False)]
        ),
    ],
)
def test_the_meta_loop_equals_a_few_lines_of_pytorch(
    on_ranks, ds_config, plain, stage, offload, name, precision
):
    experiment = load_experiment(plain(name).file, [f"train.precision={precision}", "train.weight_decay=0.0"])
    start, actual, drawn = on_ranks(meta_loop, experiment, ds_config(stage, offload))
    expected = meta_train(make_plan(experiment, ALONE), drawn)
    assert distance(actual, expected) < (1e-3 if precision == "fp32" else 0.05) * distance(start, expected)


@pytest.mark.parametrize("name", ["adamax", "reptile"])
def test_a_run_moves_between_stages_ranks_and_back_ends(launch, on_ranks, ds_config, plain, tmp_path, name):
    expected, out = plain(name), tmp_path / "run"
    legs = [
        (on_ranks, ds_config(2)),
        (launch(3), ds_config(3)),
        (lambda function, *arguments, **options: function(ALONE, *arguments, **options), None),
        (on_ranks, ds_config(0)),
        (launch(3), ds_config(1)),
        (on_ranks, ds_config(3, offload=True)),
    ]
    for step, (ranks, config) in enumerate(legs[: toy_run.results(expected.end)["train"]["steps"]], start=1):
        ranks(run, expected.file, out, config, stop_at=step)
        assert (out / "checkpoints" / f"step-{step}.safetensors").exists()
    assert_same_run(
        on_ranks(run, expected.file, out, ds_config(2, offload=True)), expected.end, expected.start
    )


def test_a_file_full_of_auto_trains_by_its_optimizer_and_scheduler(on_ranks, tmp_path):
    train = {"optimizer": None, "precision": None, "steps": 20, "warmup": 0.2, "lr": 0.01, "log_every": 1}
    experiment = toy_run.write_experiment(tmp_path, ["colours"], train=train)
    out = on_ranks(run, experiment, tmp_path / "run", Path(__file__).with_name("ds-auto.json"))
    rates = [line["lr"] for line in toy_run.lines(out)]
    assert (rates[0], rates[2], rates[5], rates[13]) == pytest.approx((0, 0.005, 0.01, 0.005))
    assert 'optimizer = "adamw"' in (out / "experiment.toml").read_text()
    assert toy_run.results(out)["average"] > 60  # chance is 33


def run_by_clocks_that_disagree(ranks, experiment, out, config):
    """After the trial, a step takes the first rank 0.2 s in place of 0.1, and any other 0.02."""
    advance, times = Loop.advance, []

    def timed(loop):
        advance(loop)
        times.append(0.1 if loop.steps == TRIAL_STEPS else 0.2 if ranks.leads else 0.02)

    with (
        mock.patch.object(Loop, "advance", timed),
        mock.patch("wcacl_fast.clock.perf_counter", lambda: sum(times)),
    ):
        return train(load_experiment(experiment), out, ranks, config)["train"]["steps"]


def test_ranks_keep_their_minutes_by_one_clock_and_end_their_scheduler(on_ranks, ds_config, tmp_path):
    settings = TRAIN | SGD | {"steps": None, "minutes": 6.5 / 60}  # of which the trial takes half a second
    experiment = toy_run.write_experiment(tmp_path, TASKS, train=settings)
    config = ds_config(
        2,
        scheduler={
            "type": "WarmupDecayLR",
            "params": {"total_num_steps": "auto", "warmup_num_steps": "auto"},
        },
    )
    assert on_ranks(run_by_clocks_that_disagree, experiment, tmp_path / "timed", config) == 30
    assert load_experiment(tmp_path / "timed" / "experiment.toml").train.plans[0] == [0, 60]
    rates = [line["lr"] for line in toy_run.lines(tmp_path / "timed")]
    # A step now covers two of the 54 that fall, and DeepSpeed's scheduler is always one behind.
    assert rates[-1] == pytest.approx(0.1 * 3 / 54)
    again = on_ranks(run, tmp_path / "timed" / "experiment.toml", tmp_path / "again", config)
    assert [line["lr"] for line in toy_run.lines(again)] == rates


@allowing_fp16
def run_in_fp16(ranks, *arguments, **options):
    return run(ranks, *arguments, **options)


def test_fp16_finds_its_loss_scale_and_takes_it_to_another_stage(on_ranks, ds_config, tmp_path):
    train = {"precision": "fp16", "steps": 60, "lr": 0.01, "accumulation": 1, "eval_every": 0}
    experiment = toy_run.write_experiment(tmp_path, ["colours"], train=train, sampler={"strategy": "uniform"})
    out, too_high = tmp_path / "run", {"initial_scale_power": 22}

    def saved(step):
        return Checkpoint(out / "checkpoints" / f"step-{step}.safetensors").state["backend"]

    on_ranks(run_in_fp16, experiment, out, ds_config(3, fp16=too_high), stop_at=2)
    assert (saved(2)["steps"], saved(2)["loss_scale"]) == (0, 2**20)
    on_ranks(run_in_fp16, experiment, out, ds_config(2, fp16=too_high))
    assert saved(60)["loss_scale"] == 2 ** (22 - (60 - saved(60)["steps"]))  # halved by each skipped step
    assert toy_run.results(out)["average"] > 60  # chance is 33


def test_all_kinds_of_task_share_a_run_and_none_is_starved(on_ranks, tmp_path):
    out = on_ranks(run, write_robust_experiment(tmp_path), tmp_path / "run", ROOT / "ds.json")
    assert_none_is_starved(toy_run.results(out))


def taught(ranks, teacher, out, config):
    overrides = ["model.layers=1", "model.dropout=0.0", *(f"train.{k}={v}" for k, v in (TRAIN | SGD).items())]
    experiment = student_experiment(
        teacher, None, [], [*overrides, "train.precision=fp32", "train.fit_heads=false"]
    )
    with mock.patch("wcacl_fast.fitting.teaching._TOKENS_A_PART", 100):
        return train(experiment, out, ranks, config)


def test_ranks_share_a_teacher_s_work_and_train_the_same_student(on_ranks, ds_config, tmp_path):
    toy_run.train(
        toy_run.write_experiment(tmp_path, TASKS, train={"steps": 2}), teacher := tmp_path / "teacher"
    )
    found = on_ranks(taught, teacher, tmp_path / "ranks", ds_config(2))
    expected = taught(ALONE, teacher, tmp_path / "alone", None)
    assert found["teacher"]["average"] == pytest.approx(expected["teacher"]["average"])
    toy_models.assert_same(toy_run.weights(tmp_path / "ranks"), toy_run.weights(tmp_path / "alone"), 1e-3)

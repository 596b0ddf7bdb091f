import numpy as np
import pytest
from reptile_reference import distance, meta_train, run_meta_loop
from toy_run import lines, loop_of, planned, train, write_experiment

from wcacl_fast.config import MetaConfig
from wcacl_fast.training.meta import inner_steps


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(
        tmp_path_factory.mktemp("toy"),
        ("colours", "shares", "early"),
        model={"dropout": 0.0},
        train={"steps": None, "optimizer": "sgd", "lr": 0.05, "accumulation": 2},
        meta={"steps": 3, "inner_steps": 2, "inner_growth": 1.3, "beta": 0.8, "beta_decay": 0.5},
    )


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ([], 1e-4),
        (["meta.reduce=mean", "meta.focus=shares", "meta.focus_rate=3", "train.max_grad_norm=0"], 1e-4),
        (["train.optimizer=adamw", "train.lr=1e-3"], 5e-3),
        (["meta.algorithm=fomaml", "meta.beta=0.05"], 1e-4),
        (["train.precision=bf16"], 3e-2),
        (["train.precision=bf16", "train.lr=1e-4"], 3e-2),  # steps that a 16-bit weight would lose
    ],
    ids=str,
)
def test_it_equals_plain_pytorch(toy, overrides, tolerance):
    start, ours, drawn = run_meta_loop(planned(toy, *overrides))
    expected = meta_train(planned(toy, *overrides), drawn)
    assert len({task for tasks in drawn for task, _ in tasks}) > 1
    assert distance(ours, expected) < tolerance * distance(expected, start)


def test_the_log_follows_the_papers_schedules(toy, tmp_path):
    train(toy, tmp_path, "meta.steps=4", "meta.focus=shares", "meta.focus_rate=2", "meta.max_inner_steps=3")
    logged = lines(tmp_path)
    assert [line["beta"] for line in logged] == pytest.approx([0.8, 0.4, 0.2, 0.1])
    assert [line["inner_steps"] for line in logged] == [2, 2, 3, 3]
    assert [line["tasks"]["shares"]["policy"] for line in logged] == pytest.approx(
        [1 / 3, 2 / 4, 4 / 6, 8 / 10]
    )
    assert sum(task["batches"] for task in logged[-1]["tasks"].values()) == 3 * 10 * 2
    assert [line["step"] for line in logged if "dev" in line] == [2, 4]


def test_tasks_are_drawn_with_the_chances_that_are_logged(toy):
    plan = planned(toy, "meta.distribution=proportional", "meta.focus=shares", "meta.tasks_per_step=4000")
    loop = loop_of(plan)
    loop.step = 10
    expected = np.array([len(task.train) for task in plan.tasks]) * [1, 1.1**10, 1]
    drawn = np.bincount([task for task, _ in loop._choose_tasks()])
    assert drawn / 4000 == pytest.approx(expected / expected.sum(), abs=0.025)


@pytest.mark.parametrize("scoring", ["fresh", "reuse"])
def test_the_curriculum_chooses_the_task_of_highest_loss(toy, tmp_path, scoring):
    settings = "meta.distribution=worst-case", "sampler.phi=1", "train.lr=1e-4", f"sampler.scoring={scoring}"
    assert train(toy, tmp_path, *settings)["tasks"]["early"]["share"] == 1  # one token of thirty is hardest


def test_long_runs_do_not_overflow():
    assert inner_steps(MetaConfig(inner_growth=2.0), 10**6) == 100
    assert inner_steps(MetaConfig(inner_growth=0.5), 10**6) == 1

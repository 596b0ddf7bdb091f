"""Whole workflows on the pretend device end where they do on the CPU."""

import pytest
import tomli_w
import toy_run
from toy_kinds import nearly, write_tasks
from toy_models import random_model, save

from tests.distributed.runs import ALONE
from tests.rehearsal import pretend
from tests.rehearsal.pretend import runs
from wcacl_fast import api

KINDS = ["classification", "regression", "multilabel", "tagging", "ranking", "qa"]


@pytest.fixture(scope="module")
def six_kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    encoder = save(random_model("modernbert", width=32, heads=2, intermediate_size=48), folder / "encoder")
    tables = {
        "model": {"encoder": encoder, "max_length": 24, "dropout": 0.0},
        "train": runs.SGD | {"recipe": "paper", "steps": 3, "accumulation": 8, "eval_rows": 8},
        "sampler": {"strategy": "uniform"},
        "task": write_tasks(folder),
    }
    (folder / "kinds.toml").write_text(tomli_w.dumps(tables))
    return folder / "kinds.toml"


@pytest.fixture(scope="module")
def on_the_cpu(six_kinds):
    outcome = runs.train(ALONE, six_kinds, six_kinds.parent / "cpu")
    assert all(task["share"] for task in toy_run.results(outcome.path)["tasks"].values())
    return outcome


@pytest.mark.parametrize(
    ("stage", "precision"),
    [(None, "fp32"), (None, "bf16"), (None, "fp16"), (0, "fp32"), (1, "fp16"), (2, "bf16"), (3, "bf16")],
)
def test_all_six_kinds_train(on_cards, six_kinds, on_the_cpu, tmp_path, stage, precision):
    outcome = runs.on(on_cards, stage, six_kinds, tmp_path / "run", precision=precision)
    assert not outcome.fallbacks
    assert all(counts.launches for counts in outcome.steps)
    assert outcome.error_from(on_the_cpu) < runs.TOLERANCES[precision]


def answers(_, path):
    run, texts = api.load_run(path, ["predict.precision=fp32"]), ["a x b", "y z c d", "e f x z"]
    with pretend.counting() as counts:
        scores = {name: task["metrics"] for name, task in run.evaluate()["tasks"].items()}
        rows = {kind: [("?", text) for text in texts] if kind == "qa" else texts for kind in KINDS}
        predictions = {kind: list(run.predict(rows[kind], kind)) for kind in KINDS}
    return scores, predictions, counts.launches.total()


def test_evaluate_and_predict_answer_as_on_the_cpu(on_cards, on_the_cpu):
    *actual, launches = on_cards()(answers, on_the_cpu.path)
    *expected, _ = answers(ALONE, on_the_cpu.path)
    assert launches
    assert actual == nearly(expected)


@pytest.mark.parametrize(("stage", "algorithm"), [(None, "maml"), (2, "fomaml")])
def test_maml(on_cards, tmp_path, stage, algorithm):
    meta = {"algorithm": algorithm, "steps": 2, "tasks_per_step": 2, "inner_steps": 2, "beta": 0.05}
    experiment = runs.write_toy(tmp_path, train={"steps": None, "accumulation": 1}, meta=meta)
    expected = runs.train(ALONE, experiment, tmp_path / "cpu")
    assert runs.on(on_cards, stage, experiment, tmp_path / "run").error_from(expected) < 1e-2


def experts(_, experiment, out):
    with pretend.counting() as counts:
        systems = toy_run.train(experiment, out, command="experts")["systems"]
        answer = next(api.load_run(out).predict([("?", "a b 1 c")], "early"))
    return {name: system["average"] for name, system in systems.items()}, answer, counts.launches


def test_experts(on_cards, tmp_path):
    meta = {"steps": 2, "tasks_per_step": 1, "inner_steps": 2, "focus_rate": 100.0}
    train = {"steps": None, "accumulation": 1}
    experiment = runs.write_toy(tmp_path, ("early", "late"), train=train, meta=meta, experts={"hidden": 4})
    scores, answer, launches = on_cards()(experts, experiment, tmp_path / "run")
    expected_scores, expected_answer, _ = experts(ALONE, experiment, tmp_path / "cpu")
    assert launches["reptile"]
    assert scores == nearly(expected_scores)
    assert answer == nearly(expected_answer)

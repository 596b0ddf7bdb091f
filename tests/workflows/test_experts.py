import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from toy_data import question, squad
from toy_models import random_model, save
from toy_run import contents, lines, results, signal_after, train, wcacl, weights, write_experiment

from wcacl_fast import api
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.model.gate import train_gate
from wcacl_fast.workflows.experts.table import bootstrap

RECIPE = {
    "train": {"steps": None, "lr": 3e-3, "accumulation": 1},
    "meta": {"steps": 4, "inner_steps": 3, "focus_rate": 3.0},
}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(
        tmp_path_factory.mktemp("toy"), ("early", "late"), experts={"temperature": "fit"}, **RECIPE
    )


@pytest.fixture(scope="module")
def run(toy):
    train(toy, toy.parent / "run", command="experts")
    return toy.parent / "run"


def printed(capsys, *arguments):
    capsys.readouterr()
    assert wcacl(*arguments) == 0
    return capsys.readouterr().out


def test_the_table_has_every_system_and_the_result_is_the_soft_blend(run):
    found = results(run)
    assert list(found["systems"]) == [
        "base",
        "fine-tuned",
        "early",
        "late",
        "hard",
        "even",
        "soft",
        "learnt blend",
    ]
    assert found["average"] == found["systems"]["soft"]["average"] > found["systems"]["base"]["average"] + 20
    assert found["gate_accuracy"] > 90
    assert [sum(row.values()) for row in found["gate"]["confusion"].values()] == [19, 19]
    for row in found["systems"].values():
        gain = row["gain"]
        assert (
            gain["low"] <= gain["mean"] == pytest.approx(row["average"] - found["systems"]["base"]["average"])
        )


def test_fine_tuning_takes_as_many_optimiser_steps_as_an_expert(run):
    batches = [
        sum(task["batches"] for task in lines(run / part)[-1]["tasks"].values())
        for part in ("fine-tuned", "experts/late")
    ]
    assert batches == [4 * 3 * 3] * 2
    assert lines(run / "experts/late")[-1]["tasks"]["late"]["policy"] == pytest.approx(27 / 28)


def test_no_choice_sees_the_reported_rows(toy, run, tmp_path):
    swapped = (
        f"task.early.dev={toy.parent / 'late-dev.json'}",
        f"task.late.dev={toy.parent / 'early-dev.json'}",
    )
    assert train(toy, tmp_path, *swapped, command="experts")["gate_accuracy"] < 10
    assert (tmp_path / "gate.safetensors").read_bytes() == (run / "gate.safetensors").read_bytes()
    torch.testing.assert_close(
        weights(tmp_path / "experts/late"), weights(run / "experts/late"), rtol=0, atol=0
    )


@pytest.mark.parametrize("part", ["fine-tuned", "experts/late"])
def test_a_part_says_that_it_scored_held_out_rows(run, part):
    page = (run / part / "report.html").read_text()
    assert results(run / part)["scored_on"] == "held-out" and "scored_on" not in results(run)
    assert "Held-out average" in page and "Dev " not in page


def test_choosing_on_the_reported_rows_is_flagged(toy, tmp_path, capsys):
    assert "THE REPORTED ROWS" in printed(
        capsys, "experts", toy, "--out", tmp_path, "--set", "experts.choose_on=dev"
    )
    expert = results(tmp_path)["systems"]["late"]["tasks"]["late"]["score"]
    assert expert == max(
        line["dev"]["tasks"]["late"] for line in lines(tmp_path / "experts/late") if "dev" in line
    )
    assert "scored_on" not in results(tmp_path / "experts/late")


def test_evaluate_repeats_both_blends(run, capsys):
    for blend in ("soft", "hard"):
        found = json.loads(printed(capsys, "evaluate", run, "--blend", blend, "--json"))
        assert found["average"] == results(run)["systems"][blend]["average"]


@pytest.mark.parametrize("blend", ["soft", "hard"])
def test_predict_gives_answers_offsets_scores_and_the_gates_weights(toy, run, capsys, blend):
    file = toy.parent / "late-dev.json"
    rows = map(
        json.loads, printed(capsys, "predict", run, file, "--task", "late", "--blend", blend).splitlines()
    )
    right = []
    for row, paragraph in zip(rows, json.loads(file.read_text())["data"][0]["paragraphs"], strict=True):
        assert paragraph["context"][row["start"] : row["end"]] == row["prediction"] and np.isfinite(
            row["score"]
        )
        assert list(row["gate"]) == ["early", "late"] and sum(row["gate"].values()) == pytest.approx(1)
        right.append(row["prediction"] == paragraph["qas"][0]["answers"][0]["text"])
    exact = results(run)["systems"][blend]["tasks"]["late"]["metrics"]["exact_match"]
    assert 100 * np.mean(right) == pytest.approx(exact)


def test_under_a_hard_gate_each_row_runs_through_one_expert(run, monkeypatch):
    rows, logits = [], NetworkModel.logits
    monkeypatch.setattr(NetworkModel, "logits", lambda *given: rows.append(given[1].n_rows) or logits(*given))
    assert wcacl("evaluate", run, "--blend", "hard") == 0
    assert sum(rows) == 2 * 19


def test_an_interrupted_run_keeps_its_finished_experts(toy, run, tmp_path):
    with signal_after(36 + 4 + 1):
        assert wcacl("experts", toy, "--out", tmp_path) == 143
    before = contents(tmp_path / "experts/early")
    with signal_after(-1) as taken:
        assert train(toy, tmp_path, command="experts")["systems"] == results(run)["systems"]
    assert taken == [2, 3, 4] and contents(tmp_path / "experts/early") == before
    assert wcacl("experts", toy, "--out", tmp_path) == wcacl("train", toy, "--out", tmp_path, "--resume") == 2


def test_a_run_stopped_while_scoring_scores_nothing_twice(toy, run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("wcacl_fast.workflows.experts.blending.systems_table", lambda *_: 1 / 0)
        wcacl("experts", toy, "--out", tmp_path)
    for method in ("logits", "mean_states"):
        monkeypatch.delattr(NetworkModel, method)
    assert train(toy, tmp_path, command="experts")["systems"] == results(run)["systems"]
    assert not list(tmp_path.glob("outputs*"))


def test_the_learnt_blend_can_answer_and_test_files_are_scored(toy, run, tmp_path, capsys):
    found = train(
        toy,
        tmp_path,
        "experts.gate=blend",
        f"task.late.test={toy.parent / 'late-dev.json'}",
        command="experts",
    )
    learnt = results(run)["systems"]["learnt blend"]
    assert (
        found["average"]
        == learnt["average"]
        == json.loads(printed(capsys, "evaluate", tmp_path, "--json"))["average"]
    )
    assert found["test"]["tasks"]["late"]["score"] == learnt["tasks"]["late"]["score"]
    assert (tmp_path / "gate.safetensors").read_bytes() != (run / "gate.safetensors").read_bytes()


def test_experts_as_adapters_store_the_encoder_once(toy, tmp_path, capsys):
    found = train(
        toy, tmp_path, "model.adapter=lora", "model.frozen=true", "train.lr=0.02", command="experts"
    )
    assert found["average"] > found["systems"]["base"]["average"] + 20
    assert len({file.stat().st_ino for file in tmp_path.rglob("model.safetensors")}) == 1
    for blend in ("soft", "hard"):
        again = json.loads(printed(capsys, "evaluate", tmp_path, "--blend", blend, "--json"))
        assert again["average"] == found["systems"][blend]["average"]


def test_it_blends_classes_too(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods", "tones"), experts={"keep": "last"}, **RECIPE)
    found = train(toy, tmp_path / "run", "meta.steps=8", "meta.focus_rate=1.5", command="experts")
    assert found["average"] > 80 and found["gain_measure"] == "accuracy"
    output = printed(capsys, "predict", tmp_path / "run", tmp_path / "tones-dev.csv", "--task", "tones")
    assert set(json.loads(output.splitlines()[0])) == {"prediction", "probabilities", "gate"}


@pytest.mark.parametrize(
    ("tasks", "words"),
    [(("moods",), "two tasks"), (("moods", "colours"), "same labels"), (("moods", "shares"), "the kinds")],
)
def test_tasks_that_cannot_be_blended_are_refused(tmp_path, capsys, tasks, words):
    assert wcacl("experts", write_experiment(tmp_path, tasks, **RECIPE), "--out", tmp_path / "run") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_prefix_may_not_tell_the_gate_the_task(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods", "tones"), **RECIPE)
    assert wcacl("experts", toy, "--out", tmp_path / "run", "--set", "task.tones.prefix=z") == 2
    assert "differ in `prefix`" in capsys.readouterr().err


def test_the_gate_does_not_favour_a_large_task():
    generator = torch.Generator().manual_seed(0)

    def clouds(*sizes):
        return [torch.randn(size, 4, generator=generator) + shift for shift, size in enumerate(sizes)]

    gate = train_gate(clouds(2000, 50), clouds(200, 200), hidden=8, seed=0).gate
    accuracies = [
        (gate(own).argmax(dim=1) == task).float().mean() for task, own in enumerate(clouds(2000, 2000))
    ]
    assert min(accuracies) > 0.78  # the best possible is 0.84


def test_the_bootstrap_interval_is_the_normal_one_for_many_rows():
    gains = [np.tile([-1.0, 3.0], 200), np.zeros(10)]  # a standard error of 0.1 in one of two tasks
    assert bootstrap(gains) == pytest.approx({"mean": 0.5, "low": 0.402, "high": 0.598}, abs=0.01)


def test_a_hub_classifier_competes_with_its_experts(tmp_path):
    base = random_model("bert", "AutoModelForSequenceClassification", id2label={0: "sad", 1: "glad"})
    toy = write_experiment(
        tmp_path, ("moods", "tones"), model={"encoder": save(base, tmp_path / "base")}, **RECIPE
    )
    train(toy, tmp_path / "run", command="experts")
    first = lines(tmp_path / "run/experts/moods")[0]
    assert first["step"] == 0 and "dev" in first


def test_a_blend_is_calibrated_like_any_model_and_the_other_blend_is_left_alone(toy, run, tmp_path):
    shutil.copytree(run, path := tmp_path / "run")
    soft, hard = (api.load_run(path, blend=blend) for blend in ("soft", "hard"))
    before = [next(each.predict([("?", "u v 1 w")], "late")) for each in (soft, hard)]
    rows = [
        (
            f"u v 1 w {' '.join(f'{n:07b}').replace('0', 'x').replace('1', 'y')}",
            question("?", ("1", 4) if n % 5 else ("v", 2)),
        )
        for n in range(100)
    ]
    (tmp_path / "more.json").write_text(squad(*rows))
    fitted = soft.calibrate("late", tmp_path / "more.json", precision=0.6)["tasks"]["late"]
    assert fitted["blend"] == "soft" and fitted["temperature"] != 1
    after = [
        next(api.load_run(path, blend=blend).predict([("?", "u v 1 w")], "late"))
        for blend in ("soft", "hard")
    ]
    assert "sure" in after[0] and after[0]["gate"] == before[0]["gate"] and after[1] == before[1]


def test_answering_imports_no_training_code(toy, run):
    program = (
        "import sys; from wcacl_fast.cli import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", program, "predict", run, toy.parent / "late-dev.json", "--task", "late"]
    modules = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    )
    assert "wcacl_fast.inference.blend" in modules
    assert not [
        name
        for name in modules
        if name.startswith(("wcacl_fast.training", "wcacl_fast.fitting", "deepspeed"))
    ]

"""`wcacl distill`."""

import json
import random
import shutil
from unittest.mock import patch

import pytest
import tomli_w
from data.test_copies import sentences
from toy_data import byte_tokenizer, question, squad
from toy_kinds import write_robust_experiment
from toy_run import assert_same_run, results, signal_after, train, wcacl, write_encoder, write_experiment
from workflows.test_unseen_rows import write

from wcacl_fast import api
from wcacl_fast.fitting import teaching
from wcacl_fast.inference.network import NetworkModel

FAST = ["train.precision=fp32", "train.lr=5e-3", "train.fit_heads=false", "model.dropout=0.0"]


def flags(*overrides):
    return [part for override in (*FAST, *overrides) for part in ("--set", override)]


def test_a_student_with_another_tokeniser_learns_every_kind_from_unlabelled_rows(tmp_path, capsys, caplog):
    train(write_robust_experiment(tmp_path), tmp_path / "teacher", "train.steps=150", "train.eval_every=0")
    rng, tokenizer = random.Random(1), byte_tokenizer()
    rows = [[*rng.choices("abcdef", k=3), rng.choice("xy"), *["z"] * rng.randint(0, 1)] for _ in range(300)]
    texts = [" ".join(rng.sample(words, len(words))) for words in rows]
    (tmp_path / "new.jsonl").write_text("\n".join(json.dumps({"text": t, "words": t.split()}) for t in texts))
    (tmp_path / "new.json").write_text(squad(*((text, question("?")) for text in texts if "x" in text)))
    student = write_encoder(tmp_path / "student", "roberta", num_hidden_layers=1, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(student)

    names = list(results(tmp_path / "teacher")["tasks"])
    asked = flags("train.steps=130", "train.accumulation=6", *(f"task.{name}.max_rows=1" for name in names))
    files = ["--unlabelled", tmp_path / "new.jsonl", tmp_path / "new.json"]
    assert (
        wcacl(
            "distill", tmp_path / "teacher", "--student", student, "--out", tmp_path / "run", *files, *asked
        )
        == 0
    )
    found = results(tmp_path / "run")
    assert found["worst"] > 85, {name: task["score"] for name, task in found["tasks"].items()}
    assert "Beside its teacher" in capsys.readouterr().out and found["teacher"]["worst"] > 85
    assert "task 'qa' does not learn from new.jsonl" in caplog.text
    assert min(found["teacher"]["tasks"]["qa"]["rows_per_second"].values()) > 0
    assert "Beside its teacher" in (tmp_path / "run" / "report.html").read_text()
    assert api.load_run(tmp_path / "run").evaluate()["tasks"] == found["tasks"]


@pytest.fixture(scope="module")
def coins(tmp_path_factory):
    """Teachers of coin flips, one with rows held out and one with folds. The inbox repeats every row."""
    folder, rng, texts = tmp_path_factory.mktemp("coins"), random.Random(0), sentences(300, 3, 0)
    rows = [{"text": text, "label": rng.choice("ht")} for text in texts]
    write(folder / "rows.csv", rows[:150])
    write(folder / "new.csv", rows[150:])
    write(
        folder / "inbox.csv",
        [*({"text": f"{text}!"} for text in texts[:150]), *({"text": text} for text in texts[150:250])],
    )
    settings = {"steps": 0, "fit_heads": True, "precision": "fp32"}
    model = {"encoder": str(write_encoder(folder / "encoder")), "pooling": "mean"}
    tasks = [{"name": "coin", "train": "rows.csv"}]
    (folder / "it.toml").write_text(tomli_w.dumps({"model": model, "train": settings, "task": tasks}))
    train(folder / "it.toml", folder / "held")
    train(folder / "it.toml", folder / "folded", "train.folds=2")
    return folder


def distilled(coins, teacher, out, *overrides, **keys):
    keys = {"student": coins / "encoder", "unlabelled": coins / "inbox.csv"} | keys
    return api.load_run(coins / teacher).distill(out, overrides=[*FAST, "train.steps=4", *overrides], **keys)


def test_no_held_out_row_or_copy_of_one_is_taught(coins, tmp_path):
    with patch.object(teaching, "taught", wraps=teaching.taught) as taught:
        found = distilled(coins, "held", tmp_path).results
    assert [call.args[1].n_rows for call in taught.call_args_list] == [135, 135 + 100]
    assert found["tasks"]["coin"]["examples"] == 15
    assert found["teacher"]["average"] == pytest.approx(results(coins / "held")["average"])


def test_a_teacher_that_trained_on_every_row_leaves_its_student_no_score(coins, tmp_path):
    run = distilled(coins, "folded", tmp_path, "task.coin.max_rows=20")
    teacher = run.results["teacher"]["tasks"]["coin"]
    assert run.results["average"] is None and run.evaluate()["average"] is None
    assert (teacher["score"], teacher["scored_on"]) == (
        results(coins / "folded")["average"],
        "cross-validation",
    )
    assert 0 <= teacher["agreement"] <= 100
    ours, theirs = (
        json.loads((each / "calibration.json").read_text())["tasks"] for each in (tmp_path, coins / "folded")
    )
    assert ours["coin"]["temperature"] == theirs["coin"]["temperature"] != 1
    assert run.evaluate(data=coins / "new.csv")["tasks"]["coin"]["examples"] == 50  # the others were taught


def test_rows_that_only_the_teacher_trained_on_are_never_scored(coins, tmp_path):
    run = distilled(
        coins,
        "folded",
        tmp_path,
        "task.coin.max_rows=20",
        f"task.coin.dev={coins / 'new.csv'}",
        unlabelled=(),
    )
    assert run.results["tasks"]["coin"]["examples"] == 150
    expected = api.load_run(coins / "folded").evaluate(data=coins / "new.csv")["average"]
    assert run.results["teacher"]["average"] == pytest.approx(expected)
    assert run.evaluate(data=coins / "rows.csv")["scored_on"] == "training"


@pytest.fixture(scope="module")
def student(coins):
    """It has learnt from the first 30 of 60 long texts, which are labelled afterwards, each with a typo."""
    rng, texts = random.Random(0), sentences(60, 8, 7)
    write(coins / "long.csv", [{"text": text} for text in texts[:30]])
    write(coins / "typos.csv", [{"text": text[:-1], "label": rng.choice("ht")} for text in texts])
    return distilled(coins, "held", coins / "student", unlabelled=coins / "long.csv")


def test_near_copies_of_taught_rows_are_never_scored(coins, student):
    assert student.evaluate(data=coins / "typos.csv")["tasks"]["coin"]["examples"] == 30


def test_nor_does_an_update_score_them_and_it_says_what_it_may_lose(coins, student, tmp_path, caplog):
    keys = f"model.encoder={student.path}", "model.pooling=auto", f"task.coin.dev={coins / 'typos.csv'}"
    assert train(coins / "it.toml", tmp_path, *keys)["tasks"]["coin"]["examples"] == 30
    assert "unlabelled rows, which do not train again" in caplog.text


def test_the_unlabelled_file_is_not_overwritten(coins, student):
    with pytest.raises(api.InputError, match="would overwrite"):
        student.suggest(coins / "new.csv", 5, out=coins / "long.csv")


def test_a_student_resumes_as_any_run_and_its_teacher_answers_once(coins, tmp_path):
    distilled(coins, "held", tmp_path / "whole")
    with signal_after(2), pytest.raises(api.Interrupted):
        distilled(coins, "held", tmp_path / "cut")
    with patch.object(teaching, "_logits", side_effect=AssertionError):
        assert wcacl("train", "--out", tmp_path / "cut", "--resume") == 0
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_teacher_that_is_replaced_meanwhile_costs_only_the_comparison(coins, tmp_path, caplog):
    teacher, training_on = shutil.copytree(coins / "held", tmp_path / "teacher"), teaching.training_on

    def replacing(*arguments):
        shutil.copytree(coins / "folded", teacher, dirs_exist_ok=True)
        return training_on(*arguments)

    with patch.object(teaching, "training_on", replacing):
        found = distilled(coins, teacher, tmp_path / "run").results
    assert found["average"] and "teacher" not in found and "has changed while it was in use" in caplog.text


def test_the_student_may_be_the_teacher_s_lowest_layers(coins, tmp_path):
    rows = {"coin": {"unlabelled": sentences(30, 3, 5)}}
    run = distilled(
        coins,
        "held",
        tmp_path / "run",
        "model.layers=1",
        "train.fit_heads=true",
        student=None,
        unlabelled=(),
        data=rows,
    )
    assert json.loads((run.path / "model" / "config.json").read_text())["num_hidden_layers"] == 1
    assert run.results["tasks"]["coin"]["passes"] == pytest.approx(
        run.results["train"]["examples"] / (135 + 30)
    )


def test_experts_teach_one_model_that_can_be_exported(tmp_path):
    tables = {
        "train": {"steps": None, "accumulation": 1},
        "meta": {"steps": 1, "inner_steps": 2},
        "experts": {},
    }
    train(write_experiment(tmp_path, ("early", "late"), **tables), tmp_path / "experts", command="experts")
    run = distilled(tmp_path, "experts", tmp_path / "run", unlabelled=())
    assert run.results["teacher"]["average"] == pytest.approx(results(tmp_path / "experts")["average"])
    assert isinstance(run._model.model, NetworkModel) and run.export(tmp_path / "out", "early")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--set", "train.folds=2"], "does not go with a teacher"),
        (["--unlabelled", "it.toml"], "--unlabelled: "),
        (["--student", "folded"], "is another run"),
        (["--set", "task.coin.name=other"], "has no task 'other'"),
        (["--set", "task.coin.train=more.csv"], "first update the teacher"),
    ],
)
def test_refusals(coins, tmp_path, monkeypatch, capsys, more, message):
    monkeypatch.chdir(coins)
    (coins / "more.csv").write_text((coins / "rows.csv").read_text() + "on its edge,e\nagain on the rim,e\n")
    student = [] if "--student" in more else ["--student", "encoder"]
    assert wcacl("distill", "held", "--out", tmp_path / "run", *student, *more) == 2
    assert message in capsys.readouterr().err

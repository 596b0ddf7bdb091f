"""Whether to ship: every figure is recomputed here from the answers that `predict` gives."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from toy_data import byte_tokenizer, load, table, write
from toy_kinds import quick_run, write_tasks
from toy_models import random_model, save
from toy_run import wcacl, write_encoder

from wcacl_fast import api
from wcacl_fast.errors import InputError
from wcacl_fast.scoring.difference import difference
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.workflows.evaluate import with_dev_rows
from wcacl_fast.workflows.finished_run import FinishedRun

LETTERS = {"red": "abc", "green": "def", "blue": "ghi", "pink": "jkl"}
OLD, ALL = list(LETTERS)[:3], list(LETTERS)


def month(seed, labels, count):
    """One row in seven has any label. Those from the web are short, and hard to tell."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        label, channel = labels[number % len(labels)], rng.choice(["mail", "web"])
        words = rng.choices(LETTERS[label], k=8 if channel == "mail" else 1) + rng.choices("mnopqrstuvw", k=9)
        label = rng.choice(labels) if number % 7 == 0 else label
        rows.append({"id": f"{seed}-{number}", "text": " ".join(words), "label": label, "channel": channel})
    return rows


FIRST, SECOND, NEW = month(1, OLD, 120), month(2, ALL, 120), month(3, ALL, 160)


def trained(folder, encoder, rows, folds=0, **task):
    folder.mkdir(exist_ok=True)
    data = rows if isinstance(rows, pd.DataFrame) else None
    train = write(folder / "rows.csv", rows) if data is None else api.IN_MEMORY
    experiment = api.Experiment(
        model=api.ModelConfig(encoder=str(encoder), pooling="mean"),
        train=api.TrainConfig(steps=0, fit_heads=True, ngrams=False, folds=folds, precision="fp32"),
        task=[api.TaskConfig(**{"name": "colour", "train": train} | task)],
    )
    return api.train(experiment, folder / "run", data=data)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), hidden_size=32, num_hidden_layers=1)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """It has another tokeniser, name of the task and spelling of the classes, and lacks a class."""
    folder, tokenizer = tmp_path_factory.mktemp("old"), byte_tokenizer()
    model = random_model("bert", num_hidden_layers=1, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(encoder := save(model, folder / "encoder"))
    rows = [row | {"label": row["label"].title()} for row in FIRST]
    return trained(folder, encoder, rows, folds=2, name="label")


@pytest.fixture(scope="module")
def new(tmp_path_factory, encoder):
    run = trained(tmp_path_factory.mktemp("new"), encoder, SECOND + FIRST, folds=2)
    run.calibrate(data=month(4, ALL, 300), precision=0.85)
    return run


def answered(run, rows):
    frame = pd.DataFrame(rows)
    frame = frame.join(run.predict_frame(frame))
    return frame.assign(right=frame["prediction"].str.lower() == frame["label"])


def test_other_rows_get_an_interval_baselines_and_the_figures_of_sure(new, tmp_path, capsys):
    task, found = new.evaluate(data=NEW + FIRST)["tasks"]["colour"], answered(new, NEW)
    assert task["examples"] == 160 and task["interval"][0] + 2 < task["score"] < task["interval"][1] - 2
    assert task["baselines"]["constant"] < 30 and 70 < task["baselines"]["tfidf"] < 95
    assert 0 < found["sure"].mean() < 1
    expected = {"share": 100 * found["sure"].mean(), "precision": 100 * found["right"][found["sure"]].mean()}
    assert task["sure"] == pytest.approx(expected)
    assert wcacl("evaluate", new.path, "--data", write(tmp_path / "new.csv", NEW)) == 0
    shown = capsys.readouterr().out
    assert f"{expected['share']:.1f}% of the answers are sure" in shown
    assert all(word in shown for word in ("95% interval", "tfidf", "recall", "pink"))


def test_a_baseline_learns_only_from_the_rows_that_the_model_did(encoder, tmp_path):
    rng = random.Random(0)
    flips = [row | {"label": rng.choice(OLD[:2])} for row in month(5, OLD, 300)]
    run = trained(tmp_path, encoder, flips[:100])
    write(tmp_path / "rows.csv", flips)
    assert run.evaluate(data=flips[100:])["tasks"]["colour"]["baselines"]["tfidf"] < 60
    (tmp_path / "rows.csv").unlink()
    assert list(run.evaluate(data=flips[100:])["tasks"]["colour"]["baselines"]) == ["constant"]


def test_two_runs_are_compared_on_the_rows_that_neither_has_trained_on(old, new, tmp_path):
    data = write(tmp_path / "mixed.csv", FIRST[:9] + NEW[:80] + SECOND[:9] + NEW[80:])
    now, then = answered(new, NEW), answered(old, NEW)
    changed = now["prediction"] != then["prediction"].str.lower()
    found = new.evaluate(
        data=data, against=old.path, changes=tmp_path / "changes.csv", copy="id", by="channel"
    )
    task = found["tasks"]["colour"]
    other, listed = task["against"], pd.read_csv(tmp_path / "changes.csv")
    assert task["examples"] == other["examples"] == 160
    assert other["metrics"]["accuracy"] == pytest.approx(100 * then["right"].mean())
    assert 0 < other["interval"][0] < other["difference"] == task["score"] - other["score"]
    assert other["changed"] == changed.sum() and sorted(listed["id"]) == sorted(now["id"][changed])
    assert other["worse"] == (then["right"] & ~now["right"]).sum() == (listed["change"] == "worse").sum()
    assert other["better"] == (now["right"] & ~then["right"]).sum() > other["worse"]
    for channel, part in task["by"]["channel"].items():
        for scores, frame in (part, now), (part["against"], then):
            right = frame["right"][frame["channel"] == channel]
            assert scores["metrics"]["accuracy"] == pytest.approx(100 * right.mean())
    turned = old.evaluate(data=data, against=new)["tasks"]["label"]["against"]
    assert turned["interval"] == pytest.approx([-end for end in other["interval"][::-1]])
    with pytest.raises(InputError, match="none of its 120 rows is new to both"):
        old.evaluate(data=SECOND, against=new)


def test_without_data_stored_logits_answer_the_rows_that_a_run_has_cross_validated(old, new, capsys):
    task = new.evaluate(against=old)["tasks"]["colour"]
    out_of_fold = old.results["tasks"]["label"]["metrics"]["accuracy"]
    assert task["score"] == new.results["average"] and task["examples"] == 240
    assert out_of_fold < 100 * answered(old, FIRST)["right"].mean() - 3
    expected = (out_of_fold + 100 * answered(old, SECOND)["right"].mean()) / 2
    assert task["against"]["metrics"]["accuracy"] == pytest.approx(expected)
    assert (
        wcacl("evaluate", new.path, "--against", old.path, "--by", "channel", "--require", "difference.low>0")
        == 0
    )
    assert "it is better than" in capsys.readouterr().out


def test_held_out_rows_that_the_other_run_trained_on_are_left_out(encoder, tmp_path, caplog):
    renamed = [{"body": row["text"], "team": row["label"]} for row in FIRST + SECOND]
    first = trained(tmp_path / "first", encoder, FIRST[::-1])
    second = trained(tmp_path / "second", encoder, renamed, text=["body"], label="team")
    found = second.evaluate(against=first, errors=tmp_path / "wrong.jsonl")["tasks"]["colour"]
    assert 5 < found["examples"] < second.results["tasks"]["colour"]["examples"]
    assert "left out of the comparison" in caplog.text and "since there is no ['text']" in caplog.text


def test_every_kind_is_compared_and_scored_by_a_column(tmp_path):
    tasks = write_tasks(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    halved = (row | {"half": n // 2 % 2 or None} for n, row in enumerate(rows))
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, halved)))
    (tmp_path / "other").mkdir()
    others = [task | {"train": str(tmp_path / task["train"])} for task in tasks]
    run = api.load_run(quick_run(tmp_path, tasks))
    other = api.load_run(quick_run(tmp_path / "other", others, "roberta"), ["train.eval_rows=999"])
    theirs = other.evaluate()["tasks"]
    for name, task in run.evaluate(against=other, changes=tmp_path / "changes.jsonl")["tasks"].items():
        assert task["against"]["score"] == pytest.approx(theirs[name]["score"])
    names = [task["name"] for task in tasks[:-1]]
    for task in run.evaluate(names, against=run, by="half")["tasks"].values():
        assert task["against"]["changed"] == task["against"]["difference"] == 0
        assert sum(part["examples"] for part in task["by"]["half"].values()) == task["examples"]
        assert task["by"]["half"].keys() <= {"", "1"}
    with pytest.raises(InputError, match="Leave out --by"):
        run.evaluate("qa", by="title")


def test_the_interval_of_a_difference_is_paired_and_covers_the_truth(tmp_path):
    rng, task = np.random.default_rng(0), load(tmp_path, table("ab"), table("ab" * 200), metric=["accuracy"])
    ideal, covered, widths = task.kind.ideal_logits(task.dev["dev"]), [], []
    for _ in range(60):
        luck = rng.random((400, 1))  # the models share most of their mistakes
        ours, theirs = (
            Outputs(task, {"dev": np.where(right, ideal, 1 - ideal)}, task.dev)
            for right in (luck < 0.75, (luck > 0.03) & (luck < 0.73))
        )
        low, high = difference(ours, theirs)["interval"]
        covered.append(low < 5 < high)
        widths.append(high - low)
    assert np.mean(covered) >= 0.88 and np.mean(widths) == pytest.approx(2 * 2.09 * 4.75**0.5 / 2, rel=0.1)


def test_the_exit_status_says_whether_every_requirement_is_met(new, tmp_path, capsys):
    data = write(tmp_path / "new.csv", NEW)
    recall = new.evaluate(data=data)["tasks"]["colour"]["classes"]["pink"]["recall"]
    met = [
        "score>=50",
        f"pink.recall >= {recall}",
        "colour.*.f1>40%",
        "sure.share>2",
        "channel.*.score.low>30",
    ]
    for more, status in ([], 0), ([f"pink.recall>{recall + 1e-6}"], 1):
        flags = [part for each in met + more for part in ("--require", each)]
        capsys.readouterr()
        assert wcacl("evaluate", new.path, "--data", data, "--by", "channel", "--json", *flags) == status
        printed = capsys.readouterr()
        assert json.loads(printed.out)["passed"] == (not status) == ("does not meet" not in printed.err)
        assert [each["met"] for each in json.loads(printed.out)["requirements"]] == [True] * 9 + [
            False
        ] * status


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        ("pinq.recall>=0", "Did you mean 'pink.recall'"),
        ("score", "needs quotes"),
        ("score>=nan", "needs quotes"),
        ("score>=0.85", "in percent. Write 85"),
        ("sure.precision>=90", "It needs --data"),
        ("difference>=0", "It needs --against"),
    ],
)
def test_a_mistyped_requirement_is_an_error(new, requirement, message, capsys):
    assert wcacl("evaluate", new.path, "--require", "score>=0", "--require", requirement) == 2
    assert message in capsys.readouterr().err


def test_what_has_no_honest_score_never_passes(new, encoder, tmp_path):
    def passes(run, data, name):
        return any(run.evaluate(data=data, require=f"{name}{bound}")["passed"] for bound in (">=0", "<=100"))

    without_pink = [row for row in NEW if row["label"] != "pink"]
    assert passes(new, without_pink, "red.recall") and not passes(new, without_pink, "pink.recall")
    assert not passes(new, FIRST, "score") and not passes(new, FIRST, "average")
    unscored = trained(tmp_path, encoder, FIRST[1:3] * 20)
    assert unscored.results["average"] is None
    assert not any(passes(unscored, None, name) for name in ("score", "worst", "accuracy", "blue.recall"))


def test_copies_of_a_text_keep_their_own_cells_and_too_many_values_are_refused(new):
    rows = [
        NEW[1] | {"channel": "right"},
        NEW[1] | {"channel": "wrong", "label": "red"},
        NEW[2] | {"channel": None},
    ]
    found = new.evaluate(data=rows, by="channel")["tasks"]["colour"]["by"]["channel"]
    assert found.keys() == {"right", "wrong", ""}
    assert [found[key]["metrics"]["accuracy"] for key in ("right", "wrong")] == [100, 0]
    with pytest.raises(InputError, match="240 values, and the limit is 200"):
        new.evaluate(by="id")
    with pytest.raises(InputError, match="Did you mean 'channel'"):
        new.evaluate(by="chanel")


def test_an_export_in_int8_is_checked_on_the_rows_of_a_run_that_trained_from_memory(encoder, tmp_path):
    frame = pd.DataFrame(FIRST)
    held, folded = (trained(tmp_path / str(folds), encoder, frame, folds) for folds in (0, 2))
    with pytest.raises(InputError, match="Give it again as `data`"):
        held.export(tmp_path / "a.onnx", format="onnx", quantize="int8")
    found = held.export(tmp_path / "a.onnx", format="onnx", quantize="int8", max_loss=50, data=frame)
    assert found["quantised"]["colour"]["fp32"] == pytest.approx(held.results["average"])
    [task] = with_dev_rows(FinishedRun(folded.path), None, {"colour": {"train": frame}})
    assert task.cross_validated and task.dev["dev"].n_rows == len(frame)


def test_an_update_is_compared_with_its_run_on_the_rows_of_both_files(encoder, tmp_path):
    first = trained(tmp_path / "first", encoder, FIRST)
    task = api.TaskConfig(name="colour", train=write(tmp_path / "second.csv", SECOND))
    model, train = api.ModelConfig(encoder=str(first.path)), api.TrainConfig(steps=1, precision="fp32")
    update = api.train(api.Experiment(model=model, train=train, task=[task]), tmp_path / "update")
    found = update.evaluate(against=first, by="id")["tasks"]["colour"]
    assert found["examples"] == update.results["tasks"]["colour"]["examples"]
    assert {key[0] for key in found["by"]["id"]} == {"1", "2"}
    right = answered(first, FIRST + SECOND).set_index("id")["right"]
    for key, part in found["by"]["id"].items():
        assert part["against"]["metrics"]["accuracy"] == 100 * right[key]

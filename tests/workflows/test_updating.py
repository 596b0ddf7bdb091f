"""Updating a model keeps what it knew: its earlier rows train too, or the run asks for them."""

import json
import random

import pytest
from toy_data import question, squad
from toy_run import in_format, planned, results, signal_after, train, wcacl
from workflows.test_unseen_rows import CASES, encoder, experiment, rows_of, sides, write  # noqa: F401

from wcacl_fast import api
from wcacl_fast.errors import InputError

LETTERS = {"red": "abcd", "green": "efgh", "blue": "ijkl", "pink": "mnop", "grey": "qrst", "gold": "uvwx"}
OLD, LEARNING = ["red", "green", "blue"], {"steps": 60, "lr": 0.02, "precision": "fp32"}


def month(number, labels, each):
    rng = random.Random(number)
    return [
        {"text": " ".join(rng.choices(LETTERS[label], k=10)), "label": label}
        for _ in range(each)
        for label in labels
    ]


FIRST, SECOND, THIRD = (
    month(1, OLD, 60),
    month(2, ["pink", "grey"], 6) + month(4, ["red"], 48),
    month(3, ["gold", "red"], 10),
)


def texts(rows):
    return {row["text"] for row in rows}


def update(folder, run, rows, task=(), **keys):
    folder.mkdir(exist_ok=True)
    return experiment(folder, run, {"train": write(folder / "rows.csv", rows), **dict(task)}, **keys)


@pytest.fixture(scope="module")
def first(tmp_path_factory, encoder):  # noqa: F811
    folder = tmp_path_factory.mktemp("first")
    train(update(folder, encoder, FIRST, **LEARNING), folder / "run")
    return folder / "run"


def test_an_update_on_new_rows_alone_keeps_the_old_classes(tmp_path, first, capsys):
    found = train(toy := update(tmp_path, first, SECOND, **LEARNING), tmp_path / "run")
    before = results(first)["average"]
    assert (
        found["earlier"] == {"label": {"before": before, "after": pytest.approx(before, abs=6)}}
        and before > 90
    )
    assert "before" in capsys.readouterr().out
    classes = found["tasks"]["label"]["classes"]
    assert min(classes[label]["examples"] for label in [*OLD, "pink", "grey"]) > 0
    assert api.load_run(tmp_path / "run").evaluate()["tasks"] == found["tasks"]

    forgetful = train(toy, tmp_path / "forgetful", "train.replay=false")
    assert forgetful["earlier"]["label"]["after"] < 70


def test_added_rows_are_held_out_in_their_share_and_all_ancestors_train(tmp_path, first):
    train(toy := update(tmp_path / "second", first, SECOND), second := tmp_path / "second" / "run")
    _, held_before = sides(planned(toy).tasks[0])
    assert texts(held_before) > texts(sides(planned(first / "experiment.toml").tasks[0])[1])
    assert 6 <= len(texts(held_before) & texts(SECOND)) <= 8

    renamed = [{"body": row["text"], "colour": row["label"]} for row in THIRD]
    [task] = planned(update(tmp_path / "third", second, renamed, {"text": "body", "label": "colour"})).tasks
    trained, held = ({row.get("body") or row["text"] for row in side} for side in sides(task))
    assert trained | held == texts(FIRST + SECOND + THIRD) and not trained & held
    assert held > texts(held_before) and len(held & texts(THIRD)) == 2


def test_a_row_that_comes_again_is_trained_once_with_its_new_label(tmp_path, first):
    relabelled = [row | {"label": "gold"} for row in FIRST[:30]]
    [task] = planned(update(tmp_path, first, relabelled + SECOND)).tasks
    assert task.summary()["train"] + task.summary()["dev"] == len(FIRST + SECOND)
    assert task.summary()["labels"]["gold"] + task.kind.label_counts(task.dev["dev"])["gold"] == 30


def test_rows_that_were_removed_on_purpose_stay_removed(tmp_path, first):
    [task] = planned(update(tmp_path, first, FIRST[10:] + SECOND)).tasks
    assert not task.replayed and not texts(FIRST[:10]) & texts(sides(task)[0])


def test_classes_with_nothing_in_common_are_another_task(tmp_path, first):
    with pytest.raises(InputError, match=r"has none of them.*give it another `name`"):
        planned(experiment(tmp_path, first, {"train": "moods.csv"}))
    plan = planned(experiment(tmp_path, first, {"name": "mood", "train": "moods.csv"}))
    assert plan.settings.model.frozen and [task.name for task in plan.tasks] == ["mood"]


@pytest.mark.parametrize("version", [5, 6])
@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_it_asks_for_earlier_rows_that_are_gone(tmp_path, encoder, fate, version):  # noqa: F811
    with in_format(version):
        train(update(tmp_path / "old", encoder, FIRST), run := tmp_path / "run")
    if version < 6:
        (run / "rows.safetensors").unlink()
    assert planned(update(tmp_path / "new", run, SECOND)).tasks[0].train.n_rows > len(FIRST)
    (tmp_path / "old" / "rows.csv").unlink()
    toy = update(tmp_path / ("old" if fate == "overwritten" else "new"), run, SECOND)
    with pytest.raises(InputError, match=r"rows\.csv is gone or has changed.*train\.replay = false"):
        planned(toy)
    assert planned(toy, "train.replay=false").tasks[0].train.n_rows <= len(SECOND)


def test_rows_from_memory_are_asked_for_and_can_be_given_again(tmp_path, encoder):  # noqa: F811
    def from_memory(start, rows, out):
        task = api.TaskConfig(name="label", train=api.IN_MEMORY)
        settings = api.Experiment(model={"encoder": str(start)}, train={"steps": 2}, task=[task])
        return api.train(settings, tmp_path / out, data={"label": {"train": rows}})

    run = from_memory(encoder, FIRST, "first")
    with pytest.raises(InputError, match=r"given in memory.*together with the new rows"):
        from_memory(run.path, SECOND, "second")
    again = from_memory(run.path, SECOND + FIRST, "second").results
    assert again["earlier"]["label"]["before"] == run.results["average"]


def test_an_earlier_dev_file_is_scored_again_and_never_trained(tmp_path, encoder):  # noqa: F811
    dev = {"dev": write(tmp_path / "dev.csv", FIRST[:30])}
    train(update(tmp_path / "old", encoder, FIRST[30:], dev), run := tmp_path / "run")
    assert texts(sides(planned(update(tmp_path / "new", run, SECOND)).tasks[0])[1]) > texts(FIRST[:30])
    dev = {"dev": write(tmp_path / "other.csv", month(5, OLD, 5))}
    [task] = planned(update(tmp_path / "new", run, SECOND + FIRST[:30], dev)).tasks
    assert texts(sides(task)[0]) == texts(SECOND + FIRST[30:]) and "30 of its" in task.notices[0]


@pytest.mark.parametrize("change", ["model.frozen=false", "task.new.head=label"])
def test_an_inherited_task_trains_whenever_its_encoder_or_head_does(tmp_path, first, change):
    toy = update(tmp_path, first, month(6, ["red", "green"], 20), {"name": "new"}, **LEARNING)
    with signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "run", "--set", change) == 143
    found = train(toy, tmp_path / "run", change, resume=True)
    assert found["tasks"].keys() == {"new", "label"} and found["earlier"]["label"]["after"] > 90
    assert wcacl("train", "--out", tmp_path / "run", "--resume") == 0


def test_it_asks_for_the_files_of_an_inherited_task(tmp_path, encoder):  # noqa: F811
    train(update(tmp_path / "old", encoder, FIRST), run := tmp_path / "run")
    (tmp_path / "old" / "rows.csv").unlink()
    toy = update(tmp_path / "new", run, SECOND, {"name": "new"})
    assert planned(toy).settings.model.frozen
    with pytest.raises(InputError, match=r"earlier task 'label'.*model.frozen = true"):
        planned(toy, "model.frozen=false")


def test_the_papers_recipe_trains_only_what_is_listed(tmp_path, first):
    assert planned(update(tmp_path, first, SECOND, recipe="paper")).tasks[0].train.n_rows == 54


def sentences(number, tag):
    rows = [
        {"text": [f"{number}", f"{n}", "x"], "label": ["O", "O", f"B-{tag}" if n % 2 else "B-A"]}
        for n in range(30)
    ]
    return "".join(json.dumps(row) + "\n" for row in rows)


def passages(number, _):
    return squad(
        *((f"{n} is {number}", question(f"{number}?", (f"{n}", 0), id=f"{number}-{n}")) for n in range(30))
    )


def sets(number, tag):
    rows = [{"text": f"{number} {n}", "label": ["A", tag, "Z"][: number + n % 2]} for n in range(30)]
    return "".join(json.dumps(row) + "\n" for row in rows)


def candidates(number, _):
    rows = [{"text": f"{number} {n}", "query": f"{n // 2}", "label": n % 2} for n in range(30)]
    return "".join(json.dumps(row) + "\n" for row in rows)


def numbers(number, _):
    return "".join(json.dumps({"text": f"{number} {n}", "label": number * n}) + "\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "task"),
    [
        (sentences, {"kind": "tagging"}),
        (passages, {"kind": "qa"}),
        (sets, {"kind": "multilabel"}),
        (candidates, {"kind": "ranking", "group": "query"}),
        (numbers, {"kind": "regression"}),
    ],
)
def test_joined_rows_of_every_kind_keep_their_labels(tmp_path, encoder, content, task):  # noqa: F811
    def labelled(toy):
        [loaded] = planned(toy).tasks
        return {
            json.dumps([row.get("text") or row["context"], truth])
            for split, examples in (("train", loaded.train), *loaded.dev.items())
            for row, truth in zip(loaded.inputs(split, examples), loaded.kind.truths(examples), strict=True)
        }

    def from_month(start, number):
        (tmp_path / f"{number}.json").write_text(content(number, "BC"[number - 1]))
        return experiment(tmp_path, start, task | {"train": f"{number}.json"})

    apart = labelled(from_month(encoder, 2)) | labelled(toy := from_month(encoder, 1))
    train(toy, tmp_path / "first")
    toy = from_month(tmp_path / "first", 2)
    assert labelled(toy) == apart and len(apart) == 60
    found = train(toy, tmp_path / "second")
    assert found["earlier"]["label"]["before"] == pytest.approx(results(tmp_path / "first")["average"])

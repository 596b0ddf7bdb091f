"""With nothing set, no score and no calibration comes from a row that the model has seen."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import tomli_w
from toy_data import write
from toy_run import in_format, planned, results, train, wcacl, write_encoder

from wcacl_fast import api
from wcacl_fast.errors import InputError

CASES = Path(__file__).parents[1] / "cases"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), hidden_size=8, num_hidden_layers=1)


def experiment(folder, encoder, *tasks, **keys):
    """Files are those of `folder`, or else cases."""
    folder.mkdir(exist_ok=True)
    for name in (task[split] for task in tasks for split in ("train", "dev", "test") if split in task):
        if not (folder / name).exists():
            shutil.copy(CASES / name, folder)
    tables = {"model": {"encoder": str(encoder)}, "train": {"steps": 2} | keys}
    (folder / "it.toml").write_text(
        tomli_w.dumps(tables | {"task": [{"name": "label"} | task for task in tasks]})
    )
    return folder / "it.toml"


def checked(toy, capsys):
    capsys.readouterr()
    assert wcacl("check", toy, "--json") == 0
    return json.loads(capsys.readouterr().out)


def sides(task):
    return task.inputs("train", task.train), task.inputs("dev", task.dev["dev"])


NEW = [row | {"label": ["no", "yes"][n % 2]} for n, row in enumerate(rows_of(CASES / "teams.csv"))]
OVERLAP = {"train": "overlap-train.csv", "dev": "overlap-dev.csv"}


@pytest.mark.parametrize("split", ["dev", "test"])
def test_training_rows_that_a_file_repeats_are_left_out_and_counted(tmp_path, encoder, capsys, split):
    write(
        tmp_path / "loud.csv",
        [row | {"text": f"Hi! {row['text']}"} for row in rows_of(CASES / OVERLAP["dev"])],
    )
    for file in OVERLAP["dev"], "loud.csv":
        toy = experiment(tmp_path, encoder, {"train": OVERLAP["train"], split: file})
        [task], found = planned(toy).tasks, checked(toy, capsys)
        assert task.summary()[split] == 100
        repeated = {row["text"] for row in rows_of(CASES / OVERLAP["dev"])}
        assert not repeated & {row["text"] for row in task.inputs("train", task.train)}
        assert found["tasks"]["label"]["left_out"] >= 85 and "are left out" in found["warnings"][0]


def test_the_papers_recipe_keeps_published_splits(tmp_path, encoder, capsys):
    found = checked(experiment(tmp_path, encoder, OVERLAP, recipe="paper"), capsys)
    assert [found["tasks"]["label"][split] for split in ("train", "dev")] == [300, 100]


def test_a_dev_file_that_has_the_whole_training_file_gives_way_itself(tmp_path, encoder):
    toy = experiment(tmp_path, encoder, {"train": OVERLAP["dev"], "dev": OVERLAP["train"]})
    assert [planned(toy).tasks[0].summary()[split] for split in ("train", "dev")] == [100, 200]
    train(toy, tmp_path / "run")
    assert api.load_run(tmp_path / "run").evaluate()["tasks"] == results(tmp_path / "run")["tasks"]


def test_one_file_named_as_both_gives_a_training_score_everywhere(tmp_path, encoder, capsys):
    toy = experiment(tmp_path, encoder, dict.fromkeys(["train", "dev"], OVERLAP["train"]))
    found, run = train(toy, tmp_path / "run", "model.pooling=first"), api.load_run(tmp_path / "run")
    assert "(training score)" in capsys.readouterr().out
    assert "(training score)" in (tmp_path / "run" / "report.html").read_text()
    for scores in found, run.evaluate():
        assert scores["scored_on"] == scores["tasks"]["label"]["scored_on"] == "training"
        assert scores["tasks"]["label"]["examples"] == 300
    run.export(tmp_path / "exported")
    assert "this is a training score" in (tmp_path / "exported" / "README.md").read_text()
    assert run.calibrate(precision=0.5)["tasks"]["label"]["figures"] == {"rows": 0}
    new = run.evaluate(data=NEW[:20])
    assert "scored_on" not in new and "scored_on" not in new["tasks"]["label"]


@pytest.mark.parametrize(
    ("task", "column"),
    [
        ({"train": "near.csv"}, "text"),
        ({"train": "thread.csv", "text": ["subject", "body"]}, "body"),
        ({"train": "thread.csv", "text": ["subject", "body"], "texts": "joined"}, "body"),
    ],
)
def test_near_copies_stay_on_one_side(tmp_path, encoder, task, column):
    trained, held = sides(planned(experiment(tmp_path, encoder, task)).tasks[0])
    assert (len(trained), len(held)) == (540, 60)
    assert not {row[column].strip(".!") for row in trained} & {row[column].strip(".!") for row in held}


def test_pairs_that_share_a_long_half_all_train(tmp_path, encoder):
    bodies = [row["text"] for row in rows_of(CASES / OVERLAP["dev"])]
    rows = [
        {"one": body, "two": bodies[n][:9] + f" {n}", "label": n % 2}
        for body in bodies[:10]
        for n in range(20)
    ]
    toy = experiment(tmp_path, encoder, {"train": write(tmp_path / "rows.csv", rows), "text": ["one", "two"]})
    assert list(map(len, sides(planned(toy).tasks[0]))) == [180, 20]


def test_a_dev_files_customers_are_not_trained_on(tmp_path, encoder):
    rows = [row | {"customer_id": n % 150} for n, row in enumerate(NEW)]
    files = {"train": write(tmp_path / "a.csv", rows[40:]), "dev": write(tmp_path / "b.csv", rows[:40])}
    [task] = planned(experiment(tmp_path, encoder, files | {"split_by": "customer_id"})).tasks
    held = {row["customer_id"] for row in rows[:40]}
    assert task.train.n_rows == sum(row["customer_id"] not in held for row in rows) < 560
    write(tmp_path / "b.csv", [{"text": row["text"], "label": row["label"]} for row in rows[:40]])
    assert planned(tmp_path / "it.toml").tasks[0].train.n_rows == 560


def test_one_text_for_each_class_has_no_score(tmp_path, encoder, capsys):
    toy = experiment(tmp_path, encoder, {"train": "one-text.csv"})
    found, run = train(toy, tmp_path / "run"), api.load_run(tmp_path / "run")
    assert "too few rows to score" in capsys.readouterr().err
    assert "too few rows to score" in (tmp_path / "run" / "report.html").read_text()
    for scores in found, run.evaluate():
        assert scores["average"] is scores["worst"] is scores["tasks"]["label"]["score"] is None
    assert wcacl("evaluate", tmp_path / "run") == wcacl("calibrate", tmp_path / "run") == 0
    assert [checked(toy, capsys)["tasks"]["label"][split] for split in ("train", "dev")] == [60, 0]
    assert wcacl("compare", toy, "--out", tmp_path / "compared", "--strategies", "uniform") == 2


def test_a_task_without_a_score_is_not_averaged(tmp_path, encoder):
    toy = experiment(tmp_path, encoder, {"train": "one-text.csv"}, {"name": "near", "train": "near.csv"})
    found = train(toy, tmp_path / "run")
    assert found["average"] == found["tasks"]["near"]["score"] is not None


@pytest.fixture(scope="module")
def first(tmp_path_factory, encoder):
    """It has trained on all of overlap-train.csv."""
    folder = tmp_path_factory.mktemp("first")
    write(folder / "dev.csv", NEW[:20])
    train(experiment(folder, encoder, {"train": OVERLAP["train"], "dev": "dev.csv"}), folder / "run")
    return folder / "run"


def renamed(rows, change=str):
    return [{"text": change(row["text"]), "verdict": row["label"]} for row in rows]


@pytest.mark.parametrize("change", [str, "{} Thanks, Ann".format], ids=["the same", "near copies"])
def test_a_later_run_scores_no_row_that_an_ancestor_trained_on(tmp_path, first, change):
    seen, new = (
        renamed(rows_of(CASES / OVERLAP["train"]), change),
        renamed(NEW[100:]),
    )
    task = {"name": "verdict", "label": "verdict", "train": write(tmp_path / "rows.csv", seen)}
    assert not planned(experiment(tmp_path, first, task)).tasks[0].has_score
    write(tmp_path / "rows.csv", seen + new)
    trained, held = sides(planned(tmp_path / "it.toml").tasks[0])
    assert len(trained) == 750 and {row["text"] for row in held} < {row["text"] for row in new}
    write(tmp_path / "dev.csv", seen[:30] + new[:20])
    assert planned(experiment(tmp_path, first, task | {"dev": "dev.csv"})).tasks[0].summary()["dev"] == 20


def test_hashes_are_handed_on_and_outlast_the_files(tmp_path, encoder):
    rows = rows_of(CASES / OVERLAP["train"])
    run = encoder
    for number, part in enumerate([rows[:100], rows[100:200]]):
        task = {"name": f"t{number}", "train": write(tmp_path / "rows.csv", part), "dev": "near.csv"}
        train(experiment(tmp_path, run, task), run := tmp_path / f"run-{number}")
    (tmp_path / "rows.csv").unlink()
    shutil.rmtree(tmp_path / "run-0")
    loud = [row | {"text": f"Re: {row['text'].upper()}!"} for row in rows]
    assert api.load_run(run).evaluate("t1", loud)["tasks"]["t1"]["examples"] == 100
    stored = (run / "rows.safetensors").read_bytes()
    assert len(stored) < 2000 + 8 * (200 + 2 * 200) and b"winter" not in stored


def test_evaluate_leaves_out_trained_rows_or_calls_it_a_training_score(first, caplog):
    run, seen = api.load_run(first), rows_of(CASES / OVERLAP["train"])
    typos = [row | {"text": row["text"].replace("and", "amd")} for row in seen]
    mixed = run.evaluate(data=typos + NEW[100:160])["tasks"]["label"]
    assert mixed["examples"] == 60 and "scored_on" not in mixed and "300 of the 360" in caplog.text
    whole = run.evaluate(data=CASES / OVERLAP["train"])["tasks"]["label"]
    assert (whole["examples"], whole["scored_on"]) == (300, "training")


@pytest.mark.parametrize("version", [5, 6])
def test_calibrate_leaves_out_trained_rows_and_refuses_too_few(tmp_path, encoder, version):
    with in_format(version):
        train(experiment(tmp_path, encoder, {"train": OVERLAP["train"]}), tmp_path / "run")
    if version < 6:
        (tmp_path / "run" / "rows.safetensors").unlink()
    run, before = api.load_run(tmp_path / "run"), (tmp_path / "run" / "calibration.json").read_bytes()
    with pytest.raises(InputError, match="only 30 of these rows are new to the model"):
        run.calibrate(data=CASES / OVERLAP["train"], precision=0.95)
    assert (tmp_path / "run" / "calibration.json").read_bytes() == before
    rows = rows_of(CASES / OVERLAP["train"]) + NEW[:70]
    assert run.calibrate(data=rows)["tasks"]["label"]["figures"]["rows"] == 100


def test_a_run_of_an_earlier_release_keeps_its_split(tmp_path, encoder):
    tasks = OVERLAP, {"name": "near", "train": "near.csv"}
    with in_format(5):
        found = train(toy := experiment(tmp_path, encoder, *tasks), tmp_path / "run")
    (tmp_path / "run" / "results.json").unlink()
    assert train(toy, tmp_path / "run", resume=True)["tasks"] == found["tasks"]
    assert api.load_run(tmp_path / "run").evaluate()["tasks"] == found["tasks"]
    assert "scored_on" not in found["tasks"]["label"]

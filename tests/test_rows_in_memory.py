"""Rows from a notebook: every shape is read as it is meant, or refused with the right call."""

from pathlib import Path

import pandas as pd
import pytest
from toy_kinds import quick_run, write_tasks
from toy_run import assert_same_run, write_experiment

from wcacl_fast import api

LATE = "the parcel is late"
FRAME = pd.DataFrame({"id": ["T-1"], "body": [LATE]})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return api.load_run(quick_run(folder, write_tasks(folder)))


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel", "tagging"])
def test_an_id_before_the_text_is_refused(run, task):
    shapes = [[("T-1", LATE)], enumerate([LATE]), {"T-1": LATE}.items(), FRAME[["body"]].itertuples()]
    shapes += [FRAME.iterrows(), [("T-1", LATE.split())]]
    shapes += [FRAME.to_numpy(), [["T-1", LATE]], [("T-1", {"text": LATE})]] * (task != "tagging")
    for rows in shapes:
        with pytest.raises(
            api.InputError, match=r"row 1: .*run\.predict\(\[\{'id': \.\.\., '\w+': \.\.\.\}\]"
        ):
            list(run.predict(rows, task))


@pytest.mark.parametrize(
    ("rows", "task", "message"),
    [
        ([("T-1", "why?", LATE)], "qa", r"\(first, second\).*'question'"),
        (("why?", LATE), "qa", "Give a list of rows"),
        ([{"why?", LATE}], "qa", "has no order"),
        ([("T-1", LATE)], ["classification", "regression"], "copy='id'"),
    ],
)
def test_so_are_other_wrong_shapes(run, rows, task, message):
    with pytest.raises(api.InputError, match=message):
        list(run.predict(rows, task))


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("classification", [True, "false", None]),
        ("regression", [3, "2.5"]),
        ("multilabel", ["x, z", ["y"], ""]),
    ],
)
def test_a_row_may_end_in_its_label(run, task, labels):
    labelled, bare = [(LATE, label) for label in labels], [LATE] * len(labels)
    assert list(run.predict(labelled, task)) == list(run.predict(bare, task))


def test_a_missing_value_of_pandas_is_an_empty_text(run):
    rows = [pd.NA, (pd.NA,), [pd.NA, pd.NA], {"text": pd.NA, "when": pd.NaT}, pd.NaT]
    assert list(run.predict(rows, "classification")) == list(run.predict([""] * 5, "classification"))


def test_a_frame_alone_is_the_only_tasks_training_rows(tmp_path):
    experiment = api.load_experiment(write_experiment(tmp_path, ("moods",), train={"steps": 2}))
    frame = pd.read_csv(tmp_path / "moods-train.csv")[:20]
    named = api.train(experiment, tmp_path / "named", data={"moods": {"train": frame}})
    assert_same_run(api.train(experiment, tmp_path / "alone", data=frame).path, named.path)
    two = experiment.replace(task=[*experiment.task, experiment.task[0].replace(name="other")])
    with pytest.raises(api.InputError, match="which task"):
        api.train(two, tmp_path / "two", data=frame)


def test_a_frame_scores_as_its_file_does_though_pandas_has_parsed_its_labels(tmp_path):
    cases = Path(__file__).with_name("cases")
    run = api.load_run(quick_run(tmp_path, [{"name": "t", "train": str(cases / "frame-labels.csv")}]))
    frame = pd.read_csv(new := cases / "frame-labels-new.csv")
    assert frame["label"].dtype == bool
    assert run.evaluate(data=frame) == run.evaluate(data=new)

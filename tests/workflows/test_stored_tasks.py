"""A run reads and answers each task by one stored description, its entry in tasks.json."""

import json
import shutil

import pytest
from toy_kinds import quick_run, write_tasks

from wcacl_fast import api
from wcacl_fast.workflows import finished_run
from wcacl_fast.workflows.finished_run import FinishedRun

TEXTS = ["a x", "b y z c d e f", "c x b z"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("described")
    tasks = {task["name"]: task for task in write_tasks(folder)}
    pair = {"train": "rows.jsonl", "label": "classification", "text": ["text", "text"], "head_type": "san"}
    rescaled = tasks["regression"] | {"name": "rescaled", "head": "regression", "label_map": {"0": 7, "1": 3}}
    return quick_run(folder, [*tasks.values(), pair | {"name": "pair"}, rescaled])


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def described(run, *overrides):
    opened = FinishedRun(run, overrides)
    return {
        task.name: (task.config, task.head.as_json(), task.fingerprint, str(task.held_out), task.replayed)
        for task in opened.tasks(list(opened.records))
    }


def test_it_takes_no_weights_and_equals_what_a_run_without_it_assembles(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(finished_run, "load_base")
        stored = described(run)
    (run / "tasks.json").unlink()
    assert stored == described(run) and len(stored) == 8


@pytest.mark.parametrize(
    "override",
    ["task.tagging.max_length=9", "task.0.prefix=q", "task.pair.head_type=linear", "task.qa.overlap=1"],
)
def test_an_override_does_what_it_does_to_a_run_without_it(run, override):
    usual, overridden = described(run), described(run, override)
    assert (overridden == usual) == ("head_type" in override)  # a head stays what it was trained as
    (run / "tasks.json").unlink()
    assert overridden == described(run, override)


def test_editing_the_experiment_to_train_again_changes_no_answer(run):
    before = list(api.load_run(run).predict(TEXTS, "multilabel"))
    file = run / "experiment.toml"
    file.write_text(file.read_text().replace('name = "multilabel"', 'name = "multilabel"\nprefix = "z z "'))
    assert list(api.load_run(run).predict(TEXTS, "multilabel")) == before
    assert list(api.load_run(run, ["task.tagging.prefix=q"]).predict(TEXTS, "multilabel")) == before
    assert list(api.load_run(run, ['task.multilabel.prefix="z z "']).predict(TEXTS, "multilabel")) != before


def test_a_model_with_other_labels_is_refused(run):
    heads = json.loads((file := run / "model" / "heads.json").read_text())
    heads["heads"]["multilabel"]["labels"].reverse()
    file.write_text(json.dumps(heads))
    with pytest.raises(api.InputError, match="not the model that task 'multilabel' was trained with"):
        list(api.load_run(run).predict(TEXTS, "multilabel"))

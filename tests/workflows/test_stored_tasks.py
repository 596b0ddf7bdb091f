"""A run reads and answers each task by one stored description, its entry in tasks.json."""

import json
import shutil
import tomllib

import pytest
import tomli_w
from toy_kinds import quick_run, write_tasks

from wcacl_fast import api
from wcacl_fast.config.file import keys_set_by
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


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(
    ("override", "name", "keys"),
    [
        ("task.tagging.max_length=9", "tagging", {"max_length": 9}),
        ("task.0.prefix=q", "classification", {"prefix": "q"}),
        ("task.pair.head_type=linear", "pair", {}),  # a head stays what it was trained as
        ("predict.precision=fp32", "pair", {}),
    ],
)
def test_an_override_changes_its_key_alone(run, is_stored, override, name, keys):
    expected = described(run)
    expected[name] = expected[name][0].replace(**keys), *expected[name][1:]
    if not is_stored:
        (run / "tasks.json").unlink()
    found = described(run, override)
    assert found == expected and list(found) == list(expected)


@pytest.mark.parametrize("is_stored", [True, False])
def test_the_models_length_is_for_every_task_that_has_no_other(tmp_path, caplog, is_stored):
    """The recipe writes the model's length into a task, and a `qa` task gets that of its kind."""
    lengths = {"classification": 24, "regression": 20, "ranking": 20, "qa": 384}
    tasks = [
        task | {"max_length": lengths[name]} if (name := task["name"]) in lengths else task
        for task in write_tasks(tmp_path)
    ]
    run = quick_run(tmp_path, tasks, max_position_embeddings=512)
    if not is_stored:
        (run / "tasks.json").unlink()
    caplog.clear()
    found = described(run, "task.ranking.max_length=10", "model.max_length=12")
    expected = dict.fromkeys(found, 12) | {"regression": 20, "ranking": 10}
    assert {name: config.max_length for name, (config, *_) in found.items()} == expected
    [warning] = caplog.messages
    assert "--set task.regression.max_length=12" in warning


def edit(run, change):
    table = tomllib.loads((file := run / "experiment.toml").read_text())
    change(table["task"])
    file.write_text(tomli_w.dumps(table))


@pytest.mark.parametrize("overrides", [[], ["model.max_length=24"], ["task.tagging.max_length=24"]])
@pytest.mark.parametrize(
    "change",
    [
        lambda tasks: tasks[0].update(prefix="z z ", max_length=8),
        lambda tasks: tasks[0].update(name="renamed"),
        lambda tasks: tasks.append(tasks[0] | {"name": "added"}),
        lambda tasks: tasks.pop(0),
    ],
)
def test_editing_the_experiments_tasks_to_train_again_changes_none_of_the_runs(run, change, overrides):
    before = described(run)
    edit(run, change)
    assert described(run, *overrides) == before
    assert list(api.load_run(run, overrides).evaluate()["tasks"]) == list(before)


def test_an_override_counts_though_the_experiment_was_edited_to_the_same(run):
    edit(run, lambda tasks: tasks[0].update(prefix="q"))
    assert described(run, "task.0.prefix=q")["classification"][0].prefix == "q"


def test_so_does_one_of_the_glue_table():
    experiment = api.Experiment.model_validate({"glue": {}, "task": [{"name": "own", "train": "own.csv"}]})
    overrides = ["glue.path=a", "task.0.prefix=b", "task.own.dev=c", "model.max_length=9", "task.old.test=d"]
    found = [keys_set_by(overrides, experiment, name) for name in ("RTE", "own", "old")]
    assert found == [{"path"}, {"prefix", "dev"}, {"test"}]


@pytest.mark.parametrize(
    ("old", "new"), [('"train"', '"trian"'), ('"held_out"', '"out"'), ('"labels"', '"x"')]
)
def test_a_faulty_description_is_refused(run, old, new):
    (file := run / "tasks.json").write_text(file.read_text().replace(old, new))
    with pytest.raises(api.InputError, match=r"tasks\.json has a faulty task"):
        api.load_run(run).evaluate()


def test_a_model_with_other_labels_is_refused(run):
    heads = json.loads((file := run / "model" / "heads.json").read_text())
    heads["heads"]["multilabel"]["labels"].reverse()
    file.write_text(json.dumps(heads))
    with pytest.raises(api.InputError, match="not the model that task 'multilabel' was trained with"):
        list(api.load_run(run).predict(TEXTS, "multilabel"))

"""A new task on a finished run; and whole runs with SAN heads, adapters and int8."""

import json
import random
import shutil

import onnxruntime
import pytest
import tomli_w
import torch
from toy_kinds import nearly
from toy_run import assert_same_run, planned, results, signal_after, train, wcacl, weights, write_experiment

from wcacl_fast import api
from wcacl_fast.run.checkpoints import Checkpoint

LEARNING = {"steps": 80, "optimizer": "adamw", "epochs": 1}
TEXTS = ["a b c", "d e f e", "j k", "m n o o"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    toy = write_experiment(
        folder, ("colours", "moods", "early"), train=LEARNING, sampler={"strategy": "uniform"}
    )
    train(toy, folder / "run")
    return folder / "run"


def on_top(old, folder, tasks=("tones",), model=(), **keys):
    model = {"encoder": str(old), **dict(model)}
    return write_experiment(
        folder, tasks, model=model, train=LEARNING | keys, sampler={"strategy": "uniform"}
    )


def answers(run, task):
    rows = [("?", "a 1 b"), ("?", "c c 3")] if task == "early" else TEXTS
    return list(api.load_run(run).predict(rows, task))


@pytest.mark.parametrize("adapter", ["lora", "pals"])
def test_a_frozen_run_learns_the_new_tasks_and_keeps_the_old(old, tmp_path, adapter):
    model = {"frozen": True, "adapter": adapter, "pal_heads": 2}
    found = train(
        on_top(old, tmp_path, ("tones", "late"), model, head_lr_factor=5.0), new := tmp_path / "run"
    )
    assert found["tasks"]["tones"]["score"] > 90 and "earlier" not in found
    for task in ("colours", "moods", "early"):
        assert answers(new, task) == nearly(answers(old, task))
    before, after = weights(old), weights(new)
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)

    scores = {name: task["score"] for name, task in api.load_run(new).evaluate()["tasks"].items()}
    assert scores == nearly(
        {name: task["score"] for run in (new, old) for name, task in results(run)["tasks"].items()}
    )
    [checkpoint] = (new / "checkpoints").iterdir()
    stored = [name.partition("/")[2] for name in Checkpoint(checkpoint)._file.keys()]  # noqa: SIM118
    assert all(name.startswith(("adapters.", "heads.types.")) for name in stored)


def test_tasks_are_handed_on_through_several_runs_and_exported(old, tmp_path):
    model = {"frozen": True, "adapter": "lora"}
    train(on_top(old, tmp_path / "second", model=model), second := tmp_path / "second" / "run")
    train(
        on_top(second, tmp_path / "third", ("shares",), model, steps=5), third := tmp_path / "third" / "run"
    )
    run = api.load_run(third)
    together = list(run.predict(TEXTS, ["moods", "tones", "shares"]))
    assert [row["tones"] for row in together] == nearly(answers(second, "tones"))
    assert [row["moods"] for row in together] == nearly(answers(old, "moods"))
    assert [row["shares"] for row in together] == nearly(list(run.predict(TEXTS)))

    run.export(tmp_path / "all.onnx", format="onnx")  # an export is compared with its run before it is kept
    assert len(onnxruntime.InferenceSession(tmp_path / "all.onnx").get_outputs()) == 5
    for task in ("tones", "moods"):
        run.export(tmp_path / task, task)


def test_without_frozen_the_harm_is_shown_or_said_to_be_unknown(old, tmp_path, capsys):
    shutil.copytree(old, copy := tmp_path / "copy")
    settings = copy / "tasks.json"
    settings.write_text(settings.read_text().replace("moods-dev.csv", "gone.csv"))
    found = train(on_top(copy, tmp_path, lr=0.03), tmp_path / "run")
    shown, said = capsys.readouterr()
    assert found["earlier"].keys() == {"colours", "early"}
    colours = found["earlier"]["colours"]
    assert colours["before"] == results(old)["tasks"]["colours"]["score"] > colours["after"] + 1
    assert api.load_run(tmp_path / "run").evaluate("colours")["average"] == colours["after"]
    assert "'colours' fell from" in said and "may harm the earlier task 'moods'" in said and "before" in shown


@pytest.mark.parametrize(
    ("tasks", "frozen"), [(("tones",), True), (("colours", "moods", "early", "tones"), False)]
)
def test_the_recipe_freezes_unless_the_old_tasks_are_listed_again(old, tmp_path, tasks, frozen):
    train(on_top(old, tmp_path, tasks, recipe="auto", steps=2), tmp_path / "run")
    model = api.load_experiment(tmp_path / "run" / "experiment.toml").model
    assert (model.frozen, model.adapter) == (frozen, "lora" if frozen else None)


def with_pairs(folder, **tables):
    """Whether the second text holds an x: the first is noise that would mislead a model which mixed them
    up."""
    rng, toy = random.Random(0), write_experiment(folder, ("moods",), **tables)
    rows = [[" ".join(rng.choices("abcx", k=4)) for _ in "12"] for _ in range(300)]
    (folder / "pairs.csv").write_text("one,two,label\n" + "".join(f"{a},{b},{'x' in b}\n" for a, b in rows))
    pairs = {"name": "pairs", "train": "pairs.csv", "text": ["one", "two"], "head_type": "san"}
    borrower = {"name": "borrower", "train": "pairs.csv", "text": ["one", "two"], "head": "pairs"}
    experiment = api.load_experiment(toy).model_dump(exclude_unset=True)
    toy.write_text(tomli_w.dumps(experiment | {"task": [*experiment["task"], pairs, borrower]}))
    return toy


@pytest.mark.parametrize(
    "keys",
    [
        ["model.adapter=pals", "model.pal_heads=2"],
        ["model.adapter=lora", "train.precision=int8"],
        ["train.precision=int16", "train.activation_checkpointing=true"],
    ],
    ids=str,
)
def test_a_run_with_san_heads_learns_resumes_and_exports(tmp_path, keys):
    toy = with_pairs(tmp_path, train=LEARNING, sampler={"strategy": "uniform"})
    assert train(toy, tmp_path / "whole", *keys)["worst"] > 90
    with signal_after(7):
        assert wcacl("train", toy, "--out", tmp_path / "stopped", *(f"--set={key}" for key in keys))
    train(toy, tmp_path / "stopped", *keys, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")

    run = api.load_run(tmp_path / "whole")
    for task in ("pairs", "borrower"):
        rows = run.predict([("a b a c", "b x a a"), ("x x a b", "a b c c")], task)
        assert [row["prediction"] for row in rows] == ["True", "False"]
    run.export(tmp_path / "all.onnx", format="onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "all.onnx").get_modelmeta().custom_metadata_map
    assert metadata["format"] == "2" and json.loads(metadata["tasks"])["borrower"]["second_text_first"]
    with pytest.raises(api.InputError, match="--format onnx"):
        run.export(tmp_path / "stock", "pairs")


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("bert", ["task.moods.head_type=san"], "classifies pairs"),
        ("bert", ["model.adapter=lora", "train.share_rows=true"], "encoder of its own"),
        ("bert", ["model.adapter=pals", "model.pal_width=13"], "multiple of model.pal_heads"),
        ("albert", ["model.adapter=lora"], "without padding"),
        ("albert", ["train.precision=int8"], "without padding"),
        ("albert", ["train.precision=int16"], '"int16", which needs an encoder that runs without padding'),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, capsys, family, keys, reason):
    toy = write_experiment(tmp_path, ("moods",), family)
    assert wcacl("train", toy, "--out", tmp_path / "run", *(f"--set={key}" for key in keys)) == 2
    assert reason in capsys.readouterr().err and not (tmp_path / "run" / "metrics.jsonl").exists()


def test_a_new_qa_task_starts_from_the_trained_head(old, tmp_path):
    keys = {"frozen": True, "adapter": "lora"}
    train(toy := on_top(old, tmp_path, ("late",), keys), tmp_path / "run", "train.steps=0")
    assert list(api.load_run(tmp_path / "run").predict([("?", "a 1 b"), ("?", "c c 3")], "late")) == nearly(
        answers(old, "early")
    )
    assert wcacl("transfer", old, toy, "--set", "transfer.fractions=[0]", "--out", tmp_path / "moved") == 0


def test_the_recipe_does_not_freeze_while_it_trains_a_shared_qa_head(old, tmp_path):
    train(on_top(old, tmp_path, ("late",), recipe="auto", steps=1), tmp_path / "run", "task.late.head=qa")
    assert not api.load_experiment(tmp_path / "run" / "experiment.toml").model.frozen


def test_a_preset_trains_a_copy_of_the_head_that_it_borrows(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 5})
    for name in ("moods-train.csv", "moods-dev.csv", toy):
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(
            text.replace("sad", "0").replace("glad", "1").replace('"moods"', '"SST-2"')
        )
    train(toy, old := tmp_path / "old")
    for name, rows in (("train.csv", range(40)), ("test.csv", range(40, 50))):
        (tmp_path / name).write_text("".join(f"{1 + n % 2},{'xy'[n % 2]} {n:b}\n" for n in rows))
    task = {"name": "yelp", "preset": "yelp", "path": str(tmp_path)}
    toy.write_text(tomli_w.dumps({"model": {"encoder": str(old)}, "task": [task]}))

    def chances(run, task, label):
        return [row["probabilities"][label] for row in answers(run, task)]

    train(toy, tmp_path / "copied", "train.steps=0", "train.calibrate=false")
    assert chances(tmp_path / "copied", "yelp", "2") == nearly(chances(old, "SST-2", "1"))
    train(toy, new := tmp_path / "new", "train.steps=5", "train.calibrate=false")
    assert chances(new, "SST-2", "1") == nearly(chances(old, "SST-2", "1")) != chances(new, "yelp", "2")
    train(new / "experiment.toml", tmp_path / "again")
    assert_same_run(new, tmp_path / "again")


def test_an_inherited_task_takes_overrides(old, tmp_path):
    train(on_top(old, tmp_path, model={"frozen": True}, steps=1), tmp_path / "run")
    run = api.load_run(tmp_path / "run", ["task.moods.text=body"])
    assert list(run.predict([{"body": text} for text in TEXTS], "moods")) == nearly(answers(old, "moods"))


@pytest.mark.parametrize("adapter", ["lora", "pals"])
def test_adapters_answer_in_fewer_bits(old, tmp_path, adapter):
    train(on_top(old, tmp_path, model={"adapter": adapter, "pal_heads": 2}, steps=8), tmp_path / "run")
    exact, *others = (
        [
            row["probabilities"]["sad"]
            for row in api.load_run(tmp_path / "run", [f"predict.precision={own}"]).predict(TEXTS)
        ]
        for own in ("fp32", "bf16", "int8")
    )
    assert all(own != exact and own == pytest.approx(exact, abs=0.03) for own in others)


def test_experts_on_a_run_keep_its_head_and_hand_on_no_task(old, tmp_path, capsys):
    toy = write_experiment(
        tmp_path,
        ("early", "late"),
        model={"encoder": str(old), "frozen": True, "adapter": "lora"},
        meta={"steps": 1},
    )
    toy.write_text(toy.read_text().replace('name = "early"', 'name = "again"'))
    found = train(
        toy, tmp_path / "experts", f"task.again.dev={old.with_name('early-dev.json')}", command="experts"
    )
    assert found["systems"]["base"]["tasks"]["again"]["score"] == results(old)["tasks"]["early"]["score"]
    assert list(api.load_run(tmp_path / "experts").evaluate()["tasks"]) == ["again", "late"]
    shutil.copytree(old / "model", tmp_path / "bare")
    for source, words in [("experts", "their base alone"), ("bare", "will not answer their tasks")]:
        train(on_top(tmp_path / source, tmp_path / f"on-{source}", steps=1), tmp_path / f"from-{source}")
        assert words in capsys.readouterr().err


def test_the_recipe_adds_no_adapter_that_shared_rows_exclude(old, tmp_path):
    model = planned(on_top(old, tmp_path, recipe="auto", share_rows=True)).settings.model
    assert (model.frozen, model.adapter) == (True, None)

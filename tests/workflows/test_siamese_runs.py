"""Runs whose heads read the texts of a pair apart, and when the recipe chooses them."""

import random

import numpy as np
import onnxruntime
import pytest
import tomli_w
from toy_run import PAIR, assert_same_run, planned, signal_after, train, wcacl, write_pairs

from wcacl_fast import api
from wcacl_fast.plan import effort
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.tasks.sharing import shared_rows
from wcacl_fast.workflows.export.int8 import quantise
from wcacl_fast.workflows.export.probe import Probe
from wcacl_fast.workflows.finished_run import FinishedRun

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = """apple river engine doctor winter guitar mountain pencil soldier kitchen tiger planet bottle lawyer
forest camera island butter ladder church rabbit silver ticket desert window hammer cotton thunder"""
ROWS = [("a b c", "c a b"), ("a b c", "x y z y"), ("x z", "b a a"), ("y", "")]


@pytest.fixture
def toy(tmp_path):
    return write_pairs(tmp_path)


@pytest.mark.parametrize(
    ("key", "aligned"),
    [
        ("train.share_rows=true", 0),
        ("train.share_rows=true", 1),
        ("model.adapter=lora", 0),
        ("train.fit_heads=true", 1),
    ],
)
def test_it_learns_resumes_answers_and_exports(toy, tmp_path, key, aligned):
    """`aligned` counts the heads of that type."""
    toy.write_text(toy.read_text().replace('"siamese"', '"aligned"', aligned))
    assert train(toy, tmp_path / "whole", key)["worst"] > 90
    with signal_after(7):
        assert wcacl("train", toy, "--out", tmp_path / "stopped", "--set", key)
    train(toy, tmp_path / "stopped", key, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")

    run, names = api.load_run(tmp_path / "whole"), ["joint", "alike", "late"]
    together = list(run.predict(ROWS, names))
    assert [row["alike"]["prediction"] for row in together[:3]] == ["True", "False", "False"]
    assert [row["late"]["prediction"] for row in together[:3]] == ["False", "True", "False"]
    for name in names:
        alone = [next(iter(run.predict([row], name)))["probabilities"] for row in ROWS]
        assert [pytest.approx(row[name]["probabilities"], abs=1e-5) for row in together] == alone

    exported = names if "share_rows" in key else ["alike"]  # each adapter would be traced by itself
    run.export(tmp_path / "all.onnx", exported, format="onnx")  # which compares its logits with the run's
    quantise(tmp_path / "all.onnx", tmp_path / "int8.onnx")
    finished = FinishedRun(tmp_path / "whole")
    inputs = {name: rows.numpy() for name, rows in Probe(finished, finished.tasks(exported)).inputs.items()}
    whole, small = (
        np.array(onnxruntime.InferenceSession(tmp_path / name).run(None, inputs))
        for name in ("all.onnx", "int8.onnx")
    )
    assert whole.shape == (len(exported), 3, 2) and abs(small - whole).mean() < 0.05 * abs(whole).mean()
    products = (tmp_path / "int8.onnx").read_bytes().count(b"MatMulIntegerToFloat")
    assert products >= 6 * (1 + (len(exported) > 1))  # also where two passes share the weights


@pytest.mark.parametrize("shuffles", [False, True])
def test_only_an_aligned_head_tells_from_few_rows_whether_a_text_adds_a_word(tmp_path, shuffles):
    """With `shuffles`, the labels say nothing."""
    rng, words, rows = random.Random(0), WORDS.split(), []
    for number in range(500):
        *first, absent = rng.sample(words, rng.randint(5, 14))
        second = [*rng.sample(first, rng.randint(2, 4)), *[absent] * (number % 2)]
        rng.shuffle(second)
        rows.append(f"{' '.join(first)},{' '.join(second)},{rng.randrange(2) if shuffles else number % 2}\n")
    for split, own in {"train": rows[:100], "dev": rows[100:]}.items():
        (tmp_path / f"{split}.csv").write_text("one,two,label\n" + "".join(own))
    files = {"train": "train.csv", "dev": "dev.csv", "text": ["one", "two"]}
    tasks = [files | {"name": name, "head_type": name} for name in ("siamese", "aligned")]
    experiment = {
        "model": {"encoder": MINILM},
        "train": {"recipe": "paper", "fit_heads": True, "steps": 0},
        "task": tasks,
    }
    (tmp_path / "words.toml").write_text(tomli_w.dumps(experiment))
    siamese, aligned = (
        own["score"] for own in train(tmp_path / "words.toml", tmp_path / "run")["tasks"].values()
    )
    assert 42 < aligned < 58 if shuffles else aligned > 90 > 80 > siamese


def test_siamese_and_aligned_heads_share_rows_but_not_with_a_linear_one(toy):
    plan = planned(toy, "task.late.head_type=aligned")
    assert list(shared_rows(plan.tasks)) == [0, 1]


def test_what_cannot_work_is_refused(toy, tmp_path, capsys):
    assert wcacl("check", toy, "--set", "task.alike.text=one") == 2
    assert "compares two texts" in capsys.readouterr().err
    train(toy, tmp_path / "run", "train.steps=1", "model.pooling=first")
    with pytest.raises(api.InputError, match="--format onnx"):
        api.load_run(tmp_path / "run").export(tmp_path / "stock", "alike")


def test_the_recipe_takes_it_for_few_pairs_on_a_sentence_encoder(toy, monkeypatch):
    tasks = [
        PAIR | {"name": "few", "label": "alike"},
        PAIR | {"name": "told", "label": "alike", "head_type": "linear"},
        PAIR | {"name": "single", "label": "late", "text": "two"},
    ]
    toy.write_text(tomli_w.dumps({"model": {"encoder": MINILM}, "train": {"recipe": "auto"}, "task": tasks}))

    def chosen(*keys):
        plan = planned(toy, *keys)
        assert [task.config for task in plan.tasks] == plan.settings.task
        own, types = plan.settings.train, [task.head_type for task in plan.settings.task]
        solved = {task.name for task in heads_to_solve(plan.tasks, plan.base)}
        assert own.fit_heads and "single" in solved and ("few" in solved) == ("aligned" in types)
        return [*types, own.lr, own.head_lr_factor]

    assert chosen() == ["aligned", "linear", None, 2e-4, 10]
    assert chosen("task.told.head_type=siamese") == ["aligned", "siamese", None, 5e-5, 40]
    assert chosen(f"model.encoder={toy.parent / 'encoder'}")[0] is None
    assert chosen("model.pretrained=false")[0] is None
    monkeypatch.setattr(effort, "ROWS_TO_TEACH_A_TASK", 200)
    assert chosen()[0] is None

"""A task of every kind, and barely trained runs whose answers differ from row to row."""

import json
import random

import pytest
import tomli_w
from toy_data import question, squad
from toy_models import random_model, save
from toy_run import PAPER, planned, write_encoder

from wcacl_fast.fitting import fit_into
from wcacl_fast.run.folder import Run
from wcacl_fast.training.ranks import single


def write_tasks(folder):
    """One of each kind, all decided by which of x, y and z a text holds."""
    rng, rows = random.Random(0), []
    for number in range(200):
        words = [*rng.choices("abcdef", k=3), "x" if number % 2 else "y", *["z"] * rng.randint(0, 1)]
        rng.shuffle(words)
        rows.append(
            {
                "text": " ".join(words),
                "words": words,
                "query": number // 2,
                "classification": "x" in words,
                "ranking": number % 2,
                "regression": 5000 + 1000 * ("z" in words),
                "multilabel": sorted(set(words) & set("xyz")),
                "tagging": ["B-" + word if word in "xyz" else "O" for word in words],
            }
        )
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    asked = [(row["text"], question("?", ("x", row["text"].index("x")))) for row in rows[1::2]]
    (folder / "qa.json").write_text(squad(*asked))
    tasks = [
        {"kind": "classification", "class_weights": "balanced"},
        {"kind": "regression"},
        {"kind": "multilabel"},
        {"kind": "tagging", "text": "words"},
        {"kind": "ranking", "group": "query", "head": "classification", "label_map": {"0": False, "1": True}},
        {"kind": "qa", "train": "qa.json"},
    ]
    return [{"name": t["kind"], "label": t["kind"], "train": "rows.jsonl"} | t for t in tasks]


def write_robust_experiment(folder):
    """Long enough to learn them all."""
    train = {"steps": 300, "epochs": 1, "accumulation": 6, "optimizer": "adamw", "lr": 5e-3}
    experiment = {
        "model": {"encoder": str(write_encoder(folder / "encoder")), "max_length": 16, "dropout": 0.0},
        "train": PAPER | train | {"precision": "fp32"},
        "sampler": {"strategy": "robust"},
        "task": write_tasks(folder),
    }
    (folder / "all.toml").write_text(tomli_w.dumps(experiment))
    return folder / "all.toml"


def assert_none_is_starved(results):
    """Each is learnt, on at least half of an even share of the batches."""
    tasks = results["tasks"]
    assert len(tasks) == 6 and results["worst"] > 85, tasks
    assert min(task["share"] for task in tasks.values()) > 0.5 / len(tasks), tasks


def quick_run(folder, tasks, family="bert", tokenizer=None, pooling="first", **settings):
    encoder = save(random_model(family, num_hidden_layers=1, **settings), folder / "encoder")
    if tokenizer:
        tokenizer.save_pretrained(encoder)
    experiment = {
        "model": {"encoder": encoder, "max_length": 24, "pooling": pooling},
        "train": PAPER | {"steps": 2, "epochs": 1, "lr": 0.02, "precision": "fp32", "eval_rows": 4},
        "sampler": {"strategy": "uniform"},
        "task": tasks,
    }
    (folder / "quick.toml").write_text(tomli_w.dumps(experiment))
    fit_into(Run(folder / "run"), planned(folder / "quick.toml"), single())
    return folder / "run"


def nearly(value):
    """JSON data whose numbers may differ by rounding."""
    if isinstance(value, dict):
        return {key: nearly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [nearly(item) for item in value]
    return pytest.approx(value, rel=1e-5, abs=1e-5) if isinstance(value, float) else value

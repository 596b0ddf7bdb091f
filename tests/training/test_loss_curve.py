"""`wcacl train` logs the losses that stock `transformers` and torch.optim give on the same batches."""

import csv
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from toy_run import lines, train, write_experiment
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from wcacl_fast.batching.order import BatchOrder

STEPS, ROWS, BATCH, ACCUMULATION, LR, DECAY, SEED = 240, 203, 8, 2, 2e-3, 0.1, 3
TOLERANCE = 1e-3  # of any step's loss
SETTINGS = {
    "steps": STEPS,
    "batch_size": BATCH,
    "accumulation": ACCUMULATION,
    "optimizer": "adamw",
    "lr": LR,
    "weight_decay": DECAY,
    "log_every": 1,
    "eval_every": 0,
}


def write_pairs(path):
    """The label is the second text's commonest letter. The first text only distracts."""
    rng = random.Random(0)
    pairs = [[rng.choices("abc", k=rng.randint(1, 12)) for _ in range(2)] for _ in range(ROWS)]
    rows = [
        f"{' '.join(first)},{' '.join(second)},{max('abc', key=second.count)}\n" for first, second in pairs
    ]
    path.write_text("first,second,label\n" + "".join(rows))
    return str(path)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    toy = write_experiment(
        folder, (), train=SETTINGS, model={"dropout": 0.0}, sampler={"strategy": "uniform"}
    )
    table = write_pairs(folder / "pairs.csv")
    task = f'[[task]]\nname = "pairs"\ntrain = "{table}"\ndev = "{table}"\ntext = ["first", "second"]\n'
    toy.write_text(f"seed = {SEED}\n" + toy.read_text().replace("task = []\n", "") + task)
    return toy


def our_curve(toy, out, *overrides):
    train(toy, out, *overrides)
    return np.array([line["loss"] for line in lines(out)])


def stock_model(folder):
    """With the encoder, and the head, that a run starts from."""
    labels = json.loads((folder / "heads.json").read_text())["heads"]["pairs"]["labels"]
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=len(labels))
    heads = load_file(folder / "heads.safetensors")
    model.classifier.load_state_dict({part: heads[f"heads.pairs.{part}"] for part in ("weight", "bias")})
    return model.eval(), labels  # for no dropout


@pytest.fixture(scope="module")
def stock_curve(toy):
    train(toy, toy.parent / "start", "train.steps=0")
    model, labels = stock_model(toy.parent / "start" / "model")
    tokenizer = AutoTokenizer.from_pretrained(toy.parent / "encoder")
    _, *rows = csv.reader((toy.parent / "pairs.csv").read_text().splitlines())
    matrices, vectors = ([p for p in model.parameters() if p.dim() == rank] for rank in (2, 1))
    groups = [{"params": matrices, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}]
    optimizer, rising = torch.optim.AdamW(groups, LR, eps=1e-6), STEPS // 10
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / rising, (STEPS - step) / (STEPS - rising))
    )
    order, curve = BatchOrder(SEED, 0, ROWS, BATCH), np.zeros(STEPS)
    for step in range(STEPS):
        for number in range(step * ACCUMULATION, (step + 1) * ACCUMULATION):
            first, second, names = map(list, zip(*(rows[row] for row in order[number]), strict=True))
            inputs = tokenizer(first, second, padding=True, return_tensors="pt")
            loss = model(**inputs, labels=torch.tensor(list(map(labels.index, names)))).loss / ACCUMULATION
            loss.backward()
            curve[step] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return curve


def test_every_step_has_the_loss_of_stock_transformers(toy, stock_curve, tmp_path):
    assert stock_curve[-20:].mean() < stock_curve[:20].mean() / 3
    np.testing.assert_allclose(our_curve(toy, tmp_path), stock_curve, rtol=0, atol=TOLERANCE)


def test_a_tenth_less_weight_decay_would_show(toy, stock_curve, tmp_path):
    slipped = our_curve(toy, tmp_path, f"train.weight_decay={0.9 * DECAY}")
    assert np.abs(slipped - stock_curve).max() > TOLERANCE

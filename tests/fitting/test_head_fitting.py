"""Heads that are fitted to the encoder before the first step."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression, Ridge
from toy_run import lines, planned, results, signal_after, train, wcacl, weights, write_columns, write_pairs

from wcacl_fast import clock
from wcacl_fast.config.file import load_experiment
from wcacl_fast.data.examples import Head
from wcacl_fast.fitting import heads as head_fitting
from wcacl_fast.fitting import linear
from wcacl_fast.hardware import Machine
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.training.ranks import single
from wcacl_fast.training.trainer import Trainer

ONLY_FITTED = ("train.fit_heads=true", "train.steps=0")


@pytest.fixture
def toy(tmp_path):
    return write_pairs(tmp_path)


def relabel(toy, label_of):
    """Replaces the column `alike`. `label_of` gets its value. Every six rows become a `query`."""
    table = toy.parent / "pairs.csv"
    header, *rows = (line.split(",") for line in table.read_text().splitlines())
    rows = [[*row[:2], label_of(row[2] == "True"), row[3], str(n // 6)] for n, row in enumerate(rows)]
    table.write_text("".join(",".join(row) + "\n" for row in [[*header, "query"], *rows]))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16", "int8"])
def test_the_fit_alone_learns_and_changes_nothing_else(toy, tmp_path, precision):
    unfitted = train(toy, tmp_path / "unfitted", "train.steps=0")["tasks"]
    fitted = train(toy, tmp_path / "fitted", *ONLY_FITTED, f"train.precision={precision}")["tasks"]
    for name in ("alike", "late"):
        assert unfitted[name]["score"] < 75 and fitted[name]["score"] > 90
    before, after = weights(tmp_path / "unfitted"), weights(tmp_path / "fitted")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) == 4 and all("alike" in name or "late" in name for name in changed)


@pytest.mark.parametrize(
    ("labels", "keys"),
    [
        (("1000", "5000.5"), ["kind=regression", "metric=pearson"]),
        (("a;b", "b;c"), ["kind=multilabel", "separator=;"]),
        (("0", "1"), ["kind=ranking", "group=query"]),
    ],
)
def test_every_kind_of_pair_is_fitted(toy, tmp_path, labels, keys):
    relabel(toy, labels.__getitem__)
    scores = train(toy, tmp_path / "run", *ONLY_FITTED, *(f"task.alike.{key}" for key in keys))
    assert scores["tasks"]["alike"]["score"] > 90


@pytest.mark.parametrize("kind", ["classification", "regression"])
def test_it_equals_scikit_learn(toy, monkeypatch, kind):
    relabel(toy, lambda alike: str(int(alike)))
    task, penalty = planned(toy, f"task.alike.kind={kind}").tasks[0], 0.3
    monkeypatch.setattr(linear, "_PENALTIES", (penalty,))
    targets, scales = task.train.targets[:, 0], np.linspace(0.5, 2, 20)
    features = np.random.default_rng(0).normal(3, 1, (len(targets), 20)) + 0.3 * targets[:, None]
    fit = linear.LinearFit(
        torch.tensor(features).float(), torch.tensor(scales).float(), task.train, task.head
    )
    weight, bias = fit.layer()
    ours = features @ weight.numpy().T + bias.numpy()
    if kind == "regression":
        expected = Ridge(penalty).fit(features * scales, targets).predict(features * scales)
    else:  # two rows of weights, each half of scikit-learn's one
        model = LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=10_000).fit(features * scales, targets)
        ours, expected = np.diff(ours), model.decision_function(features * scales)
    np.testing.assert_allclose(ours[:, 0], expected, atol=0.01)


def test_random_labels_are_not_learnt_by_heart_even_if_rows_repeat(toy):
    rng, table = random.Random(0), toy.parent / "pairs.csv"
    relabel(toy, lambda _: rng.choice("ab"))
    header, *rows = table.read_text().splitlines(keepends=True)
    table.write_text(header + "".join(rows * 3))
    task = planned(toy).tasks[0]
    seeds = linear.units_of(task.train)
    features = 0.01 * torch.randn(seeds.max() + 1, 500, generator=torch.Generator().manual_seed(0))[seeds]
    weight, bias = linear.LinearFit(features, torch.ones(500), task.train, task.head).layer()
    assert (features @ weight.T + bias).softmax(1).max() < 0.6


@pytest.mark.parametrize("rows_of_a_class", [[1], [2], [1, 1, 2, 4]])
def test_classes_with_a_row_or_two_are_learnt(toy, rows_of_a_class):
    task, generator = planned(toy).tasks[0], torch.Generator().manual_seed(0)
    classes = np.repeat(np.arange(40), np.resize(rows_of_a_class, 40))
    rows = task.train.take_rows(np.arange(len(classes)))
    rows = replace(rows, targets=np.c_[classes, 0 * classes].astype(np.float32))
    centres = torch.randn(40, 100, generator=generator)
    known, new = (each + torch.randn(each.shape, generator=generator) for each in (centres[classes], centres))
    head = Head("many", "classification", tuple(map(str, range(40))))
    weight, bias = linear.LinearFit(known, torch.full((100,), 200**-0.5), rows, head).layer()
    assert ((new @ weight.T + bias).argmax(1) == torch.arange(40)).float().mean() > 0.8


def test_a_trained_head_is_kept(toy, tmp_path):
    train(toy, tmp_path / "first", "train.steps=3")
    train(toy, tmp_path / "second", *ONLY_FITTED, f"model.encoder={tmp_path / 'first'}")
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), rtol=0, atol=0)


def test_a_new_head_is_fitted_beside_those_of_an_earlier_run(toy, tmp_path):
    train(toy, tmp_path / "first", "train.steps=1")
    toy.write_text(toy.read_text().replace('name = "alike"', 'name = "new"'))
    keys = f"model.encoder={tmp_path / 'first'}", "task.new.head_type=aligned"
    assert train(toy, tmp_path / "second", *ONLY_FITTED, *keys)["tasks"]["new"]["score"] > 90


def test_the_fit_sees_the_encoder_in_the_precision_of_training(toy):
    exact, rounded = (
        head_fitting.solve_heads(planned(toy, *ONLY_FITTED, f"train.precision={own}"), single()).solutions
        for own in ("fp32", "int16")
    )
    assert not any(exact[head].layer["weight"].equal(rounded[head].layer["weight"]) for head in exact)


def test_one_row_is_enough(toy, tmp_path):
    train(toy, tmp_path / "run", *ONLY_FITTED, "task.alike.max_rows=1")
    assert all(value.isfinite().all() for value in weights(tmp_path / "run").values())


def test_with_an_adapter_on_a_frozen_encoder(toy, tmp_path):
    scores = train(toy, tmp_path / "run", *ONLY_FITTED, "model.frozen=true", "model.adapter=lora")["tasks"]
    assert scores["alike"]["score"] > 90


def test_a_shared_head_is_fitted_to_its_largest_task_unless_one_has_its_own_loss(toy):
    own = planned(toy, "task.alike.max_rows=20", "task.late.head=alike")
    assert [task.name for task in heads_to_solve(own.tasks, own.base)] == ["late"]
    tasks = [replace(own.tasks[0], custom_loss=torch.sub), *own.tasks[1:]]
    assert not heads_to_solve(tasks, own.base)


def test_the_fitted_start_competes_for_the_best(toy, tmp_path):
    keys = "train.fit_heads=true", "train.steps=2", "train.lr=10", "train.keep_best=average"
    scores = train(toy, tmp_path / "run", *keys, "task.joint.head_type=siamese")
    assert scores["train"]["best_step"] == 0 and scores["worst"] > 90


def test_a_resumed_run_does_not_fit_again(toy, tmp_path, capsys):
    with signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "run", "--set", "train.fit_heads=true") == 143
    assert "Fitting" in capsys.readouterr().err
    train(toy, tmp_path / "run", "train.fit_heads=true", resume=True)
    assert "Fitting" not in capsys.readouterr().err


def test_few_minutes_afford_fewer_rows(toy, tmp_path, monkeypatch, capsys):
    own = planned(toy)
    flops = own.base.flops_per_token * sum(len(task.train.tokens) for task in own.tasks[:2])
    monkeypatch.setattr(Machine, "flops_in_an_hour", 60 * flops)
    train(toy, tmp_path / "run", *ONLY_FITTED, "train.minutes=1")
    assert f"'alike' on {-(-own.tasks[0].train.n_rows // 2)} rows" in capsys.readouterr().err


def test_it_is_done_once_and_counts_towards_the_minutes(toy, tmp_path, monkeypatch, capsys):
    solved, now = head_fitting._solved, [0]

    def slowly(*given):
        now[0] += 27
        return solved(*given)

    monkeypatch.setattr(head_fitting, "_solved", slowly)
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Trainer, "seconds_per_step", lambda *_: 2.0)
    toy.write_text(toy.read_text().replace("steps = 60", "minutes = 1"))
    train(toy, tmp_path / "run", "train.fit_heads=true")
    assert load_experiment(tmp_path / "run" / "experiment.toml").train.plans[0] == [0, 3]
    assert results(tmp_path / "run")["train"]["seconds"] == pytest.approx(54, abs=1)
    assert "takes 54 of the 60 seconds" in capsys.readouterr().err


def test_heads_on_single_texts_start_at_the_frozen_score(tmp_path):
    toy = write_columns(tmp_path, duplicates=False, steps=0)
    assert train(toy, tmp_path / "unfitted")["average"] < 60
    assert train(toy, tmp_path / "fitted", *ONLY_FITTED)["worst"] > 90


def test_training_can_start_from_a_head_on_features_that_hardly_differ(tmp_path, monkeypatch):
    toy, file = write_columns(tmp_path, duplicates=False, steps=3), tmp_path / "encoder/model.safetensors"
    encoder = load_file(file)
    encoder["encoder.layer.1.output.LayerNorm.bias"] += 5
    save_file(encoder, file, {"format": "pt"})
    keys = "train.fit_heads=true", "model.dropout=0.1", "train.log_every=3", "train.lr=1e-10"

    def loss_of(name):
        train(toy, tmp_path / name, *keys)
        return lines(tmp_path / name)[0]["loss"]

    assert loss_of("scaled") < 1.5
    assert results(tmp_path / "scaled")["tasks"]["colour"]["score"] > 90
    assert train(toy, tmp_path / "without dropout", *keys, "model.dropout=0")["worst"] > 90
    assert train(toy, tmp_path / "without steps", *keys, "train.steps=0")["worst"] > 90
    monkeypatch.setattr(head_fitting, "_fit_to_train", lambda weight, bias, *_: (weight, bias))
    assert loss_of("as solved") > 10

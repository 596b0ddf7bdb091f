from math import inf, log, sqrt

import numpy as np
import pytest
import torch
from toy_data import LETTERS, load, load_task, table

from wcacl_fast.config import TaskConfig
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.objectives import OBJECTIVES
from wcacl_fast.scoring.measuring import measure


def regression(folder, labels):
    rows = "text;label\n" + "".join(f"a;{label}\n" for label in labels)
    return load(folder, rows, rows, kind="regression")


def test_every_kind_has_a_reader():
    assert OBJECTIVES.keys() == {kind.head_kind for kind in KINDS.values()}


def test_cross_entropy_ignores_the_columns_of_wider_heads():
    logits = torch.tensor([[0, log(3), -inf], [5, -inf, -inf]], requires_grad=True)
    losses = OBJECTIVES["classification"].losses(logits, torch.tensor([[1.0, 0], [0, 0]]), None)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-log(3 / 4), 0])
    assert logits.grad.flatten().tolist() == pytest.approx([1 / 4, -1 / 4, 0, 0, 0, 0])


def test_squared_errors_do_not_broadcast():
    logits = torch.tensor([[1, -inf], [4, -inf]], requires_grad=True)
    losses = OBJECTIVES["regression"].losses(logits, torch.tensor([[3.0], [1.0]]), None)
    losses.sum().backward()
    assert (losses.tolist(), logits.grad.tolist()) == ([4, 9], [[-4, 0], [6, 0]])


def test_classification_by_hand(tmp_path):
    task = load(tmp_path, table("0111"), table("11100"))
    dev, kind = task.dev["dev"], task.kind
    logits = log(3) * np.eye(2, dtype=np.float32)[[1, 1, 0, 0, 1]]  # 2 hits, 1 miss, 1 false alarm
    assert kind.metrics(logits, dev, ["f1", "matthews"]) == pytest.approx(
        {"f1": 200 / 3, "matthews": 100 / 6}
    )
    result = measure(task, {"dev": logits}, task.dev)
    assert result["metrics"] == pytest.approx({"accuracy": 60, "macro_f1": (200 / 3 + 50) / 2})
    assert result["score"] == pytest.approx((60 + 175 / 3) / 2)
    assert kind.metrics(np.zeros((5, 2)), dev, ["f1", "matthews"]) == {"f1": 0, "matthews": 0}
    assert kind.predictions(logits, dev)[0] == {
        "prediction": "1",
        "probabilities": pytest.approx({"0": 0.25, "1": 0.75}),
    }
    assert kind.prior_loss(task.train) == pytest.approx(-log(1 / 4) / 4 - 3 * log(3 / 4) / 4)


def test_regression_by_hand(tmp_path):
    task = regression(tmp_path, [1, 2, 3])
    logits = np.array([[0], [4], [1]], dtype=np.float32)
    assert task.head.labels == ("label",)
    metrics = measure(task, {"dev": logits}, task.dev)["metrics"]
    assert metrics == pytest.approx({"pearson": 100 / sqrt(2 * 26 / 3), "spearman": 50})
    assert measure(task, {"dev": np.ones((3, 1))}, task.dev)["metrics"] == {"pearson": 0, "spearman": 0}
    assert measure(task, {"dev": logits[:1]}, {"dev": task.dev["dev"].sample_rows(1)})["score"] == 0
    assert task.kind.predictions(logits, task.train)[1] == {"prediction": pytest.approx(2 + 4 * sqrt(2 / 3))}
    assert task.kind.prior_loss(task.train) == pytest.approx(1)


@pytest.mark.parametrize("labels", [["1.125", " -0.5", "2e1", "-1"], ["1,125", "−0,5", "+20", "-1"]])
def test_decimal_points_or_commas(tmp_path, labels):
    assert regression(tmp_path, labels).train.extras["value"].tolist() == [1.125, -0.5, 20, -1]


@pytest.mark.parametrize("label", ["high", "inf", "1e30", "1_0", "5%", "1.234,5", "1,234"])
def test_anything_but_a_plain_number_is_refused(tmp_path, label):
    with pytest.raises(InputError, match=f"train.csv, line 3: .*'{label}'"):
        regression(tmp_path, ["1", label])


def test_a_column_cannot_mix_points_and_commas(tmp_path):
    with pytest.raises(InputError, match="line 2: the comma in '1,5' could mark decimals or thousands"):
        regression(tmp_path, ["1,5", "1.234"])


def test_the_unit_of_a_regression_changes_its_predictions_and_not_its_targets(tmp_path):
    small, large = (regression(tmp_path, values) for values in ([1, 2, 4], [1e9 + 1, 1e9 + 2, 1e9 + 4]))
    np.testing.assert_allclose(small.train.targets, large.train.targets, atol=1e-6)
    predictions = large.kind.predictions(large.train.targets, large.train)
    assert [row["prediction"] - 1e9 for row in predictions] == pytest.approx([1, 2, 4], abs=1e-5)
    later = load(tmp_path, table("79"), table("79"), kind="regression", heads={"toy": small.head})
    assert later.head == small.head
    assert regression(tmp_path, [0.1, 0.1, 0.1]).head.deviation == 1


def test_a_preset_is_standardised_only_on_request_and_one_s_own_task_unless_told_not_to(tmp_path):
    assert load(tmp_path, table("79"), table("79"), kind="regression", standardise=False).head.mean == 0
    for split in ("train", "dev"):
        (tmp_path / f"{split}.tsv").write_text("sentence1\tsentence2\tscore\na\tb\t1\nb\tc\t5\n")
    for standardise, targets in (None, [1, 5]), (True, [-1, 1]):
        config = TaskConfig(name="STS-B", preset="sts-b", path=str(tmp_path), standardise=standardise)
        task = load_task(config, LETTERS, 16, {})
        assert task.train.targets[:, 0].tolist() == targets
        answers = task.kind.predictions(task.train.targets, task.train)
        assert [row["prediction"] for row in answers] == [1, 5]


def test_a_chosen_metric_is_the_score_and_classes_are_scored_one_by_one(tmp_path):
    task = load(tmp_path, table("ny"), table("yyynn"), metric="f1", positive="y")
    result = measure(task, {"dev": np.eye(2)[[1, 1, 0, 1, 1]]}, task.dev)
    assert list(result["metrics"]) == ["accuracy", "macro_f1", "f1"]
    assert result["score"] == pytest.approx(400 / 7)
    assert result["classes"]["y"] == {"precision": 50, "recall": 200 / 3, "f1": 400 / 7, "examples": 3}
    assert result["classes"]["n"] == {"precision": 0, "recall": 0, "f1": 0, "examples": 2}


@pytest.mark.parametrize("weights", ["balanced", {"a": 3}])
def test_class_weights_keep_the_scale_of_the_loss(tmp_path, weights):
    task = load(tmp_path, table("abbb"), table("ab"), class_weights=weights)
    losses = OBJECTIVES[task.head.kind].losses(torch.zeros(4, 2), torch.tensor(task.train.targets), None)
    assert (losses / log(2)).tolist() == pytest.approx([2, 2 / 3, 2 / 3, 2 / 3])
    assert task.kind.prior_loss(task.train) == pytest.approx(log(2))

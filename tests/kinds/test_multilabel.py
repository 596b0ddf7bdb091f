import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, f1_score
from toy_data import load, table

from wcacl_fast.errors import InputError
from wcacl_fast.model.objectives import OBJECTIVES
from wcacl_fast.scoring.measuring import measure

SETS = [["c", "a"], [], ["b"], ["a"], ["a", "b", "c"]]
GOLD = np.array([[label in row for label in "abc"] for row in SETS], dtype=np.float32)
CSV = table(['"c, a, c"', "", "b", "a", '"a,b,c"'])


def multilabel(folder, content, **settings):
    return load(folder, content, content, kind="multilabel", **settings)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (CSV, {}),
        (table(map("|".join, SETS)), {"separator": "|"}),
        (table(f'"{row}"' for row in SETS), {}),
        ("\n".join(json.dumps({"text": "x", "label": row}) for row in SETS), {"suffix": ".jsonl"}),
        ("text,a,b,c\nx,1,0,TRUE\nx,0,,0\nx,0,1,0\nx,1,0,0\nx,1,1,1\n", {"label": ["c", "a", "b"]}),
    ],
)
def test_every_way_to_write_a_set(tmp_path, content, settings):
    task = multilabel(tmp_path, content, **settings)
    assert task.summary()["labels"] == {"a": 3, "b": 2, "c": 2}
    result = measure(task, {"dev": 2 * GOLD - 1}, task.dev)
    assert (result["score"], result["examples"]) == (100, 5)


@pytest.mark.parametrize(
    ("weights", "expected"), [(None, [1, 1, 1]), ({"b": 4}, [1, 4, 1]), ("balanced", [2 / 3, 1.5, 1.5])]
)
def test_the_loss_is_binary_cross_entropy(tmp_path, weights, expected):
    task = multilabel(tmp_path, CSV, class_weights=weights)
    logits = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)).mul(9).requires_grad_()

    def stock(logits):
        return F.binary_cross_entropy_with_logits(
            logits, torch.tensor(GOLD), pos_weight=torch.tensor(expected), reduction="none"
        ).mean(dim=1)

    targets = F.pad(torch.tensor(task.train.targets), (0, 1))  # as in a batch with wider heads and targets
    ours = OBJECTIVES[task.head.kind].losses(F.pad(logits, (0, 2), value=-torch.inf), targets, None)
    torch.testing.assert_close(ours, stock(logits))
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, stock(logits))))
    best = torch.tensor(np.log(GOLD.sum(axis=0) * expected / (1 - GOLD).sum(axis=0)), dtype=torch.float32)
    assert task.kind.prior_loss(task.train) == pytest.approx(stock(best.expand(5, 3)).mean().item())


def test_metrics_equal_scikit_learns(tmp_path):
    task = multilabel(tmp_path, CSV, metric="exact_match")
    logits = np.array([[1, -1, 1], [1, -1, -1], [-1, -1, 1], [1, -1, -1], [1, 1, -1]], dtype=np.float32)
    assert measure(task, {"dev": logits}, task.dev)["metrics"] == pytest.approx(
        {
            "f1": 100 * f1_score(GOLD, logits > 0, average="micro"),
            "macro_f1": 100 * f1_score(GOLD, logits > 0, average="macro"),
            "exact_match": 100 * accuracy_score(GOLD, logits > 0),
        }
    )
    first = task.kind.predictions(logits, task.train)[0]
    assert (first["prediction"], first["probabilities"]["b"]) == (["a", "c"], pytest.approx(1 / (1 + np.e)))


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (table(["a", "a;b"]), {}, "line 3: 'a;b' could be one label or several.*`separator`"),
        ("text,a,b\nx,1,2\n", {"label": ["a", "b"]}, "line 2: column 'b' holds '2'"),
        (table(["", ""]), {}, "no row has a label"),
        ('{"text": ["a"], "label": ["a"]}', {"suffix": ".jsonl"}, "column 'text' holds a value of type list"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, content, settings, message):
    with pytest.raises(InputError, match=message):
        multilabel(tmp_path, content, **settings)


@pytest.mark.parametrize("flags", [[0, 1, 0], [1.0, 0.0, 1.0], [True, True]], ids=str)
def test_a_flag_for_each_class_is_not_taken_for_names(tmp_path, flags):
    with pytest.raises(InputError, match=r"line 1.*a 1 or 0 for each class"):
        multilabel(tmp_path, json.dumps({"text": "x", "label": flags}), suffix=".jsonl")


def test_holding_out_leaves_every_label_in_training(tmp_path):
    rows = [f'"common,rare{number}"' for number in range(40)] + ["common"] * 60
    task = load(tmp_path, table(rows), kind="multilabel")
    assert 0 < task.dev["dev"].n_rows < 10 and min(task.summary()["labels"].values()) > 0

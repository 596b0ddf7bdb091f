"""`task.unlabelled` without a teacher."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import tomli_w
import torch
from data.test_copies import sentences
from toy_run import planned, train, wcacl, write_encoder
from workflows.test_unseen_rows import write

from wcacl_fast import api
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.identity import IdentityCollector
from wcacl_fast.fitting.linear import LinearFit
from wcacl_fast.fitting.self_teaching import Neighbourhoods
from wcacl_fast.hardware.ranks import Ranks


def clusters(rows, seed, shift=0.0):
    """Ten classes around fixed centres, in more dimensions than a few rows can settle."""
    centres, classes = 3.5 * torch.eye(10, 60), torch.arange(rows) % 10
    return centres[classes] + shift + torch.randn(
        rows, 60, generator=torch.Generator().manual_seed(seed)
    ), classes


def fitted(features, classes):
    count, identities = len(classes), IdentityCollector()
    for text in sentences(count, 4):
        identities.add([text])
    tokens, targets = np.zeros(count, np.int32), classes[:, None].float().numpy()
    examples = identities.attached_to(
        Examples(tokens, tokens, np.arange(count + 1), targets, np.arange(count))
    )
    return LinearFit(
        features, torch.full((60,), 60**-0.5), examples, Head("it", "classification", tuple("abcdefghij"))
    )


def accuracy(fit):
    (features, classes), (weight, bias) = clusters(2000, 9), fit.layer()
    return ((features @ weight.T + bias).argmax(1) == classes).float().mean().item()


def test_unlabelled_clusters_improve_a_head():
    fit = fitted(*clusters(60, 0))
    before = accuracy(fit)
    assert fit.learn_from(Neighbourhoods(clusters(1000, 1)[0]))
    assert accuracy(fit) > before + 0.03


def test_rows_that_mislead_are_not_used():
    """They are all of one class, and so cannot be spread as the labels are."""
    fit = fitted(*clusters(60, 0))
    before = fit.layer()
    assert not fit.learn_from(Neighbourhoods(clusters(5000, 1)[0][::10]))
    torch.testing.assert_close(fit.layer(), before, rtol=0, atol=0)


@pytest.fixture(scope="module")
def coins(tmp_path_factory):
    """The inbox holds each labelled row, with its label, and again with a typo; and 60 other rows."""
    folder, rng, texts = tmp_path_factory.mktemp("coins"), random.Random(0), sentences(360, 8)
    rows = [{"text": text, "label": rng.choice("ht")} for text in texts]
    copies = [row | {"text": row["text"][:-1]} for row in rows[:300]]
    write(folder / "rows.csv", rows[:300])
    write(folder / "inbox.csv", rows + copies)
    tables = {
        "model": {"encoder": str(write_encoder(folder / "encoder", num_hidden_layers=1)), "pooling": "mean"},
        "train": {"steps": 0, "fit_heads": True, "self_teach": True, "precision": "fp32"},
        "task": [{"name": "coin", "train": "rows.csv", "unlabelled": "inbox.csv"}],
    }
    (folder / "it.toml").write_text(tomli_w.dumps(tables))
    return folder / "it.toml"


@pytest.mark.parametrize(("folds", "usable"), [(0, 60 + 270), (2, 60)])
def test_coin_flips_score_at_chance_though_the_unlabelled_file_holds_the_dev_rows(
    coins, tmp_path, folds, usable
):
    with patch("wcacl_fast.fitting.heads.Neighbourhoods", wraps=Neighbourhoods) as given:
        found = train(coins, tmp_path / "run", f"train.folds={folds}")["tasks"]["coin"]
    assert [len(call.args[0]) for call in given.call_args_list] == [usable] * (folds + 1)
    assert found["metrics"]["accuracy"] < 50 + 150 / found["examples"] ** 0.5


def test_its_rows_are_never_scored_but_may_be_suggested(coins, tmp_path):
    train(coins, tmp_path, "train.folds=2")
    run, inbox = api.load_run(tmp_path), coins.with_name("inbox.csv")
    assert run.evaluate(data=inbox)["scored_on"] == "training"
    assert len(run.suggest(inbox, 20)) == 20


@pytest.mark.parametrize(("steps", "rows", "uses"), [(0, 100, True), (2, 100, False), (0, 250, False)])
def test_the_recipe_uses_them_for_few_labels_and_no_steps(coins, steps, rows, uses):
    (toy := coins.with_name("open.toml")).write_text(coins.read_text().replace("self_teach = true", ""))
    plan = planned(toy, f"train.steps={steps}", f"task.coin.max_rows={rows}")
    assert plan.settings.train.self_teach == bool(plan.tasks[0].unlabelled) == uses


def test_a_node_with_other_unlabelled_rows_is_refused(coins):
    """The second plan hears what the first one said, as another rank would."""
    write(other := coins.with_name("other.csv"), [{"text": text} for text in sentences(20, 8, 3)])
    with patch.object(Ranks, "everyones", side_effect=lambda value: [value]) as first:
        planned(coins)
    said = (call.args for call in first.call_args_list)
    with (
        patch.object(Ranks, "everyones", side_effect=lambda value: next(said, [value])),
        pytest.raises(api.InputError, match="other data than on rank 0"),
    ):
        planned(coins, f"task.coin.unlabelled={other}")


def test_it_needs_solved_heads(coins, capsys):
    assert wcacl("check", coins, "--set", "train.fit_heads=false") == 2
    assert "needs train.fit_heads" in capsys.readouterr().err

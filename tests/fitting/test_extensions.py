"""A user's own strategy, metric and loss."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import cohen_kappa_score
from toy_kinds import write_tasks
from toy_run import assert_same_run, signal_after, weights, write_experiment

from wcacl_fast import api


@pytest.fixture
def toy(tmp_path):
    return write_experiment(tmp_path, ("colours", "moods"), sampler={"strategy": "uniform"})


def test_a_strategy_decides_the_mix_and_has_to_be_given_again_to_resume(toy, tmp_path):
    def until_twenty(tasks):
        return {"colours": float(tasks["colours"].batches < 20), "moods": tasks["moods"].loss / 100}

    experiment = api.load_experiment(toy)
    whole = api.train(experiment, tmp_path / "whole", strategy=until_twenty)
    assert 20 <= whole.results["tasks"]["colours"]["share"] * 48 <= 23
    with signal_after(3), pytest.raises(api.Interrupted):
        api.train(experiment, tmp_path / "stopped", strategy=until_twenty)
    with pytest.raises(api.InputError, match=r"strategy was 'until_twenty'"):
        api.train(experiment, tmp_path / "stopped", resume=True)
    api.train(experiment, tmp_path / "stopped", resume=True, strategy=until_twenty)
    assert_same_run(whole.path, tmp_path / "stopped")


def test_a_metric_is_the_score_and_the_run_opens_without_it(toy, tmp_path, caplog):
    metrics = {"colours": cohen_kappa_score}
    run = api.train(api.load_experiment(toy), tmp_path / "run", metrics=metrics)
    dev = tmp_path / "colours-dev.csv"
    truths = [line.split(",")[1] for line in dev.read_text().splitlines()[1:]]
    expected = cohen_kappa_score(truths, [row["prediction"] for row in run.predict(dev, "colours")])
    assert (
        run.results["tasks"]["colours"]["score"]
        == expected
        == run.evaluate("colours", metrics=metrics)["average"]
    )
    assert run.evaluate("colours")["average"] > 1 and "your own cohen_kappa_score" in caplog.text


def test_the_usual_losses_given_as_ones_own_train_the_same_model(toy, tmp_path):
    experiment = api.load_experiment(toy, ["model.dropout=0", "train.optimizer=sgd", "train.lr=0.1"])
    tasks = [
        api.TaskConfig(**task | {"train": str(tmp_path / task["train"])}) for task in write_tasks(tmp_path)
    ]
    experiment = experiment.replace(task=tasks)
    usual = {
        "classification": lambda logits, classes: F.cross_entropy(logits, classes, reduction="none"),
        "regression": lambda outputs, values: (outputs - values) ** 2,
        "multilabel": lambda logits, flags: F.binary_cross_entropy_with_logits(
            logits, flags, reduction="none"
        ).mean(1),
        "tagging": lambda logits, tags: F.cross_entropy(logits, tags, reduction="none"),
    }
    runs = {"plain": {}, "same": usual, "other": usual | {"regression": lambda a, b: (a - b).abs()}}
    plain, same, other = (
        weights(api.train(experiment, tmp_path / name, losses=own).path) for name, own in runs.items()
    )
    torch.testing.assert_close(same, plain, rtol=0, atol=1e-5)
    assert not torch.allclose(other["heads.regression.weight"], plain["heads.regression.weight"], atol=1e-3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"losses": {"moods": F.cross_entropy}}, "one number for each row"),
        ({"metrics": {"mood": len}}, "Did you mean 'moods'"),
        ({"metrics": {"moods": lambda *_: {}}}, "Return one number"),
        ({"metrics": len}, "give each function its task"),
        ({"strategy": lambda tasks: [1, 2]}, "a weight for each of"),
    ],
)
def test_mistakes_are_named(toy, tmp_path, given, message):
    with pytest.raises(api.InputError, match=message):
        api.train(api.load_experiment(toy), tmp_path / "run", **given)

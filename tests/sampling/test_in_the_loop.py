"""Each strategy, chosen in an experiment, steers a real model."""

import json

import pytest
from toy_data import LETTERS, load_task
from toy_models import CPU, random_model, save

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import load_experiment
from wcacl_fast.errors import InputError
from wcacl_fast.model.loading import load_base
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.multitask import MultiTaskLoop
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.strategy import strategy_for

TRAIN = {"steps": 6, "epochs": 2, "optimizer": "adamw", "lr": 0.01, "precision": "fp32"}


@pytest.fixture(scope="module")
def make_loop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strategies")
    encoder, tables = save(random_model("bert", width=12), folder / "encoder"), []
    for name, rows in (("few", 16), ("many", 64)):
        path = folder / f"{name}.csv"
        path.write_text("text,label\n" + "".join(f"{'ab'[row % 2]},{row % 2}\n" for row in range(rows)))
        tables.append({"name": name, "train": str(path), "dev": str(path)})

    def make(train=(), weight=1.0, dropout=0.0, **sampler):
        task = [tables[0] | {"weight": weight}, tables[1]]
        experiment = Experiment(train=TRAIN | dict(train), sampler=sampler, task=task)
        tasks = [load_task(config, LETTERS, 8, {}) for config in experiment.tasks]
        network = load_base(encoder, dropout).network([task.head for task in tasks])
        backend = PlainBackend(network, experiment.train, Ranks(CPU))
        return MultiTaskLoop(experiment, tasks, backend, strategy_for(experiment, tasks))

    return make


def run(loop):
    lines = []
    while loop.step < loop.steps:
        loop.advance()
        lines.append(loop.report())
    return lines


@pytest.mark.parametrize(
    ("sampler", "first", "last"),
    [
        ({"strategy": "sqrt"}, 1 / 3, 1 / 3),
        ({"strategy": "sqrt", "alpha": 1.0}, 1 / 5, 1 / 5),
        ({"strategy": "annealed"}, 1 / 5, 1 / (1 + 4**0.2)),
        ({"strategy": "fixed", "probabilities": {"many": 1.0, "few": 3.0}}, 3 / 4, 3 / 4),
    ],
)
def test_settings_reach_the_policy(make_loop, sampler, first, last):
    chances = [line["tasks"]["few"]["policy"] for line in run(make_loop(**sampler))]
    assert chances == pytest.approx([first] * 3 + [last] * 3)


def test_robust_gets_each_prior_and_each_loss_and_scores_nothing(make_loop):
    loop = make_loop(strategy="robust")
    run(loop)
    state = loop.strategy.state_dict()
    assert state["priors"] == pytest.approx([0.693147] * 2)
    assert state["seen"] == [tally.trained for tally in loop.tallies]
    assert loop.total("scored_tokens") == 0


@pytest.mark.parametrize(("lr", "least", "most"), [(1e-30, 0, 0), (0.01, 1e-4, 1)])
def test_exp3s_gains_come_from_the_step_and_not_from_dropout(make_loop, lr, least, most):
    loop = make_loop({"lr": lr}, dropout=0.1, strategy="exp3s")
    run(loop)
    gains = loop.strategy.state_dict()["gains"]
    assert len(gains) == loop.total("trained") == 24
    assert least <= sum(gains) / 24 <= most
    assert loop.total("scored_tokens") == 2 * loop.total("tokens")


def test_counterfactual_is_fitted_to_an_earlier_run(make_loop, tmp_path):
    lines = run(make_loop({"accumulation": 1, "steps": 16}, strategy="uniform"))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    loop = make_loop(strategy="counterfactual", log=str(tmp_path))
    log = [(int(line["tasks"]["few"]["loss"] is None), line["loss"]) for line in lines]
    expected = type(loop.strategy)([16, 64], log=log).policy[0]
    assert run(loop)[-1]["tasks"]["few"]["policy"] == expected != 0.5


def test_the_log_is_relative_to_the_experiment_file(tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text('[glue]\n[sampler]\nlog = "earlier"\n')
    assert load_experiment(path).sampler.log == str(tmp_path / "earlier")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ('{"tasks": {}}\n[1]', "line 2 is not a line of metrics"),
        ('{"tasks": {"few": {"loss": "low"}}}', "line 1 is not a line of metrics"),
        ('{"tasks": {"few": {"loss": 1}}}\n' * 2, r"0 loss\(es\) of task 'many'"),
    ],
)
def test_a_bad_log_is_explained(make_loop, tmp_path, content, message):
    if content:
        (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        make_loop(strategy="counterfactual", log=str(tmp_path))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        ({"strategy": "counterfactual"}, "sampler.log is missing"),
        ({"strategy": "fixed"}, "sampler.probabilities lacks task 'few'"),
        ({"strategy": "fixed", "probabilities": {"few": 1.0, "mny": 1.0}}, "Did you mean 'many'"),
    ],
)
def test_missing_settings_are_explained(make_loop, sampler, message):
    with pytest.raises(InputError, match=message):
        make_loop(**sampler)


def test_a_capture_is_reported_by_name(make_loop, caplog):
    run(make_loop({"steps": 4, "epochs": 1, "accumulation": 100}, weight=1e6, scoring="reuse"))
    assert ["Task 'few' has captured" in message for message in caplog.messages] == [True]

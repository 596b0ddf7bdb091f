"""The core that all Python hosts share."""

import json
import math
import random
import weakref
from itertools import count, islice

import datasets
import pytest
import torch
from integrations import hosts
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, TensorDataset

from wcacl_fast import make_strategy
from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.integrations import CurriculumLoader, ranks
from wcacl_fast.sampling.registry import STRATEGIES

LOSSES = {"easy": 1.0, "hard": 4.0}
PAPER = {"strategy": "worst-case"}  # which scores batches, and holds them in queues


def loss_of(task, batch):
    return LOSSES[task]


def counters():
    return {task: count() for task in LOSSES}


def train(loader, batches):
    trained = []
    while len(trained) < batches:
        for task, batch in islice(loader, batches - len(trained)):
            loader.observe(LOSSES[task])
            trained.append((task, batch))
    return trained


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_runs_and_resumes_on_streams(name):
    log = [(task, loss) for task in (0, 1) for loss in (2.0, 1.0)]
    options = {"fixed": {"probabilities": [1, 2]}, "counterfactual": {"log": log}}.get(name, {})
    whole, resumed = (
        CurriculumLoader(counters(), loss_of, strategy=name, sizes=[9, 4], batches_per_epoch=30, **options)
        for _ in range(2)
    )
    train(whole, 47)
    resumed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    assert train(resumed, 60) == train(whole, 60)
    assert resumed.epoch == 3 and min(resumed.shares.values()) > 0


def test_a_strategy_can_be_passed_ready_made():
    strategy = make_strategy("fixed", [1, 1], probabilities=[0, 1])
    assert train(CurriculumLoader(counters(), strategy=strategy), 2) == [("hard", 0), ("hard", 1)]


def name_of(loader):
    return loader.state_dict()["strategy"]["strategy"]


def test_by_default_a_task_with_a_huge_loss_does_not_take_over():
    loader = CurriculumLoader(counters())
    for task, _ in islice(loader, 1000):
        loader.observe({"easy": 1.0, "hard": 1e6}[task])
    assert loader.shares == pytest.approx({"easy": 0.5, "hard": 0.5}, abs=0.01)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "robust"),
        ({"task_weights": [1, 2], "initial_losses": [1, 4]}, "robust"),
        ({"patience": 5}, "robust"),
        ({"phi": 0.8}, "worst-case"),
        ({"scoring": "reuse", "task_weights": [1, 2], "initial_losses": [1, 4]}, "worst-case"),
        ({"probabilities": [1, 2]}, "fixed"),
        ({"eta": 0.1}, "exp3s"),
    ],
)
def test_a_strategy_s_own_option_selects_it(options, name):
    implied, named = (CurriculumLoader(counters(), loss_of, strategy=x, **options) for x in (None, name))
    assert name_of(implied) == name and train(implied, 40) == train(named, 40)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("options", [{}, {"task_weights": [5, 1]}])
@pytest.mark.parametrize("name", ["worst-case", "exp3s", "robust"])
def test_a_saved_state_selects_its_strategy(name, options, opened):
    whole, resumed = (CurriculumLoader(counters(), loss_of, strategy=x, **options) for x in (name, None))
    train(whole, 25)
    if opened:  # as Lightning may do before it restores
        next(iter(resumed))
    resumed.load_state_dict(whole.state_dict())
    assert train(resumed, 60) == train(whole, 60) and resumed.state_dict() == whole.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": loss_of, "strategy": "robust"}, "its strategy is 'worst-case'"),
        ({"loss": loss_of, "patience": 5}, "'worst-case' has no option 'patience'"),
        ({}, "pass loss"),
    ],
)
def test_a_saved_state_does_not_overrule_the_arguments(options, message):
    loader = CurriculumLoader(counters(), **options)
    with pytest.raises(InputError, match=f"Cannot load the state.*{message}"):
        loader.load_state_dict(CurriculumLoader(counters(), loss_of, phi=0.5).state_dict())
    assert name_of(loader) == "robust"


def test_only_waiting_batches_stay_in_memory():
    alive = weakref.WeakSet()

    def batches():
        while True:
            alive.add(batch := torch.nn.Identity())
            yield batch

    data = {task: batches() for task in LOSSES}
    loader = CurriculumLoader(data, loss_of, phi=1, capacity=5, batches_per_epoch=40)
    for _ in range(5):
        for task, _ in loader:
            loader.observe(LOSSES[task])
            assert len(alive) <= 2 * 5 + len(data)  # each generator holds its last
    assert loader.state_dict()["drawn"][0] > 100 and loader.shares["easy"] == 0


def test_reuse_reads_no_batch_in_vain_and_scores_one_of_each_task():
    scored = []
    loader = CurriculumLoader(
        counters(), lambda *pair: scored.append(pair) or loss_of(*pair), scoring="reuse", capacity=2
    )
    trained = train(loader, 200)
    assert scored == [("easy", 0), ("hard", 0)]
    for task in LOSSES:
        numbers = [number for name, number in trained if name == task]
        assert numbers == list(range(len(numbers))) and numbers


def test_reuse_starves_no_task_whose_losses_are_far_above_one():
    loader = CurriculumLoader(counters(), lambda task, _: 1000 * LOSSES[task], scoring="reuse", phi=1)
    assert train(loader, 1) == [("hard", 0)]


def test_a_pass_over_a_data_set_has_every_row_once_and_the_next_another_order():
    loader = CurriculumLoader({"easy": range(10)}, strategy="uniform", batch_size=4)
    first, second = (torch.cat([batch for _, batch in train(loader, len(loader))]).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


class Augmented(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return row + torch.rand(()).item()


@pytest.mark.parametrize(
    "data",
    [
        Augmented,
        lambda: DataLoader(Augmented(), 2, shuffle=True),
        lambda: DataLoader(Augmented(), 2, shuffle=True, generator=torch.Generator()),
        lambda: DataLoader(Augmented(), 6, shuffle=True, generator=torch.Generator(), num_workers=1),
        lambda: DataLoader(
            range(6), batch_sampler=BatchSampler(DistributedSampler(range(6), 1, 0), 2, False)
        ),
        lambda: DataLoader(range(6), 2, shuffle=True, num_workers=1, persistent_workers=True),
    ],
    ids=["data set", "loader", "own generator", "and workers", "batch sampler", "persistent workers"],
)
def test_shuffled_and_augmented_data_resumes_and_leaves_the_host_s_generator_alone(data):
    whole, resumed = (CurriculumLoader({"easy": data()}, loss_of, batch_size=2, **PAPER) for _ in range(2))
    state = torch.get_rng_state()
    early = train(whole, 20)
    assert torch.equal(torch.get_rng_state(), state)
    assert len({tuple(batch.long().tolist()) for _, batch in early}) > 3
    torch.manual_seed(1)
    resumed.load_state_dict(whole.state_dict())
    for (_, found), (_, expected) in zip(train(resumed, 9), train(whole, 9), strict=True):
        assert torch.equal(found, expected)


def test_waiting_batches_of_workers_keep_no_files_open():
    loader = CurriculumLoader({"easy": DataLoader(range(8), 2, num_workers=1)}, loss_of, **PAPER)
    assert not any(batch.is_shared() for _, batch in train(loader, 3))


def test_batches_taken_ahead_are_handed_out_again():
    loader, resumed = (CurriculumLoader(counters(), loss_of, prefetch=2) for _ in range(2))
    ahead = list(islice(loader, 3))
    loader.observe(1.0)
    resumed.load_state_dict(loader.state_dict())
    assert train(resumed, 2) == train(loader, 2) == ahead[1:]


def test_scoring_leaves_frozen_parts_frozen():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())
    modes = set()
    train(CurriculumLoader(counters(), lambda *_: modes.add(model[0].training) or 1.0, model, **PAPER), 3)
    assert modes == {False} and [part.training for part in model] == [True, False]


def test_a_round_with_a_non_finite_score_is_skipped_but_not_for_ever():
    loader = CurriculumLoader(counters(), lambda _, number: 1.0 if number else math.inf, **PAPER)
    assert all(number for _, number in train(loader, 20))
    with pytest.raises(TrainingError, match="task 'hard' is nan"):
        train(CurriculumLoader(counters(), lambda task, _: math.nan if task == "hard" else 1.0, **PAPER), 1)


def test_a_non_finite_training_loss_is_ignored_with_one_warning(caplog):
    loader = CurriculumLoader(counters(), scoring="reuse")
    for _ in islice(loader, 20):
        loader.observe(torch.tensor(math.nan))
    assert loader.state_dict()["strategy"]["average_losses"] == [1, 1]
    assert caplog.text.count("non-finite loss") == 1


def test_a_negative_training_loss_is_refused_by_its_task_s_name():
    loader = CurriculumLoader({"easy": count()}, scoring="reuse")
    with pytest.raises(InputError, match=r"task 'easy' is -1\.0.*Add a constant"):
        for _ in islice(loader, 20):
            loader.observe(-1.0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1]], {}, "dictionary from each task's name"),
        ({"easy": "train.csv"}, {}, "'easy' needs a data set or a loader, not a str"),
        ({"easy": datasets.DatasetDict(train=[1])}, {}, "not a DatasetDict. Choose one of its splits"),
        ({"easy": {"x": torch.ones(2)}}, {"batch_size": 2}, "make a data set of its columns"),
        ({"easy": []}, {}, "'easy' is empty"),
        ({"easy": TensorDataset(torch.ones(2))}, {}, "give a batch_size"),
        ({"easy": datasets.Dataset.from_dict({"x": [1]})}, {}, "give a batch_size"),
        ({"easy": [1]}, {"loss": lambda *_: -1.0, **PAPER}, "task 'easy' is -1.0.*Add a constant"),
        ({"easy": iter([1, 2])}, {"strategy": "uniform"}, "'easy' ran out after 2 batches"),
        ({"easy": hosts.Streamed("easy")}, {"strategy": "sqrt"}, "'easy' has no length.*Give sizes"),
        ({"easy": [1]}, {"sizes": [1, 2]}, "one entry per task"),
        ({"easy": [1]}, {"loss": None, **PAPER}, "pass loss"),
        ({"easy": [1]}, {"loss": 16}, r"a function of \(task, batch\), not 16"),
        ({"easy": [1]}, {"loss": lambda *_: torch.ones(4), **PAPER}, r"one number, not shape \[4\]"),
        ({"easy": [1]}, {"scorring": "reuse"}, "Did you mean 'scoring'"),
        (
            {"easy": [1]},
            {"phi": 1, "scoring": "reuse", "patience": 5},
            "'worst-case' has no option 'patience'",
        ),
        ({"easy": [1]}, {"strategy": make_strategy("uniform", [1, 1])}, "a Strategy of 1 tasks"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(InputError, match=message):
        train(CurriculumLoader(data, **{"loss": loss_of, **options}), 3)


def test_each_batch_must_be_observed_once():
    loader = CurriculumLoader(counters(), loss_of)
    with pytest.raises(InputError, match="No batch awaits"):
        loader.observe(1.0)
    with pytest.raises(InputError, match=r"Call observe\(loss\) after each"):
        list(islice(loader, 2))


def test_a_refused_state_changes_nothing():
    loader, twin = (CurriculumLoader(counters(), loss_of) for _ in range(2))
    other = CurriculumLoader(counters(), loss_of, scoring="reuse")
    for each in (loader, twin):
        train(each, 5)
    train(other, 100)
    for state in (
        other.state_dict() | {"held": [900]},
        loader.state_dict() | {"tasks": ["hard", "easy"]},
        {},
    ):
        with pytest.raises(InputError, match="Cannot load the state"):
            loader.load_state_dict(state)
    assert train(loader, 30) == train(twin, 30)


class Graphs:
    def __init__(self, rows):
        self.rows = torch.tensor(rows)

    def __iter__(self):
        return iter(self.rows)

    def __repr__(self):
        return f"Graphs({len(self.rows)})"


def on_two_ranks(monkeypatch, data):
    """Gives each rank's first batches. `data(rank)` is its loader, and rank 1 compares itself with rank 0."""
    said, batches = [], []
    monkeypatch.setattr(ranks, "count", lambda: 2)
    monkeypatch.setattr(ranks, "mean", torch.clone)
    for rank, agree in enumerate(
        [lambda value: said.append(value) or len(said) == 1, lambda v: said.pop(0) == v]
    ):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        monkeypatch.setattr(ranks, "agree", agree)
        loader = CurriculumLoader({"easy": data(rank)}, strategy="uniform")
        batches.append([int(row) for _, batch in train(loader, 2) for row in batch])
    return batches


@pytest.mark.parametrize(
    "data",
    [
        lambda rank: DataLoader(range(8), 2),
        lambda rank: DataLoader(range(8), 2, shuffle=True),
        lambda rank: DataLoader(range(8), 2, collate_fn=lambda rows: [*rows, random.random()]),
        lambda rank: DataLoader(range(8), 2, collate_fn=Graphs),
        lambda rank: [[0, 1], [2, 3]],
        lambda rank: (torch.tensor([number]) for number in count()),
    ],
)
def test_the_same_batches_on_every_rank_are_refused(monkeypatch, data):
    with pytest.raises(InputError, match="'easy' gives every rank the same rows"):
        on_two_ranks(monkeypatch, data)


@pytest.mark.parametrize(
    "data",
    [
        lambda rank: DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 2, rank)),
        lambda rank: DataLoader(range(rank, 8, 2), 2, shuffle=True),
        lambda rank: DataLoader(range(rank, 8, 2), 2, collate_fn=Graphs),
        lambda rank: DataLoader(range(rank, 8, 2), 2, collate_fn=iter),
        lambda rank: ([number, number + 1] for number in count(2 * rank, 4)),
    ],
)
def test_ranks_that_have_their_own_parts_lose_no_batch(monkeypatch, data):
    first, second = on_two_ranks(monkeypatch, data)
    assert sorted(first + second) == list(range(8))

"""Coin-flip labels score at chance, however they lie over files, copies, groups, tasks and generations."""

import random

import pytest
from data.test_copies import COPIES, sentences
from toy_data import LETTERS
from toy_run import in_format, train, write_encoder
from workflows.test_unseen_rows import experiment, write

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.tasks.cross_validation import cross_validation_folds
from wcacl_fast.tasks.history import known_rows
from wcacl_fast.tasks.loading import Splitting, load_tasks

CHANGES = [
    COPIES[kind][1] for kind in ("punctuation", "a typo in each", "a greeting", "a signature", "a number")
]


class Arrangement:
    """Each text belongs to a coin: its own, or its customer's. Any copy of it has that coin's label."""

    def __init__(self, folder, seed, texts=400):
        self.folder, self.rng, self.coin_of = folder, random.Random(seed), {}
        self.texts, self.by_customer = sentences(texts, 26, seed), self.rng.random() < 0.3
        self.flips = [self.rng.choice(["heads", "tails"]) for _ in self.texts]

    def file(self, rows):
        """Files overlap, since each draws its texts from some stretch of all."""
        rng, written = self.rng, []
        first = rng.randrange(len(self.texts) - rows)
        for number in rng.choices(range(first, first + rows), k=rows):
            text, coin = self.texts[number], number // 3 if self.by_customer else number
            text = rng.choice(CHANGES)(text, rng) if rng.random() < 0.5 else text
            self.coin_of[text] = coin
            written.append({"text": text, "label": self.flips[coin], "customer": coin})
        return write(self.folder / f"{len(list(self.folder.iterdir()))}.csv", written)

    def tasks(self):
        rng, shared = self.rng, self.file(150)
        return [
            {"name": name, "train": shared if rng.random() < 0.4 else self.file(150)}
            | {split: self.file(30) for split in ("dev", "test") if rng.random() < 0.3}
            | ({"split_by": "customer"} if self.by_customer else {})
            for name in rng.sample("abc", rng.randint(1, 3))
        ]

    def coins(self, task, split, examples):
        return [self.coin_of[row["text"]] for row in task.inputs(split, examples)] if len(examples) else []


def recalled(folder, seed, splitting):
    """Counts the scored rows, and those whose coin a model that forgets nothing would know."""
    arrangement, heads, records, learnt, counts = Arrangement(folder, seed), {}, {}, set(), [0, 0]

    def score(tasks):
        known = learnt.union(*(arrangement.coins(task, "train", task.train) for task in tasks))
        for task in tasks:
            for split, examples in (task.dev | task.test).items():
                coins = [] if split in task.seen else arrangement.coins(task, split, examples)
                counts[0], counts[1] = (
                    counts[0] + len(coins),
                    counts[1] + sum(coin in known for coin in coins),
                )
        return known

    for _ in range(arrangement.rng.randint(1, 3)):
        configs, earlier = (
            [TaskConfig(**task, max_length=8) for task in arrangement.tasks()],
            [*records.values()],
        )
        replaying = splitting._replace(replayed=() if splitting.exact else earlier)
        tasks = load_tasks(configs, LETTERS, heads, earlier=earlier, splitting=replaying)
        if not any(task.files.keys() - {"train"} for task in tasks):
            score(arrangement.rng.choice(cross_validation_folds(tasks, 3)).tasks)
        learnt = score(tasks)
        for task in tasks:
            heads[task.head.name], rows = task.head, known_rows(task, earlier)
            records[task.name] = TaskRecord(task.config, task.held_out, task.fingerprint, task.replayed, rows)
    return counts


@pytest.mark.parametrize("seed", range(8))
def test_a_model_that_forgets_nothing_knows_no_scored_coin(tmp_path, seed):
    scored, known = recalled(tmp_path, seed, Splitting(keeps_files=False))
    assert scored >= 10 and known == 0


def test_it_knows_many_where_only_exact_copies_are_kept_apart(tmp_path):
    scored, known = recalled(tmp_path, 1, Splitting(exact=True))
    assert known > scored / 4


def test_a_trained_model_scores_at_chance_where_it_once_scored_high(tmp_path):
    """The first run's dev file has copies of its rows, and the second goes on with more of them."""
    rng, encoder = random.Random(0), write_encoder(tmp_path / "encoder", hidden_size=64, num_hidden_layers=1)
    coins = [(text[:12], rng.choice(["heads", "tails"])) for text in sentences(200, 3)]

    def file(name, part, form):
        return write(tmp_path / name, [{"text": form.format(text), "label": label} for text, label in part])

    first = {"train": file("a.csv", coins[:140], "{}"), "dev": file("b.csv", coins[:60], "{}.")}
    second = {"train": file("c.csv", coins, "{}!")}
    keys = {"lr": 5e-3, "precision": "fp32", "ngrams": False, "fit_heads": False}

    def scores(folder):
        one = train(experiment(folder, encoder, first, steps=150, **keys), folder / "first")
        other = train(experiment(folder, folder / "first", second, steps=0, **keys), folder / "second")
        return one["average"], other["average"]

    assert max(scores(tmp_path / "now")) < 68
    with in_format(5):
        assert min(scores(tmp_path / "then")) > 72

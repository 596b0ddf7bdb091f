"""Folds score every row once, and keep copies, groups and other tasks' rows apart."""

from collections import Counter

import numpy as np
from data.test_holdout import coins, dev, load, write
from toy_data import texts

from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.tasks.cross_validation import cross_validation_folds, usable_rows, with_every_row
from wcacl_fast.tasks.history import known_rows
from wcacl_fast.tasks.loading import Splitting


def test_every_row_is_a_dev_row_once_and_classes_are_spread_evenly(tmp_path):
    rows = [{"text": f"{n}", "label": "aaaaaaabbc"[n % 10]} for n in range(103)]
    [task] = load({"train": write(tmp_path / "rows.csv", rows), "class_weights": "balanced"})
    folds, usable = cross_validation_folds([task], 5), texts(usable_rows(task))
    assert sorted(np.concatenate([fold.dev_rows[0] for fold in folds])) == list(range(103))
    for [part], [numbers] in folds:
        assert dev(part) == [usable[number] for number in numbers]
        assert sorted(dev(part) + texts(part.train)) == sorted(usable)
        counts = part.kind.label_counts(part.dev["dev"])
        assert (counts["b"], counts["c"]) == (4, 2) and counts["a"] in (14, 15)
        assert part.train.targets.shape[1] == task.train.targets.shape[1] == 2
    assert with_every_row(task).train.n_rows == 103 and not with_every_row(task).has_score


def test_tasks_on_the_same_rows_share_their_folds_and_lose_none(tmp_path):
    rows = coins(range(100), who=lambda n: n % 25)
    file = write(tmp_path / "rows.csv", rows + [row | {"text": f"{row['text']}!"} for row in rows])
    tasks = load({"train": file, "label": "value", "kind": "regression"}, {"train": file, "split_by": "who"})
    for (one, other), _ in cross_validation_folds(tasks, 5):
        assert dev(one) == dev(other) and one.train.n_rows == other.train.n_rows == 160
        assert set(Counter(int(text.strip(" !")) % 25 for text in dev(one)).values()) == {8}


def test_rows_that_an_ancestor_saw_only_train_and_those_of_a_test_file_do_not(tmp_path):
    test = write(tmp_path / "test.csv", coins(range(90, 110)))
    [old] = load({"train": write(tmp_path / "old.csv", coins(range(40))), "dev": test})
    earlier = [TaskRecord(old.config, None, None, rows=known_rows(old))]
    config = {"train": write(tmp_path / "new.csv", coins(range(100))), "test": test}
    [task] = load(config, earlier=earlier, splitting=Splitting(keeps_files=False))
    folds = [fold.tasks[0] for fold in cross_validation_folds([task], 4)]
    assert sorted(int(text) for part in folds for text in dev(part)) == list(range(40, 90))
    assert all(sorted(map(int, dev(part) + texts(part.train))) == list(range(90)) for part in folds)

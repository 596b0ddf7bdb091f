from collections import Counter

import numpy as np
import pytest
from toy_data import load, texts

from wcacl_fast.errors import InputError
from wcacl_fast.scoring.measuring import measure


def ranking(folder, rows, dev=True, **settings):
    """Each row is a group and a label. The text is the group."""
    content = "text,query,label\n" + "".join(f"{group},{group},{label}\n" for group, label in rows)
    return load(folder, content, content if dev else None, kind="ranking", group="query", **settings)


def test_map_and_mrr_by_hand_with_the_groups_interleaved(tmp_path):
    task = ranking(tmp_path, ["an", "by", "ay", "cn", "bn", "ay", "cn"], positive="y")
    logits = np.column_stack([np.zeros(7), [3, 1, 2, 5, 0, 1, 4]])  # a: ranks 2 and 3; b: rank 1; c: none
    result = measure(task, {"dev": logits}, task.dev)
    assert result["metrics"] == pytest.approx({"map": 50 * ((1 / 2 + 2 / 3) / 2 + 1), "mrr": 75})
    assert task.head.kind == "classification"
    assert task.kind.predictions(logits, task.train)[4]["score"] == 0.5


def test_holding_out_and_sampling_keep_groups_whole(tmp_path):
    rows = [(group, int(row == 0 and group < 10)) for row in range(3) for group in range(100)]
    task = ranking(tmp_path, rows, dev=False)
    assert not set(texts(task.train)) & set(texts(task.dev["dev"]))
    assert task.dev["dev"].targets.sum() == 1  # a tenth of the groups with a right answer
    samples = {
        30: task.dev["dev"],
        27: task.with_fraction(0.1, seed=1).train,
        3: task.train.sample_rows(1),
        18: ranking(tmp_path, rows, max_rows=20).train,
    }
    for size, examples in samples.items():
        assert (examples.n_rows, set(Counter(texts(examples)).values())) == (size, {3})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a0", "a1", "a2"], "a ranking has two labels"),
        (["an", "ay"], "Name one as `positive`"),
    ],
)
def test_labels_that_do_not_say_what_is_right_are_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        ranking(tmp_path, rows)


def test_a_row_without_a_group_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 3: 'query' is empty"):
        load(tmp_path, "text,query,label\na,q,1\nb,,0\n", kind="ranking", group="query")

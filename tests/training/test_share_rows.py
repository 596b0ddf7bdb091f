"""Several label columns of one table train in one pass, each row with its own labels."""

import pytest
from toy_models import assert_same, gradients
from toy_run import assert_same_run, loop_of, planned, signal_after, train, wcacl, write_columns

from wcacl_fast.batching.packing import pack
from wcacl_fast.tasks.sharing import shared_rows


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_columns(tmp_path_factory.mktemp("toy"))


def test_the_gradient_is_that_of_a_pass_for_each_label(toy):
    loop = loop_of(planned(toy, "model.dropout=0.0", "train.max_tokens=60"))
    tasks, batches = loop._batches([loop.driver.draw(task) for task in (0, 2, 4)])
    shared = [loop._with_other_labels(*pair) for pair in zip(tasks, batches, strict=True)]
    assert {len(item.others) for items in shared for item in items} == {0, 2, 3}
    losses = loop.feeder.fetch([loop.feeder.learn(shared, seed=0, step=0)])
    assert losses == pytest.approx(loop.feeder.fetch([loop.feeder.score(batches)]), rel=1e-5)

    plain = planned(toy, "model.dropout=0.0").network()
    for items in shared:
        for item in items:
            apart = pack([item._replace(others=()), *item.others])
            (plain(apart)[0].mean() / len(items) / len(shared)).backward()
    assert_same(gradients(loop.backend.network), gradients(plain))


def test_every_label_is_matched_once_and_with_its_own_text(toy):
    tasks = planned(toy).tasks
    shared = shared_rows(tasks)
    assert list(shared) == [0, 1, 2, 3]

    def tokens(task, example):
        own = tasks[task].train
        return own.tokens[own.offsets[example] : own.offsets[example + 1]].tolist()

    matches = [(own, *other) for own in range(len(tasks[0].train)) for other in shared[0].others(0, own)]
    assert all(tokens(0, own) == tokens(task, theirs) for own, task, theirs in matches)
    assert sorted(match[1:] for match in matches) == [
        (t, n) for t in (1, 2, 3) for n in range(len(tasks[t].train))
    ]


def test_a_task_that_is_never_drawn_learns_from_the_others_rows(toy, tmp_path):
    chances = "sampler.probabilities={ colour = 1, mood = 0, share = 0, marks = 0, apart = 0 }"
    settings = "sampler.strategy=fixed", chances, "train.steps=300"
    scores = train(toy, tmp_path / "shared", *settings)["tasks"]
    assert min(scores[name]["score"] for name in ("colour", "mood", "share", "marks")) > 85
    assert scores["mood"]["passes"] == pytest.approx(scores["colour"]["passes"], rel=0.05)
    assert train(toy, tmp_path / "alone", *settings, "train.share_rows=false")["tasks"]["mood"]["score"] < 75


def test_an_epoch_passes_over_the_table_once(toy, tmp_path):
    steps = [loop_of(planned(toy, f"train.share_rows={flag}")).steps for flag in ("true", "false")]
    assert steps[0] < steps[1] / 3
    sparse = [f"task.{name}.max_rows=10" for name in ("mood", "share", "marks")]
    own = planned(toy, "train.epochs=1", "train.accumulation=1", "train.batch_size=1", *sparse)
    assert loop_of(own).steps == pytest.approx(len(own.tasks[0].train) + len(own.tasks[4].train), abs=3)


def test_it_resumes_bit_for_bit(toy, tmp_path):
    train(toy, tmp_path / "whole", "train.steps=6")
    with signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "cut", "--set", "train.steps=6") == 143
    train(toy, tmp_path / "cut", "train.steps=6", resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_meta_run_refuses_it(toy, capsys):
    assert wcacl("check", toy, "--set", "meta.steps=1") == 2
    assert "train.share_rows does not go with [meta]" in capsys.readouterr().err

"""A kill costs minutes, however long a thousand steps take."""

from itertools import count

import pytest
from toy_run import assert_same_run, train, write_experiment

from wcacl_fast.run import keeping
from wcacl_fast.training.loop import Loop


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("keys", "seconds_a_step", "resumed_at"),
    [
        ({"steps": 12}, 50, 6),
        ({"steps": None, "minutes": 10}, 8, 4),
        ({"steps": 12, "checkpoint_every": 0}, 50, 0),
    ],
    ids=str,
)
def test_a_killed_run_goes_on_from_a_recent_step(
    tmp_path, monkeypatch, capsys, keys, seconds_a_step, resumed_at
):
    toy, advance, steps, now = write_experiment(tmp_path, ("moods",), train=keys), Loop.advance, count(1), [0]

    def slowly(loop):
        if (step := next(steps)) == 8:
            raise Killed
        advance(loop)
        now[0] = step * seconds_a_step

    monkeypatch.setattr("wcacl_fast.fitting.stages.steps_that_fit", lambda *given: 12)
    monkeypatch.setattr("wcacl_fast.training.schedule.Schedule.revise", lambda *given: None)
    monkeypatch.setattr(keeping, "monotonic", lambda: now[0])
    monkeypatch.setattr(Loop, "advance", slowly)
    with pytest.raises(Killed):
        train(toy, tmp_path / "killed")
    train(toy, tmp_path / "killed", resume=True)
    assert f"Resuming at step {resumed_at}" in capsys.readouterr().err
    train(toy, tmp_path / "whole", "train.checkpoint_every=0")
    assert_same_run(tmp_path / "killed", tmp_path / "whole")

import numpy as np
import pytest

from wcacl_fast import make_strategy


def warnings_of(caplog, losses, rounds=400, **options):
    strategy = make_strategy("worst-case", [100] * len(losses), **options)
    for _ in range(rounds):
        tasks = strategy.propose()
        strategy.choose(tasks, np.array(losses)[tasks])
    return caplog.messages


@pytest.mark.parametrize(
    ("losses", "phi"), [([0.7, 1e6, 0.7], 0.5), ([0.7, 1e6], 0), ([0.7, 2.3, *[0.7] * 6], 1)]
)
def test_a_capture_is_reported_once(caplog, losses, phi):
    [message] = warnings_of(caplog, losses, phi=phi)
    assert message.startswith("Task 1 has captured")
    assert '"robust"' in message


@pytest.mark.parametrize("losses", [[5.0], [0.3, 1.1], [0.6, 0.3, 0.5, 0.9, 0.5, 1.1, 0.6, 0.7]])
def test_a_task_that_is_merely_the_hardest_is_not(caplog, losses):
    assert warnings_of(caplog, losses, rounds=3000) == []


def test_a_late_capture_is_reported_too(caplog):
    strategy = make_strategy("worst-case", [100] * 3)
    for losses, warnings in (([1, 1, 1], 0), ([1e-4, 1e-4, 1], 1)):
        for _ in range(1200):
            tasks = strategy.propose()
            strategy.choose(tasks, np.array(losses)[tasks])
        assert len(caplog.messages) == warnings


def test_a_short_run_is_told_too(caplog):
    [message] = warnings_of(caplog, [0.01, 40.0], rounds=20, phi=1)
    assert message.startswith("Task 1 has captured")

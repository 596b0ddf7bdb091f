import itertools
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling.curriculum_model import CurriculumModel

import wcacl_fast
from wcacl_fast import Curriculum
from wcacl_fast.errors import InputError

ROOT = Path(__file__).parents[2]
LARGEST = sys.float_info.max


@st.composite
def arguments(draw):
    n = draw(st.integers(1, 9))
    weights = st.lists(st.sampled_from([0, 0.1, 1, 3]), min_size=n, max_size=n).filter(any)
    return {
        "n_tasks": n,
        "phi": draw(st.floats(0, 1)),
        "gamma": draw(st.floats(0, 1)),
        "draws": draw(st.none() | st.integers(0, 25)),
        "capacity": draw(st.sampled_from([1, 2, 7, 50])),
        "task_weights": draw(st.none() | weights),
        "seed": draw(st.integers(0, 2**64 - 1)),
    }


def play(curriculum, task_losses):
    tasks = curriculum.propose()
    return curriculum.choose(np.arange(len(tasks)), np.asarray(task_losses)[tasks])[0]


def shares(curriculum, task_losses, rounds=10_000):
    chosen = [play(curriculum, task_losses) for _ in range(rounds)]
    return np.bincount(chosen, minlength=len(task_losses)) / rounds


@given(arguments(), st.sampled_from(["spread", "tied", "zero"]))
def test_every_round_equals_the_model(arguments, kind):
    curriculum, model = Curriculum(**arguments), CurriculumModel(**arguments)
    rng, counter = np.random.default_rng(arguments["seed"]), itertools.count(-50)
    for _ in range(60):
        tasks = model.propose()
        assert curriculum.propose().tolist() == curriculum.propose().tolist() == tasks
        event = rng.random()
        if event < 0.05:
            curriculum.skip()
        elif event < 0.08:
            curriculum.new_epoch()
            model.new_epoch()
            curriculum.phi = model.phi = rng.random()
        else:
            ids, size = [next(counter) for _ in tasks], len(tasks)
            losses = {"spread": rng.lognormal(0, 2, size), "tied": [1] * size, "zero": [0] * size}[kind]
            task, batches = curriculum.choose(ids, losses)
            assert (task, batches.tolist()) == model.choose(ids, losses)
        assert curriculum.dropped.tolist() == model.dropped
        assert curriculum.queue_lengths.tolist() == [len(queue) for queue in model.queues]
        assert np.allclose(curriculum.mean_losses, model.mean_losses, rtol=1e-14, atol=0)
        assert np.allclose(curriculum.policy, model.policy, rtol=1e-9, atol=0)


@given(arguments())
def test_every_batch_is_trained_or_dropped_once(arguments):
    curriculum, rng = Curriculum(**arguments), np.random.default_rng(0)
    owners, returned = [], []
    for _ in range(40):
        tasks = curriculum.propose().tolist()
        task, batches = curriculum.choose(len(owners) + np.arange(len(tasks)), rng.random(len(tasks)))
        owners += tasks
        assert {owners[batch] for batch in batches} == {task}
        assert batches.tolist() == sorted(batches)
        returned += [*batches, *curriculum.dropped]
    curriculum.new_epoch()
    assert sorted([*returned, *curriculum.dropped]) == list(range(len(owners)))


def test_worked_example():
    candidates = (Curriculum(3, phi=1, gamma=0.3, draws=4, seed=seed) for seed in range(2000))
    curriculum = next(c for c in candidates if c.propose().tolist() == [0, 1, 2, 0, 0, 2, 0])
    task, batches = curriculum.choose(range(7), [9, 1, 1, 9, 9, 1, 9])
    assert (task, batches.tolist()) == (0, [0, 3, 4, 6])
    assert curriculum.policy == pytest.approx([0.390319, 0.315074, 0.294607], abs=1e-6)


@pytest.mark.parametrize(
    ("options", "losses", "expected"),
    [
        ({"phi": 0}, [1, 2, 5], [1 / 8, 2 / 8, 5 / 8]),
        ({"phi": 0.5}, [1, 2, 5], [1 / 16, 2 / 16, 13 / 16]),
        ({"phi": 1}, [1, 2, 5], [0, 0, 1]),
        ({"phi": 1}, [1, 2, 2], [0, 1, 0]),
        ({"phi": 1}, [0, 0, 0], [1 / 3, 1 / 3, 1 / 3]),
        ({"phi": 0, "task_weights": [6, 1, 0]}, [1, 2, 5], [3 / 4, 1 / 4, 0]),
        ({"phi": 0, "task_weights": [6, 0, 1]}, [0, 0, 0], [1 / 2, 0, 1 / 2]),
        ({"phi": 0, "task_weights": [LARGEST] * 3}, [LARGEST / 2, LARGEST, LARGEST], [0.2, 0.4, 0.4]),
        ({"phi": 0}, [1e-320, 3e-320, 0], [1 / 4, 3 / 4, 0]),
    ],
)
def test_shares_of_rounds(options, losses, expected):
    assert shares(Curriculum(3, **options), losses) == pytest.approx(expected, abs=0.02)


def test_the_bandit_learns_to_propose_the_worst_task():
    curriculum = Curriculum(4, phi=1, gamma=0.2)
    shares(curriculum, [1, 1, 3, 1])  # long enough to overflow plain weights
    assert curriculum.policy == pytest.approx([0.05, 0.05, 0.85, 0.05])


def test_a_slow_task_gets_the_training_that_evens_the_losses():
    curriculum, rates, trained = Curriculum(3, phi=1, capacity=5), np.array([4e-3, 2e-3, 1e-3]), np.zeros(3)
    for _ in range(1000):
        tasks = curriculum.propose()
        task, batches = curriculum.choose(tasks, np.exp(-rates * trained)[tasks])
        trained[task] += len(batches)
    assert trained / trained.sum() == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.01)


def test_a_loss_that_has_left_its_queue_leaves_no_trace():
    curriculum = Curriculum(2, phi=1, draws=0, capacity=2)
    for loss in [LARGEST, LARGEST, 0.1, 0.1]:
        play(curriculum, [LARGEST, loss])
        assert np.isfinite(curriculum.mean_losses).all()
    assert curriculum.mean_losses.tolist() == [0, 0.1]


@pytest.mark.parametrize("id_type", ["i1", "u1", "i2", "i4", ">i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("loss_type", ["i4", "u1", "f2", "f4", ">f8", "longdouble"])
def test_any_dtype_and_stride(id_type, loss_type):
    curriculum = Curriculum(3, phi=1, draws=0)
    curriculum.propose()
    task, batches = curriculum.choose(np.arange(6, dtype=id_type)[::2], np.array([1, 7, 2], loss_type)[::-1])
    assert (task, batches.tolist(), curriculum.mean_losses.tolist()) == (1, [2], [2, 0, 1])


def test_results_belong_to_the_caller():
    curriculum = Curriculum(1)
    curriculum.propose()[:] = 9
    assert curriculum.propose().tolist() == [0, 0, 0]
    _, batches = curriculum.choose([-(2**63), 0, 2**63 - 1], [1, 1, 1])
    play(curriculum, [1])
    assert batches.tolist() == [-(2**63), 0, 2**63 - 1]


@pytest.mark.parametrize(
    ("ids", "losses", "message"),
    [
        ([1], [1, 1], "ids must have one entry per proposal: 2, not 1"),
        ([], [], "ids must have one entry per proposal: 2, not 0"),
        ([1, 2], [1, 1, 1], "losses must have one entry per proposal: 2, not 3"),
        ([1, 2], [1, np.nan], r"losses\[1\], of task 1, is nan"),
        ([1, 2], [1, np.inf], "is inf"),
        ([1, 2], [1, -1e-30], "is negative"),
        *[([1, 2], losses, "losses must be") for losses in (None, 1.0, ["1", "2"], [1, None], [1j, 1])],
        *[(ids, [1, 1], "ids must be") for ids in ([1, 2.5], [[1, 2]], [1, [2]], "12", [1, 2**64], None)],
        (np.array([1, 2**63], np.uint64), [1, 1], "ids must be"),
    ],
)
def test_a_refused_round_changes_nothing(ids, losses, message):
    curriculum = Curriculum(2, draws=0, capacity=1)
    shares(curriculum, [1, 2], rounds=3)
    curriculum.propose()
    before = curriculum.state_dict()
    with pytest.raises(InputError, match=message):
        curriculum.choose(ids, losses)
    assert curriculum.state_dict() == before


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n_tasks", [0, -1, 2.5, "3", True, None, 1_000_001, 2**70]),
        ("phi", [-0.1, 1.1, np.nan, np.float32("inf"), "1", None, 10**400]),
        ("gamma", [-0.1, 1.1, np.nan]),
        ("draws", [-1, 0.5, 10_000_001]),
        ("capacity", [0, -1, 25_000_001, 2**63 - 1]),
        ("task_weights", [[], [1], [0, 0], [1, -1], [1, np.inf], [[1, 1]], "11", 1, {0: 1, 1: 1}]),
        ("seed", [-1, 2**64, 0.5, None]),
    ],
)
def test_a_bad_argument_is_named(name, values):
    for value in values:
        with pytest.raises(InputError, match=name):
            Curriculum(**{"n_tasks": 2, name: value})


def test_a_bad_phi_is_not_set():
    curriculum = Curriculum(np.int8(2), phi=np.float32(0.25))
    with pytest.raises(InputError, match="phi"):
        curriculum.phi = 2
    assert curriculum.phi == 0.25


def test_the_import_needs_numpy_alone():
    code = (
        "import sys, numpy; before = set(sys.modules); import wcacl_fast;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert set(imported) - {"numpy"} == {"wcacl_fast"}


def test_the_version_is_the_package_s():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert wcacl_fast.__version__ == project["version"]


def test_the_manual_s_example_favours_its_hardest_task():
    example = (ROOT / "docs/sampler.md").read_text(encoding="utf-8").split("```python")[-1].split("```")[0]
    names = {}
    exec(example, names)
    assert names["trained"].argmax() == names["difficulty"].argmax()

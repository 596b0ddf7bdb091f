"""`train.minutes`: a run ends on time with a whole schedule, and can be resumed and repeated."""

import json
import random

import pytest
import transformers
from toy_run import assert_same_run, in_format, lines, signal_after, train, wcacl, write_experiment

from wcacl_fast.config.file import load_experiment
from wcacl_fast.fitting import planning
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.run import keeping
from wcacl_fast.run.checkpoints import Checkpoint
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.schedule import Schedule

SECONDS, RATE = 36, 3e-3


class Clock:
    """On it a step takes 0.05 s, and 0.5 ms for each token, times `slowness` of the seconds so far."""

    def __init__(self):
        self.steps, self.slowness, self.aside = [], lambda _: 1, 0

    def now(self):
        return sum(self.steps) + self.aside

    def slowed(self, function, seconds_of):
        def slowly(*given, **named):
            self.aside += seconds_of(*given)
            return function(*given, **named)

        return slowly


@pytest.fixture
def clock(monkeypatch):
    advance, clock = Loop.advance, Clock()

    def timed(loop):
        before = loop.total("tokens")
        advance(loop)
        clock.steps.append((0.05 + (loop.total("tokens") - before) / 2000) * clock.slowness(clock.now()))

    monkeypatch.setattr(Loop, "advance", timed)
    monkeypatch.setattr("wcacl_fast.clock.perf_counter", clock.now)
    return clock


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    settings = {"steps": None, "minutes": SECONDS / 60, "log_every": 1, "epochs": 3}
    return write_experiment(tmp_path_factory.mktemp("toy"), ("moods", "early"), train=settings)


def plans(run):
    return load_experiment(run / "experiment.toml").train.plans


SLOWNESS = {
    "steady": lambda _: 1,
    "slower after the trial": lambda now: 1 if now < 4 else 2,
    "faster after the trial": lambda now: 2 if now < 6 else 1,
    "ever slower": lambda now: 1 + now / 20,
    "slower near the end": lambda now: 1 if now < 30 else 2,
}


@pytest.mark.parametrize("machine", SLOWNESS)
def test_the_time_is_kept_with_a_whole_schedule(toy, tmp_path, clock, machine):
    clock.slowness = SLOWNESS[machine]
    train(toy, tmp_path / "run", "sampler.strategy=sqrt")
    assert clock.now() == pytest.approx(SECONDS, rel=0.05)
    logged = lines(tmp_path / "run")
    rates = [line["lr"] for line in logged]
    falling = rates[rates.index(max(rates)) :]
    assert max(rates) == pytest.approx(RATE, rel=0.02) and falling == sorted(falling, reverse=True)
    assert rates[-1] < RATE / (40 if machine == "steady" else 15)
    assert [line["epoch"] for line in logged if "dev" in line] == [1, 2, 3] and "dev" in logged[-1]


def test_loading_saving_and_scoring_count_and_downloads_do_not(toy, tmp_path, clock, monkeypatch):
    def by_the_row(model, examples, task):
        return examples.n_rows / 8

    monkeypatch.setattr(planning, "read_tasks", clock.slowed(planning.read_tasks, lambda *_: 6))
    monkeypatch.setattr(keeping, "save", clock.slowed(keeping.save, lambda *_: 0.2))
    monkeypatch.setattr(NetworkModel, "logits", clock.slowed(NetworkModel.logits, by_the_row))
    auto = transformers.AutoTokenizer
    monkeypatch.setattr(auto, "from_pretrained", clock.slowed(auto.from_pretrained, lambda *_: 1000))
    train(toy, tmp_path / "run", "train.eval_every=0")
    assert clock.aside - 1000 > SECONDS / 3
    assert clock.now() - 1000 == pytest.approx(SECONDS, rel=0.05)


@pytest.mark.parametrize("resumed_by", ["the first file", "its own file"])
def test_a_resumed_run_keeps_its_time_and_equals_its_repetition(toy, tmp_path, clock, resumed_by):
    cut, clock.slowness = tmp_path / "cut", SLOWNESS["ever slower"]
    with signal_after(40):
        assert wcacl("train", toy, "--out", cut) == 143
    in_trial = len(clock.steps) - len(lines(cut))
    file = toy if resumed_by == "the first file" else cut / "experiment.toml"
    steps = train(file, cut, resume=True)["train"]["steps"]
    assert len(clock.steps) == in_trial + steps  # no second trial
    assert clock.now() == pytest.approx(SECONDS, rel=0.05)
    assert plans(cut)[1][0] < 40 - in_trial < plans(cut)[-1][0]  # it planned anew before and after
    assert train(file, cut, resume=True)["train"]["steps"] == steps

    train(cut / "experiment.toml", tmp_path / "whole")
    assert_same_run(cut, tmp_path / "whole")


@pytest.mark.parametrize(
    ("slowness", "cut_every"), [(1.5, 0.03), (1 / 30, 0.5), (1 / 4, 0.5), (4, 0.5), (30, 0.5), (5, 1)]
)
def test_the_time_is_kept_in_short_slices_and_on_another_machine(slowness, cut_every):
    """The speed changes at half time."""
    schedule, step, spent, cuts, looks = Schedule([[0, 3000]], 1), 0, 0, 0, 0
    while step < schedule.steps:
        step, spent = step + 1, spent + (slowness if spent >= 0.5 else 1) / 3000
        if schedule.wants_the_time(step):
            schedule.revise(step, spent)
            looks += 1
        if spent // cut_every > cuts and spent < 0.99:
            schedule, cuts = Schedule(schedule.plans, 1), cuts + 1
    assert spent == pytest.approx(1, rel=0.03)
    assert schedule.position(step - 1) > 0.97 * 3000
    assert looks < 55 + 20 * (cuts + 1)


def test_steps_cannot_be_given_to_a_timed_run_that_is_resumed(toy, tmp_path, clock, capsys):
    with signal_after(20):
        assert wcacl("train", toy, "--out", tmp_path) == 143
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    steps = f"train.steps={Checkpoint(checkpoint).state['loop']['plans'][0][1]}"
    assert wcacl("train", tmp_path / "experiment.toml", "--out", tmp_path, "--resume", "--set", steps) == 2
    assert "train.steps" in capsys.readouterr().err.splitlines()[-1]


def test_other_steps_overrule_a_runs_plans(toy, tmp_path, clock, capsys):
    clock.slowness = SLOWNESS["slower after the trial"]
    train(toy, tmp_path / "timed")
    assert len(plans(tmp_path / "timed")) > 1
    train(tmp_path / "timed" / "experiment.toml", tmp_path / "again", "train.steps=20")
    assert capsys.readouterr().err.count("train.steps overrides train.minutes") == 1
    train(toy, tmp_path / "plain", "train.steps=20")
    assert_same_run(tmp_path / "again", tmp_path / "plain")


def test_a_run_that_began_before_there_were_plans_keeps_its_steps(toy, tmp_path, clock):
    with in_format(3), signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "cut", "--set", "train.steps=9") == 143
    assert train(toy, tmp_path / "cut", resume=True)["train"]["steps"] == 9


def test_a_timed_run_that_recorded_its_first_plan_goes_on(toy, tmp_path, clock):
    with in_format(4), signal_after(30):
        assert wcacl("train", toy, "--out", tmp_path) == 143
    record = json.loads((tmp_path / "run.json").read_text())
    record["experiment"]["train"]["plans"] = [[0, 170]]
    (tmp_path / "run.json").write_text(json.dumps(record))
    train(toy, tmp_path, resume=True)
    assert clock.now() == pytest.approx(SECONDS, rel=0.05)


def test_meta_steps_keep_the_time_too_and_can_be_repeated(toy, tmp_path, clock):
    train(toy, tmp_path / "timed", "meta.inner_steps=1", "meta.tasks_per_step=2", "train.minutes=0.2")
    assert clock.now() == pytest.approx(12, rel=0.1)
    train(tmp_path / "timed" / "experiment.toml", tmp_path / "again")
    assert_same_run(tmp_path / "again", tmp_path / "timed")


@pytest.mark.parametrize("wrong", ["[[1,9]]", "[[0,9],[9,12]]", "[[0,9],[4,4]]", "[[0,9],[4,8],[3,9]]"])
def test_impossible_plans_are_refused(toy, capsys, wrong):
    assert wcacl("check", toy, "--set", f"train.plans={wrong}") == 2
    assert "`plans` are not those of any run" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_a_new_plan_leaves_the_past_alone_and_ends_the_schedules(seed):
    rng = random.Random(seed)
    schedule, walked = Schedule([[0, first := rng.randint(1, 60)]]), []
    assert list(map(schedule.position, range(first + 1))) == list(range(first + 1))
    while (step := len(walked)) < schedule.steps:
        if step and rng.random() < 0.1:
            schedule.plans.append([step, step + rng.randint(1, 30)])
        walked.append(schedule.position(step))
    assert list(map(schedule.position, range(step + 1))) == [*walked, first]
    assert walked == sorted(walked) and walked[-1] < first

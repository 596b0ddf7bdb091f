import json
import tomllib
from statistics import fmean, stdev

import pytest
from toy_run import assert_same_run, contents, results, signal_after, train, wcacl, write_experiment

from wcacl_fast.run.folder import Run
from wcacl_fast.run.parts import folder_name
from wcacl_fast.scoring.appraisal import APPRAISAL
from wcacl_fast.workflows.compare.summary import p_value, summarise, verdict


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"), ("colours", "moods"), train={"steps": 6})


def compare(toy, out, *flags):
    assert wcacl("compare", toy, "--out", out, *flags) == 0
    return results(out)["strategies"]


def test_rows_are_the_mean_and_spread_of_ordinary_runs(toy, tmp_path, capsys):
    rows = compare(toy, tmp_path / "out", "--strategies", "uniform,worst-case:phi=1", "--seeds", "2")
    assert "±" in capsys.readouterr().out and list(rows) == ["uniform", "worst-case:phi=1"]
    row = rows["worst-case:phi=1"]
    runs = [results(tmp_path / "out" / run) for run in row["runs"]]
    averages = [run["average"] for run in runs]
    assert (row["average"], row["std"], row["worst"]) == (
        fmean(averages),
        stdev(averages),
        fmean(r["worst"] for r in runs),
    )
    train(toy, tmp_path / "alone", "seed=1", "sampler.phi=1")
    assert_same_run(tmp_path / "alone", tmp_path / "out" / row["runs"][1], ignored=APPRAISAL)


def test_it_runs_the_log_of_counterfactual_and_a_model_per_task_and_transfers(toy, tmp_path):
    targets = toy.with_name("targets.toml")
    targets.write_text(
        "transfer.fractions = [0]\n[[task]]\nname = 'again'\nhead = 'moods'\n"
        "train = 'moods-train.csv'\ndev = 'moods-dev.csv'\n"
    )
    rows = compare(
        toy, tmp_path, "--strategies", "counterfactual,single-task", "--seeds", "1", "--transfer", targets
    )
    fitted = tomllib.loads((tmp_path / "counterfactual/seed-0/experiment.toml").read_text())["sampler"]["log"]
    assert fitted == str(tmp_path / "counterfactual/seed-0-log")
    alone = [results(tmp_path / run) for run in rows["single-task"]["runs"]]
    assert [(*run["tasks"], run["train"]["steps"]) for run in alone] == [("colours", 4), ("moods", 2)]
    for row in rows.values():
        assert row["transfer"]["0"]["average"] == row["tasks"]["moods"]["score"]


def test_new_seeds_are_transferred_by_the_recipe_of_the_first(toy, tmp_path):
    targets, out = toy.with_name("later.toml"), tmp_path / "out"
    task = "transfer.fractions = [0]\n[[task]]\nname = 'again'\nhead = 'moods'\ntrain = 'moods-train.csv'\n"
    task += "dev = 'moods-dev.csv'\n"
    flags = "--set", "train.recipe=auto", "--strategies", "uniform", "--transfer", targets, "--resume"
    for seeds, recipe in (("1", "train.recipe = 'paper'\n"), ("2", "")):
        targets.write_text(recipe + task)
        compare(toy, out, *flags, "--seeds", seeds)
    assert Run(out / "uniform/seed-1/transfer").experiment().train.recipe == "paper"


def test_a_seed_resumes_by_its_own_choices(toy, tmp_path):
    """Jobs that start together decide each for itself, perhaps on unequal cards."""
    flags = "--set", "train.recipe=auto", "--strategies", "uniform", "--seeds", "2", "--resume"
    rows = compare(toy, tmp_path, *flags)
    record = json.loads((path := tmp_path / "uniform/seed-1/run.json").read_text())
    record["experiment"]["train"]["head_lr_factor"] = 3.0
    path.write_text(json.dumps(record))
    assert compare(toy, tmp_path, *flags) == rows


def test_jobs_give_the_same_table(toy, tmp_path):
    flags = "--vary", "train.lr=1e-4,1e-2", "--seeds", "2"
    one, two = (compare(toy, tmp_path / jobs, *flags, "--jobs", jobs) for jobs in ("1", "2"))
    assert list(one) == ["train.lr=1e-4", "train.lr=1e-2"]
    for name in one:
        assert one[name]["averages"] == pytest.approx(two[name]["averages"], abs=1e-3)


def test_a_failed_job_stops_the_comparison_with_its_own_message(toy, tmp_path, capsys):
    flags = "--vary", "model.max_length=16,99", "--seeds", "1", "--jobs", "2"
    assert wcacl("compare", toy, "--out", tmp_path, *flags) == 2
    assert "model.max_length is 99" in capsys.readouterr().err


def test_equal_time_becomes_as_many_steps_as_fit(toy, tmp_path, monkeypatch):
    with signal_after(-1) as taken:  # on this clock a step takes half a second
        monkeypatch.setattr("wcacl_fast.clock.perf_counter", lambda: len(taken) * 0.5)
        flags = "--strategies", "uniform,single-task", "--seeds", "1", "--seconds", "10"
        rows = compare(toy, tmp_path, *flags)
    assert [(row["steps"], row["seconds"]) for row in rows.values()] == [(20, pytest.approx(10, abs=0.1))] * 2
    (tmp_path / "results.json").unlink()
    assert compare(toy, tmp_path, *flags) == rows


def test_finished_runs_are_kept_and_seeds_can_be_added(toy, tmp_path):
    flags = "--strategies", "uniform,sqrt", "--seeds"
    with signal_after(8):
        assert wcacl("compare", toy, "--out", tmp_path, *flags, "1") == 143
    before = contents(tmp_path / "uniform/seed-0")
    with signal_after(-1) as taken:
        compare(toy, tmp_path, *flags, "1")
    assert taken == [3, 4, 5, 6]
    assert wcacl("compare", toy, "--out", tmp_path, *flags, "2") == 2
    assert compare(toy, tmp_path, *flags, "2", "--resume")["sqrt"]["seeds"] == 2
    assert contents(tmp_path / "uniform/seed-0") == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "nothing to compare"),
        (["--strategies", "uniform,robst"], "Did you mean 'robust'?"),
        (["--strategies", "uniform,uniform"], "twice"),
        (["--strategies", "uniform,fixed"], "sampler.probabilities"),
        (["--strategies", "worst-case:phi=2"], "sampler.phi is 2"),
        (["--vary", "sampler.phi"], "KEY=VALUE,VALUE"),
    ],
)
def test_a_mistake_is_found_before_any_run(toy, tmp_path, capsys, flags, words):
    assert wcacl("compare", toy, "--out", tmp_path / "out", *flags) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_verdicts():
    assert verdict(p_value([60.0, 61.0, 62.0], [61.0, 62.0, 63.0])) == "within noise"
    assert verdict(p_value([60.0, 60.1, 60.2], [61.0, 61.1, 61.2])) == "behind"
    assert verdict(p_value([60.0, 60.0], [60.0, 60.0])) == "within noise"
    assert verdict(p_value([10.0], [90.0])) == "one seed"


def test_names_become_distinct_folders_inside_the_run():
    names = [folder_name(name) for name in ("..", "a/b", "a%2Fb", "a:b", "a+b", "worst-case:phi=0.5")]
    assert names == ["%2E.", "a%2Fb", "a%252Fb", "a+b", "a%2Bb", "worst-case+phi=0.5"]


@pytest.mark.parametrize(
    ("strategies", "fraction", "words"),
    [(",", 0.5, "nothing to compare"), ("uniform", 0, "zero-shot"), ("single-task", 0.5, "exactly one task")],
)
def test_what_cannot_be_finished_is_refused_before_any_run(
    toy, tmp_path, capsys, strategies, fraction, words
):
    targets = toy.with_name("own-head.toml")
    targets.write_text(
        f"transfer.fractions = [{fraction}]\n[[task]]\nname = 'new'\ntrain = 'moods-train.csv'\n"
    )
    flags = "--strategies", strategies, "--transfer", targets
    assert wcacl("compare", toy, "--out", tmp_path / "out", *flags) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_lead_has_to_survive_the_number_of_comparisons():
    def verdict_among(rows):
        scores = [(61.0, 61.4, 61.8), (60.0, 60.3, 60.6), *[(1.0, 2.0, 3.0)] * (rows - 2)]
        outcome = {"worst": 0, "tasks": {}, "steps": 1, "seconds": 1, "runs": []}
        outcomes = {str(n): [outcome | {"average": x} for x in own] for n, own in enumerate(scores)}
        return summarise(outcomes)["strategies"]["1"]["verdict"]

    assert (verdict_among(2), verdict_among(4)) == ("behind", "within noise")

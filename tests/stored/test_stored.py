"""What any release has stored still opens, whole."""

import json
from pathlib import Path

import pytest
from stored import sample
from toy_kinds import nearly
from toy_run import lines, results, signal_after, wcacl

from wcacl_fast import api
from wcacl_fast.run.folder import Run

SAMPLES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(scope="module", params=SAMPLES, ids=lambda path: path.stem)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    sample.unpack(request.param, folder)
    return folder


@pytest.fixture(scope="module")
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_the_first_release_has_its_sample():
    assert SAMPLES[0].stem == "0.1.0"


@pytest.mark.parametrize("run", ["finished", "experts"])
def test_a_model_gives_the_answers_that_it_gave(stored, expected, run):
    assert sample.answers(stored / run) == nearly(expected[run])
    assert api.load_run(stored / run).evaluate()["tasks"].keys() == expected[run].keys()


@pytest.mark.parametrize("stored", SAMPLES[1:], ids=lambda path: path.stem, indirect=True)
def test_a_pooled_model_gives_its_answers_and_finds_its_held_out_rows(stored, expected):
    assert sample.answers(stored / "pooled") == nearly(expected["pooled"])
    file = stored / "toy" / "tones-train.csv"
    header, *rows = file.read_text().splitlines()
    file.with_name("turned.csv").write_text("\n".join([header, *reversed(rows)]))
    run = api.load_run(stored / "pooled", [f"task.tones.train={file.with_name('turned.csv')}"])
    assert run.evaluate()["tasks"] == nearly(results(stored / "pooled")["tasks"])


@pytest.mark.parametrize("stored", SAMPLES[2:], ids=lambda path: path.stem, indirect=True)
def test_adapters_inherited_tasks_and_a_calibration_answer_as_they_did(stored, expected):
    for run in ("added", "pals"):
        assert sample.answers(stored / run) == nearly(expected[run])
        assert wcacl("report", stored / run) == 0
    inherited = api.load_run(stored / "added").predict(stored / "toy" / "moods-train.csv", "moods")
    assert list(inherited)[:3] == nearly(expected["pooled"]["moods"])


@pytest.mark.parametrize("stored", SAMPLES[3:], ids=lambda path: path.stem, indirect=True)
def test_heads_that_compare_texts_answer_as_they_did(stored, expected):
    for run in ["aligned", *expected.keys() & {"layered"}]:  # the latter since 0.6.0
        assert sample.answers(stored / run) == nearly(expected[run])


@pytest.mark.parametrize("stored", SAMPLES[5:], ids=lambda path: path.stem, indirect=True)
def test_a_cross_validated_run_keeps_its_answers_and_its_scores(stored, expected):
    assert sample.answers(stored / "folded") == nearly(expected["folded"])
    assert api.load_run(stored / "folded").evaluate()["tasks"] == nearly(results(stored / "folded")["tasks"])


@pytest.mark.parametrize("stored", SAMPLES[5:], ids=lambda path: path.stem, indirect=True)
@pytest.mark.parametrize("run", ["teacher", "student"])
def test_a_run_remembers_the_unlabelled_rows_that_taught_it(stored, expected, run):
    assert sample.answers(stored / run) == nearly(expected[run])
    texts = (stored / "inbox.csv").read_text().splitlines()[1:]
    scores = api.load_run(stored / run).evaluate(data=[(text, "sad") for text in texts])
    assert scores["scored_on"] == "training"
    assert wcacl("report", stored / run) == 0


@pytest.mark.parametrize("stored", SAMPLES[6:], ids=lambda path: path.stem, indirect=True)
def test_a_run_describes_its_tasks_with_their_heads(stored):
    records = Run(stored / "added").task_records()
    assert [record.head.name for record in records] == ["pairs", "moods", "tones"]
    assert records[0].config.head_type == "san" and records[1].held_out is not None


def test_a_run_keeps_the_recipe_that_it_had(stored):
    assert Run(stored / "finished").experiment().train.recipe == "paper"


def test_a_checkpoint_ends_where_its_run_did(stored):
    with signal_after(-1) as taken:
        assert wcacl("train", "--out", stored / "stopped", "--resume") == 0
    assert taken == [5, 6]
    resumed, whole = ([line["tasks"] for line in lines(stored / run)] for run in ("stopped", "finished"))
    assert resumed == nearly(whole)


def test_workflows_continue_without_training_again(stored):
    toy, compared = stored / "toy" / "toy.toml", stored / "compared"
    commands = {
        "compared": ["compare", toy, "--strategies", "uniform", "--seeds", 1, "--seconds", 0.02],
        "transferred": ["transfer", compared / "uniform" / "seed-0", toy, "--set", "transfer.fractions=[0]"],
    }
    for name, command in commands.items():
        before = results(stored / name)
        (stored / name / "results.json").unlink()
        with signal_after(-1) as taken:
            assert wcacl(*command, "--out", stored / name) == 0
        assert not taken and before.items() <= results(stored / name).items()


@pytest.mark.parametrize("run", ["finished", "experts", "compared", "transferred"])
def test_a_report_can_be_written_again(stored, run):
    assert wcacl("report", stored / run) == 0
    assert "moods" in (page := (stored / run / "report.html").read_text()) or "tagging" in page


def test_samplers_continue(expected):
    for name, saved in expected["samplers"].items():
        sampler = sample.sampler(name)
        sampler.load_state_dict(saved["state"])
        assert sample.choices(sampler, seed=1) == saved["next"], name
    loader = sample.loader()
    loader.load_state_dict(expected["loader"]["state"])
    assert sample.epoch(loader) == expected["loader"]["next"]

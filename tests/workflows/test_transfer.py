import pytest
import tomli_w
from toy_run import contents, results, signal_after, train, wcacl, write_experiment


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    toy = write_experiment(
        tmp_path_factory.mktemp("toy"), ("moods", "tones"), train={"steps": 30, "lr": 1e-2}
    )
    train(toy, toy.parent / "run")
    return toy.parent / "run"


def targets(run, folder, **task):
    """The rows of `moods`, under other label names that sort the other way round."""
    for split in ("train", "dev"):
        text = (run.parent / f"moods-{split}.csv").read_text()
        (folder / f"{split}.csv").write_text(text.replace(",sad", ",down").replace(",glad", ",up"))
    experiment = {
        "train": {"recipe": "paper", "lr": 2e-2, "epochs": 1, "precision": "fp32"},
        "transfer": {"fractions": [0, 0.5], "repeats": 2},
        "task": [{"name": "new", "train": "train.csv", "dev": "dev.csv", **task}],
    }
    (folder / "targets.toml").write_text(tomli_w.dumps(experiment))
    return folder / "targets.toml"


def test_zero_shot_matches_labels_by_name_and_few_shot_learns(run, tmp_path, capsys):
    before = contents(run)
    for name, (down, up) in {"right": ("sad", "glad"), "wrong": ("glad", "sad")}.items():
        experiment = targets(run, tmp_path, head="moods", label_map={"down": down, "up": up})
        with signal_after(-1) as taken:
            assert wcacl("transfer", run, experiment, "--out", tmp_path / name) == 0
        assert taken == [*range(1, 21)] * 2  # two repeats of the least number of steps
    right, wrong = (results(tmp_path / name)["settings"] for name in ("right", "wrong"))
    assert right["0"]["average"] == results(run)["tasks"]["moods"]["score"] > 90
    assert wrong["0"]["average"] < 10 < 60 < wrong["0.5"]["average"]
    assert (
        wrong["0.5"]["tasks"]["new"]["train_rows"] == 14 and len(wrong["0.5"]["tasks"]["new"]["scores"]) == 2
    )
    assert "zero-shot" in capsys.readouterr().out and contents(run) == before


def test_a_repeat_does_not_depend_on_those_before_and_finished_ones_are_kept(run, tmp_path):
    experiment = targets(run, tmp_path, head="tones", label_map={"down": "sad", "up": "glad"})
    arguments = "transfer", run, experiment, "--set", "train.lr=3e-4", "--out"
    assert wcacl(*arguments, tmp_path / "whole") == 0
    with signal_after(25, 2):
        assert wcacl(*arguments, tmp_path / "parts") == 130
    with signal_after(-1) as taken:
        assert wcacl(*arguments, tmp_path / "parts") == 0
    assert len(taken) == 20 and results(tmp_path / "parts") == results(tmp_path / "whole")


@pytest.mark.parametrize(
    ("task", "words"),
    [({"head": "moods"}, ["'down'", "'up'", "'glad'", "'sad'"]), ({}, ["zero-shot", "`head`", "'tones'"])],
)
def test_a_missing_mapping_is_refused(run, tmp_path, capsys, task, words):
    assert wcacl("transfer", run, targets(run, tmp_path, **task), "--out", tmp_path / "out") == 2
    message = capsys.readouterr().err
    assert [word for word in words if word not in message] == [] and not (tmp_path / "out").exists()


def test_a_test_file_is_what_is_scored(run, tmp_path):
    mapping = {"down": "sad", "up": "glad"}
    experiment = targets(run, tmp_path, head="moods", label_map=mapping, test="test.csv")
    (tmp_path / "test.csv").write_text("text,label\nj k l j,up\nm n o m,down\n")  # both are wrong
    assert (
        wcacl("transfer", run, experiment, "--set", "transfer.fractions=[0]", "--out", tmp_path / "out") == 0
    )
    scores = results(tmp_path / "out")["settings"]["0"]["tasks"]["new"]
    assert (scores["examples"], scores["score"]) == (2, 0)

"""Each mistake gets one line that names its place and its remedy, before anything is written."""

import pytest
from toy_run import contents, train, wcacl, write_experiment


@pytest.fixture
def toy(tmp_path):
    return write_experiment(tmp_path, ("colours", "moods"), train={"steps": 1})


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert wcacl(*arguments) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.startswith("error: ") and output.err.count("\n") == 1
    return output.err


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.lrr=1", ["--set train.lrr", "Did you mean 'lr'?"]),
        ("lr=1", ["Did you mean 'train.lr'?"]),
        ("sampler.phi=1.5", ["sampler.phi is 1.5", "less than or equal to 1"]),
        ("train.lr=nan", ["train.lr", "finite"]),
        ("train.steps=many", ["train.steps is 'many'", "integer"]),
        ("sampler.strategy=worst", ["sampler.strategy", "'worst-case'"]),
        ("sampler.strategy=fixed", ["sampler.probabilities", "'colours'"]),
        ("sampler.strategy=counterfactual", ["sampler.log"]),
        ("train.patience=2", ["keep_best"]),
        ("train.keep_best=mood", ["Did you mean 'moods'?"]),
        ("train.precision=fp16", ["needs a GPU"]),
        ("train.cuda_graphs=true", ["needs a GPU"]),
        ("meta.focus=color", ["meta.focus", "Did you mean 'colours'?"]),
        ("model.max_length=65", ["model.max_length is 65", "64 or less"]),
        ("task.moods.max_length=65", ["task.moods.max_length is 65"]),
        ("model.encoder=./absent", ["model.encoder", "absent"]),
        ("task.moods.train=absent.csv", ["absent.csv"]),
        ("task.moods.label=lable", ["moods-train.csv", "'lable'", "'label'"]),
        ("task.mood.weight=2", ["Did you mean 'moods'?"]),
        ("train.lr", ["KEY=VALUE"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_setting(toy, tmp_path, capsys, monkeypatch, override, words):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    message = refusal(capsys, "train", toy, "--out", tmp_path / "run", "--set", override)
    assert [word for word in words if word not in message] == []
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("moods-train.csv", "text,label\na,sad\nb,glad,more\n", ["moods-train.csv", "line 3"]),
        ("moods-train.csv", "text,label\n", ["moods-train.csv", "no labelled rows"]),
        ("moods-dev.csv", "text,label\na,sad\nb,mad\n", ["moods-dev.csv", "line 3", "'mad'"]),
        ("moods-dev.csv", "text,label\na,\x1b[2Jsad\n", ["\\x1b[2Jsad"]),
        ("toy.toml", "[train\n", ["toy.toml", "line 1"]),
        ("toy.toml", "[train]\nsteps = 1\n", ["toy.toml", "add a [glue] or a [[task]]"]),
        ("toy.toml", "[task]\nname = 'a'\n", ["double brackets"]),
        ("toy.toml", "[glue]\ntasks = ['SST2']\n", ["Did you mean 'SST-2'?"]),
    ],
)
@pytest.mark.parametrize("command", ["train", "check"])
def test_a_wrong_file(toy, tmp_path, capsys, monkeypatch, command, name, content, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(content)
    message = refusal(capsys, command, toy)
    assert [word for word in words if word not in message] == []
    assert not (tmp_path / "runs").exists()


def test_a_run_is_never_overwritten(toy, tmp_path, capsys):
    train(toy, tmp_path / "run")
    before = contents(tmp_path / "run")
    assert "already holds a run" in refusal(capsys, "train", toy, "--out", tmp_path / "run")
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("folder", ["model", "parts"])
def test_nor_are_a_users_own_files(toy, tmp_path, capsys, folder):
    (tmp_path / folder).mkdir()
    assert "would be overwritten" in refusal(capsys, "train", toy, "--out", tmp_path, "--resume")
    assert "Give another --out" in refusal(capsys, "train", toy, "--out", toy)


def test_a_wrong_run_or_task(toy, tmp_path, capsys):
    assert "holds no finished run" in refusal(capsys, "evaluate", tmp_path)
    assert "Add --out" in refusal(capsys, "train", toy, "--resume")
    run = tmp_path / "run"
    train(toy, run)
    assert "Did you mean 'moods'?" in refusal(capsys, "evaluate", run, "--task", "mood")
    assert "name one with --task" in refusal(capsys, "evaluate", run, "--data", tmp_path / "moods-dev.csv")
    assert "no experts" in refusal(capsys, "evaluate", run, "--blend", "hard")
    (run / "results.json").write_text('{"format": 2}')
    assert "Upgrade" in refusal(capsys, "evaluate", run)

import pickle

import pandas as pd
import pytest
from datasets import Dataset
from toy_run import assert_same_run, results, train, write_experiment

from wcacl_fast import api


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"), ("moods",), train={"steps": 20})


def dataset(path):
    rows = [line.split(",") for line in path.read_text().splitlines()[1:]]
    return Dataset.from_list([{"text": text, "label": label} for text, label in rows])


def test_data_in_memory_trains_as_its_files_do(toy, tmp_path):
    experiment = api.Experiment(
        model=api.ModelConfig(encoder=str(toy.parent / "encoder"), max_length=32),
        train=api.TrainConfig(recipe="paper", steps=20, epochs=2, lr=3e-3, precision="fp32"),
        task=[api.TaskConfig(name="moods", train=api.IN_MEMORY)],
    )
    splits = {split: dataset(toy.parent / f"moods-{split}.csv") for split in ("train", "dev")}
    run = api.train(experiment, tmp_path / "memory", data={"moods": splits})
    assert run.results == results(run.path)
    train(toy, tmp_path / "files")
    assert_same_run(run.path, tmp_path / "files")

    loaded = api.load_run(str(run.path))
    assert loaded.evaluate(data=splits["dev"])["average"] == run.results["average"]
    predicted = [row["prediction"] for row in loaded.predict(splits["dev"].remove_columns("label"))]
    right = sum(ours == gold for ours, gold in zip(predicted, splits["dev"]["label"], strict=True))
    assert 100 * right / 19 == pytest.approx(run.results["tasks"]["moods"]["metrics"]["accuracy"])
    with pytest.raises(api.InputError, match="given in memory"):
        loaded.evaluate()


def test_relative_paths_still_work_from_another_folder(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(toy.parent)
    task = api.TaskConfig(name="moods", train="moods-train.csv", dev="moods-dev.csv")
    run = api.train(api.load_experiment(toy, ["train.steps=1"]).replace(task=[task]), tmp_path)
    monkeypatch.chdir("/")
    assert run.evaluate() == run.results


def test_mistakes_are_input_errors(toy, tmp_path):
    experiment = api.load_experiment(toy)
    with pytest.raises(api.InputError, match="Did you mean 'moods'"):
        api.train(experiment, tmp_path, data={"mood": {}})
    with pytest.raises(api.InputError, match=r"train\.lr is -1"):
        api.train(experiment.replace(train=experiment.train.replace(lr=-1)), tmp_path)
    with pytest.raises(api.InputError, match="no finished run"):
        api.load_run(tmp_path)


def test_a_run_pickles_and_answers_as_a_frame_with_the_index_of_its_input(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = api.train(api.load_experiment(toy, ["train.steps=1"]), "run")
    frame = pd.DataFrame({"id": [7, 8, 9], "text": ["j k", None, "m n"]}, index=["z", "a", "a"])
    answers = list(run.predict(frame))
    pickled = pickle.dumps(run)
    monkeypatch.chdir("/")
    found = pickle.loads(pickled).predict_frame(frame, copy="id")
    assert len(pickled) < 10_000 and found.index.equals(frame.index)
    assert list(found) == ["id", "prediction", "probabilities.glad", "probabilities.sad"]
    assert found["probabilities.sad"].tolist() == [answer["probabilities"]["sad"] for answer in answers]
    assert run.predict_frame(["j", "m"], top=1)["top.1.probability"].index.tolist() == [0, 1]

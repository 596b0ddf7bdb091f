import tomllib

import pytest
import torch
from toy_run import assert_same_run, lines, loop_of, planned, results, train, weights, write_experiment
from transformers import AutoModel, AutoTokenizer

from wcacl_fast.config import TrainConfig
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.training.multitask import linear_rates
from wcacl_fast.training.ranks import single


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def run(toy):
    train(toy, toy.parent / "run", "train.steps=80", "train.lr=1e-2")
    return toy.parent / "run"


def test_it_learns_every_task(run):
    assert results(run)["worst"] > 85


def test_results_hold_what_the_interface_promises(run):
    found = results(run)
    scores = [task["score"] for task in found["tasks"].values()]
    assert (found["format"], found["average"], found["worst"]) == (
        1,
        pytest.approx(sum(scores) / 3),
        min(scores),
    )
    assert sum(task["share"] for task in found["tasks"].values()) == pytest.approx(1)
    assert [task["examples"] for task in found["tasks"].values()] == [19] * 3
    assert set(found["tasks"]["colours"]["metrics"]) == {"accuracy", "macro_f1"}
    counts = found["train"]
    assert counts["steps"] == 80 and 80 * 4 * 3 < counts["examples"] <= 80 * 32
    assert 5 * counts["examples"] < counts["tokens"] < counts["scored_tokens"]
    assert 0 <= counts["startup_seconds"] < counts["seconds"]


def test_the_log_has_a_line_every_ten_steps_and_scores_after_each_epoch(run):
    assert [line["step"] for line in lines(run)] == list(range(10, 81, 10))
    assert [line["step"] for line in lines(run) if "dev" in line] == [40, 80]
    for line in lines(run):
        assert sum(task["batches"] for task in line["tasks"].values()) == 4 * line["step"]
        assert sum(task["policy"] for task in line["tasks"].values()) == pytest.approx(1)
    assert lines(run)[-1]["dev"]["average"] == results(run)["average"]


def test_transformers_loads_the_model_whole(run):
    model, report = AutoModel.from_pretrained(run / "model", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and model.dtype == torch.float32
    assert AutoTokenizer.from_pretrained(run / "model").tokenize("ab") == ["a", "##b"]


def test_the_saved_experiment_repeats_the_run(toy, tmp_path):
    train(toy, tmp_path / "first", "train.precision=auto")
    assert tomllib.loads((tmp_path / "first/experiment.toml").read_text())["train"]["precision"] != "auto"
    train(tmp_path / "first/experiment.toml", tmp_path / "second")
    assert_same_run(tmp_path / "first", tmp_path / "second")
    train(toy, tmp_path / "third", "train.precision=auto", "seed=1")
    assert lines(tmp_path / "third") != lines(tmp_path / "first")


def test_no_steps_only_evaluate_and_an_earlier_run_keeps_its_heads(toy, run, tmp_path):
    again = train(toy, tmp_path, "train.steps=0", f"model.encoder={run}")
    assert again["average"] == results(run)["average"]
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)


def test_watching_a_run_does_not_change_it(toy, tmp_path):
    train(toy, tmp_path / "quiet", "sampler.scoring=reuse", "train.eval_every=0")
    train(
        toy, tmp_path / "watched", "sampler.scoring=reuse", "train.eval_every=1", "train.checkpoint_every=1"
    )
    torch.testing.assert_close(weights(tmp_path / "quiet"), weights(tmp_path / "watched"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "setting", ["sampler.scoring=reuse", "sampler.strategy=uniform", "sampler.strategy=proportional"]
)
def test_only_fresh_scoring_scores(toy, tmp_path, setting):
    assert train(toy, tmp_path, setting)["train"]["scored_tokens"] == 0


def test_a_round_is_one_scoring_pass_and_a_step_one_training_pass(toy):
    loop, passes = loop_of(planned(toy)), []
    loop.backend.network.register_forward_pre_hook(lambda _, given: passes.append(torch.is_grad_enabled()))
    while loop.step < loop.steps:
        loop.advance()
    assert passes.count(True) == 12
    assert passes.count(False) == sum(loop.driver.drawn) // 9  # three tasks and six draws a round


def test_a_heavy_task_is_trained_more(toy, tmp_path):
    heavy = train(toy, tmp_path, "task.moods.weight=100", "train.lr=1e-6")  # too slow to solve it
    assert heavy["tasks"]["moods"]["share"] > 0.9


def test_phi_is_annealed_and_queues_are_emptied_by_the_epoch(toy):
    loop = loop_of(planned(toy, "sampler.phi=0", "sampler.phi_step=0.15", "train.epochs=4"))
    phis = []
    while loop.step < loop.steps:
        loop.advance()
        phis.append(loop.strategy.state_dict()["curriculum"]["phi"])
    assert phis == pytest.approx([0] * 3 + [0.15] * 3 + [0.3] * 3 + [0.45] * 3)


def test_an_epoch_is_as_many_batches_as_the_tasks_have(tmp_path):
    assert loop_of(planned(write_experiment(tmp_path, train={"steps": None, "epochs": 4}))).steps == 8 + 4 + 6


def test_the_rate_rises_for_a_tenth_and_then_falls():
    rates = list(map(linear_rates(TrainConfig(lr=18.0), 20), range(20)))
    assert rates == pytest.approx([9, 18, *range(18, 0, -1)])


def scripted_scores(monkeypatch, averages):
    """Evaluations are real, but each one's average is replaced by the next of these."""
    from wcacl_fast.fitting import stages

    evaluate, remaining = stages.evaluate, list(averages)

    def scripted(*arguments, **options):
        scores = evaluate(*arguments, **options)
        return scores | {"average": remaining.pop(0)} if remaining else scores

    monkeypatch.setattr(stages, "evaluate", scripted)


def test_the_best_step_is_saved_and_patience_stops_the_run(toy, tmp_path, monkeypatch):
    scripted_scores(monkeypatch, [50, 70, 70, 60])
    settings = "train.keep_best=average", "train.patience=2", "train.eval_every=2"
    kept = train(toy, tmp_path, *settings)
    assert (kept["train"]["best_step"], kept["train"]["steps"]) == (4, 8)
    loop = loop_of(planned(toy))
    for _ in range(4):
        loop.advance()
    assert torch.equal(weights(tmp_path)["pooler.weight"], loop.backend.gather()["heads.pooler.weight"])


@pytest.mark.parametrize("measure", ["worst", "moods"])
def test_a_trained_starting_point_competes_for_the_best(toy, run, tmp_path, measure):
    ruin = f"model.encoder={run}", "train.lr=1", f"train.keep_best={measure}"
    assert train(toy, tmp_path, *ruin)["train"]["best_step"] == 0
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)


def test_a_test_file_is_scored_once_at_the_end(toy, tmp_path, monkeypatch):
    sizes, logits = [], NetworkModel.logits
    monkeypatch.setattr(
        NetworkModel, "logits", lambda *given, **named: sizes.append(len(given[1])) or logits(*given, **named)
    )
    found = train(toy, tmp_path, f"task.moods.test={toy.parent / 'moods-train.csv'}", "train.eval_rows=10")
    assert sizes == [10] * 6 + [27]
    assert {name: task["examples"] for name, task in found["test"]["tasks"].items()} == {"moods": 27}


def test_spans_train_together_with_sentences(tmp_path):
    toy = write_experiment(tmp_path, ("early", "moods"), train={"steps": 80, "lr": 1e-2})
    assert train(toy, tmp_path / "run")["worst"] > 85


@pytest.mark.parametrize(("started", "index"), [(False, 0), (True, 3)])
def test_a_single_process_stays_on_the_gpu_that_it_uses(monkeypatch, started, index):
    answers = {"is_available": True, "device_count": 4, "is_initialized": started, "current_device": 3}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert single().device == torch.device("cuda", index)

"""The training benchmark's work, peers and reports, with tiny encoders. Nothing here judges a speed."""

import json
import sys
from argparse import Namespace
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from toy_run import train, wcacl, write_experiment

from bench import (
    answers,
    breakdown,
    cases,
    gradients,
    harness,
    memory,
    multitask_peer,
    peers,
    products,
    serving,
    teaching,
    training,
    workload,
)
from wcacl_fast import api, process
from wcacl_fast.ops import product

FAMILIES = ["bert", "modernbert", "deberta", "mpnet"]
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 24}


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(process, "own_the_process", lambda: None)


def tiny(case, **settings):
    return cases.CASES[case].shape(**TINY | settings)


def mix(case, **settings):
    return workload.synthetic(tiny(case, **settings), "fp32", rows=400)


def examples_of(batches):
    return [(task, row) for task, rows in batches for row in rows]


@pytest.mark.parametrize("case", FAMILIES)
def test_padding_does_not_change_the_peers_answers(case):
    work = mix(case, initializer_range=0.5)
    work.tasks[0].train.tokens[1] = 0  # BERT's padding, and a real token elsewhere
    model, examples = peers.StockModel(work).eval(), [(0, 0), (2, 0), (3, 0), (7, 0)]
    batch = model.collate(examples)
    assert batch["attention_mask"].sum(1).tolist() == [work.tasks[t].train.lengths[r] for t, r in examples]
    assert batch["input_ids"][batch["attention_mask"] == 0].unique().tolist() == [work.config.pad_token_id]
    assert ("token_type_ids" in batch) == (case == "bert")
    assert model.classifier.config._attn_implementation == ("sdpa" if case == "modernbert" else "eager")
    alone = torch.stack([model(**model.collate([example]))["loss"] for example in examples])
    torch.testing.assert_close(model(**batch)["loss"], alone.mean(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", cases.CASES)
def test_the_engine_trains_what_the_script_says(case):
    work = workload.documents(tiny(case), None, "fp32", 2) if case == "documents" else mix(case)
    steps, seen = work.steps_per_round + 1, []
    training.ours(work, steps, seen.append, "reuse")
    assert seen == [work.tokens(trained) for _, trained in work.steps(steps)]


def test_trainer_gets_as_many_tokens_in_each_repeat_and_pads_no_more_than_in_a_long_run():
    work, plan = mix("bert"), training.Plan(1, 1, 4, repeats=5)
    batches = peers.grouped_batches(work, plan.periods)
    theirs = [work.tokens([(task, [row]) for task, row in batch]) for batch in batches]
    ours = [work.tokens(trained) for _, trained in work.steps(plan.turns)]
    assert {len(batch) for batch in batches} == {32}
    np.testing.assert_allclose(plan.per_repeat(np.array(theirs)), plan.per_repeat(np.array(ours)), rtol=0.01)
    assert peers.padding(work, batches) <= peers.padding(work, peers.long_run(work))


def test_every_contender_takes_the_same_pairs_of_documents():
    work = workload.documents(tiny("documents"), None, "fp32", pairs=3)
    assert [task.train.lengths.tolist() for task in work.tasks] == [[200, 238], [2081, 2119], [3962, 4000]]
    assert peers.grouped_batches(work, [1, 3]) == [examples_of(trained) for _, trained in work.steps(4)]
    with pytest.raises(SystemExit, match="4000 positions"):
        workload.documents(tiny("bert"), None, "fp32", pairs=3)


def test_flops_are_those_that_torch_counts_less_the_pairs_outside_the_window():
    work = mix("modernbert", local_attention=8)
    model, length = peers.StockModel(work), int(work.tasks[7].train.lengths[0])
    encoder = model.classifier.base_model
    encoder.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        encoder(model.collate([(7, 0)])["input_ids"])
    by_module = counter.get_flop_counts()
    in_layers = sum(sum(by_module[f"ModernBertModel.layers.{layer}"].values()) for layer in (0, 1))
    outside = (abs(np.arange(length) - np.arange(length)[:, None]) > 4).sum()  # of the one local layer
    assert outside > 0
    assert work.forward_flops([(7, [0])]) == in_layers - 4 * 16 * outside

    first_tokens = replace(work, config=tiny("modernbert", local_attention=8, classifier_pooling="cls"))
    spared = (length - 1) * 2 * 16 * (2 * 16 + 3 * 24) + 4 * 16 * (length**2 - outside - 5)
    assert first_tokens.forward_flops([(7, [0])]) == work.forward_flops([(7, [0])]) - spared


@pytest.mark.parametrize(("case", "has_share"), [("bert", True), ("deberta", False)])
def test_a_summary_leaves_out_the_warm_up_and_what_it_cannot_know(case, has_share):
    def turns(*seconds):
        return np.array([(100, each, 7) for each in seconds])

    records = {"reuse": turns(9, 1, 1), training.TRAINER: turns(1, 2, 4), training.PRODUCTS: turns(1, 1, 1)}
    ours = training.summarise(records, mix(case), training.Plan(1, 1, 1, repeats=2))["contenders"]["reuse"]
    assert ours["against_trainer"] == {"median": 3, "min": 2, "max": 4}
    assert "against_paper" not in ours
    assert ("matrix_share" in ours) == has_share


@pytest.mark.parametrize(
    ("benchmark", "flags"),
    [(training, "--contenders reuse trainer --steps 2 --repeats 1"), (breakdown, "--rounds 1")],
)
def test_each_case_has_a_report_with_the_command_and_no_path(benchmark, flags, tmp_path, monkeypatch):
    name, flags = benchmark.__name__.removeprefix("bench."), f"--synthetic --cases bert mpnet {flags}"
    tiny("bert").save_pretrained(tmp_path / "tiny")
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setattr(sys, "argv", [benchmark.__file__, f"--encoder={tmp_path / 'tiny'}", *flags.split()])
    benchmark.main()
    for case in ("bert", "mpnet"):
        text = (tmp_path / f"{name}-{case}-tiny-synthetic.json").read_text()
        assert json.loads(text)["command"] == f"python -m bench.{name} --encoder=tiny {flags}"
        assert tmp_path.name not in text


@pytest.mark.parametrize("case", FAMILIES)
def test_a_gradient_in_int16_is_nearer_fp32s_than_one_in_bf16_or_int8(case):
    found = gradients.errors(mix(case), passes=2, precisions=["bf16", "int8", "int16"])
    errors = {name: max(values) for name, values in found.items()}
    assert 0 < 5 * errors["int16"] < min(errors["bf16"], errors["int8"]) < 0.05


def test_the_peer_on_many_tasks_learns_each_and_is_scored_on_its_dev_rows(tmp_path):
    toy = write_experiment(tmp_path, ("colours", "moods", "shares"), train={"steps": 60})
    experiment = api.load_experiment(toy, ["task.colours.class_weights=balanced"])
    assert min(multitask_peer.scores(experiment, rate=3e-3)[0].values()) > 80
    assert min(multitask_peer.scores(experiment, rate=0)[0].values()) < 60


def test_the_memory_benchmark_scores_every_row(tmp_path, monkeypatch):
    """A limit on the dev rows would hide any growth."""
    scored = []
    monkeypatch.setattr(memory, "measure", lambda *arguments: scored.append(wcacl(*arguments)) or {})
    monkeypatch.setattr(memory, "FEW_ROWS", 20)
    monkeypatch.setattr(
        "wcacl_fast.cli.tables.scores", lambda found: scored.append(found["tasks"]["task"]["examples"])
    )
    memory.write_encoder(tmp_path)
    list(memory.answering(tmp_path, Namespace(command="evaluate", rows=1200, classes=3, set=[])))
    assert scored[-4:] == [20, 0, 1200, 0]


def test_every_contender_gives_the_runs_answers(tmp_path, monkeypatch):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 60, "optimizer": "adamw"})
    train(toy, tmp_path / "run")
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["answers", str(tmp_path / "run"), str(tmp_path / "moods-dev.csv"), "--repeats=1"]
    )
    answers.main()
    contenders = json.loads((tmp_path / "answers.json").read_text())["results"]["contenders"]
    assert len(contenders) >= 2 and {own["labels_equal_to_fp32"] for own in contenders.values()} == {1}


def taught(monkeypatch, folder, *arguments):
    monkeypatch.setattr(harness, "RESULTS", folder)
    monkeypatch.setattr(sys, "argv", ["teaching", *map(str, arguments), "--set", "train.steps=2"])
    teaching.main()
    assert folder.name not in (folder / "teaching.jsonl").read_text()
    return harness.read_log("teaching")[-1]


def test_a_student_is_scored_on_the_test_rows_beside_its_teacher(tmp_path, monkeypatch):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 0, "fit_heads": True})
    found = train(toy, tmp_path / "run", "task.moods.metric=macro_f1")
    (problem := tmp_path / "moods").mkdir()
    for name, split in {"train": "train", "test": "dev", "unlabelled": "dev"}.items():
        rows = pd.read_csv(tmp_path / f"moods-{split}.csv")
        rows.to_json(problem / f"{name}.jsonl", orient="records", lines=True)
    entry = taught(
        monkeypatch, tmp_path, "student", problem, tmp_path / "run", "--student", tmp_path / "encoder"
    )
    assert entry["teacher"]["score"] == pytest.approx(found["average"]) and entry["student"]["steps"] == 2


def test_a_student_of_experts_is_put_beside_their_base_and_their_blend(tmp_path, monkeypatch):
    tables = {
        "train": {"steps": None, "accumulation": 1},
        "meta": {"steps": 1, "inner_steps": 2},
        "experts": {},
    }
    found = train(
        write_experiment(tmp_path, ("early", "late"), **tables), tmp_path / "run", command="experts"
    )
    entry = taught(monkeypatch, tmp_path, "experts", tmp_path / "run")
    assert entry["blend"] == found["average"] and entry["speed_up"] > 0


def test_an_exports_answer_is_equal_whatever_its_scores():
    entity = {"label": "a", "start": 0, "end": 1, "score": 0.5}
    given = [{"prediction": [entity | other]} for other in ({}, {"score": 0.6}, {"end": 2}, {"label": "b"})]
    assert serving.share_equal(given, given[:1] * 4) == 0.5
    assert serving.share_equal([{"prediction": "a", "sure": True}], [{"prediction": "a", "sure": False}]) == 0
    ours, expected = ([{"prediction": x} for x in numbers] for numbers in ([0.09, 10.11], [0.0, 10.0]))
    assert serving.share_equal(ours, expected) == 0.5


def test_each_step_s_time_goes_to_the_library_that_computed_it(monkeypatch):
    """The clock advances with every choice of a library, and three times as far for PyTorch's."""
    ticks = []
    monkeypatch.setattr(products, "CLOCKS", {"ticks": lambda: sum(ticks)})
    monkeypatch.setattr(
        sys.modules["wcacl_fast.ops.linear"],
        "library_for",
        lambda x: ticks.append(3 if product.library_for(x) == "torch" else 1) or product.library_for(x),
    )
    assert products.speeds(mix("bert"), "onednn", repeats=2) == {"ticks": [3, 3]}

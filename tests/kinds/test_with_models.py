"""The kinds under real networks: hub models with their heads, and one run that trains them all."""

import json

import pytest
import torch
import transformers
from toy_data import LETTERS, load, load_task, table, to_answer, to_evaluate
from toy_kinds import assert_none_is_starved, nearly, quick_run, write_robust_experiment, write_tasks
from toy_models import random_model, save
from toy_run import planned

from wcacl_fast import api
from wcacl_fast.config import TaskConfig
from wcacl_fast.fitting import fit_into
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.model.loading import load_base
from wcacl_fast.run.folder import Run
from wcacl_fast.scoring.evaluation import evaluate
from wcacl_fast.training.ranks import single
from wcacl_fast.workflows import evaluate as saved
from wcacl_fast.workflows.finished_run import FinishedRun

TEXTS = [
    "My name is Wolfgang Grünewald and I live in Berlin.",
    "Nothing to see here!",
    'Okonkwo-Smith left Siemens AG (Munich) for the U.S.; the Brazilian\'s  book, "Oslo Nights".',
]


def model_of(pretrained, *heads):
    return NetworkModel.of(pretrained.network(heads), single())


def test_a_squad_model_scores_what_it_scores_on_transformers(real_data):
    pretrained = load_base("distilbert/distilbert-base-cased-distilled-squad")
    dev = real_data / "qa" / "oodomain_val" / "relation_extraction"
    config = TaskConfig(name="re", kind="qa", train="unread", dev=str(dev))
    task = to_evaluate(config, pretrained.tokenizer, 384, pretrained.known_heads["qa"])
    metrics = evaluate(model_of(pretrained), [task])["tasks"]["re"]["metrics"]
    assert metrics == pytest.approx({"exact_match": 57.03, "f1": 74.07}, abs=0.1)


def test_a_tagger_agrees_with_the_pipeline_of_transformers(tmp_path):
    pretrained = load_base("dslim/bert-base-NER")
    tokenizer, rows = pretrained.tokenizer, "Ann B-PER\nleft O\n"
    task = load(tmp_path, rows, rows, ".conll", 128, pretrained.known_heads, tokenizer, kind="tagging")
    (tmp_path / "new.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    (chunk,) = to_answer(task.config, tokenizer, 128, task.head, tmp_path / "new.txt")
    ours = task.kind.predictions(model_of(pretrained, task.head).logits(chunk, task), chunk)
    stock = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first", device="cpu")(
        TEXTS
    )
    assert sum(map(len, stock)) >= 7
    assert [[(e["label"], e["start"], e["end"], e["score"]) for e in row["prediction"]] for row in ours] == [
        [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in row]
        for row in stock
    ]


@pytest.mark.parametrize(
    ("config", "labels", "settings"),
    [
        ({"num_labels": 1}, [10, 70], {"kind": "regression"}),
        (
            {"id2label": {0: "b", 1: "a"}, "problem_type": "multi_label_classification"},
            "ab",
            {"kind": "multilabel"},
        ),
        (
            {"id2label": {0: "NO", 1: "YES"}},
            "ab",
            {"head": "classifier", "label_map": {"a": "YES", "b": "NO"}},
        ),
    ],
)
def test_a_hub_models_classifier_answers_as_it_did(tmp_path, config, labels, settings):
    model = random_model("bert", "AutoModelForSequenceClassification", **config)
    pretrained = load_base(save(model, tmp_path / "model"))
    task = load(tmp_path, table(labels), table(labels), heads=pretrained.known_heads, **settings)
    logits = model_of(pretrained, task.head).head_logits(task.train, task.head)
    ours = task.kind.predictions(logits, task.train)[0]
    (stock,) = model(torch.tensor([LETTERS("0")["input_ids"]])).logits.detach()
    if task.kind.name == "regression":
        assert ours["prediction"] == pytest.approx(stock.item(), abs=1e-4)
    else:
        expected = stock.sigmoid() if task.kind.name == "multilabel" else stock.softmax(dim=0)
        assert ours["probabilities"]["a"] == pytest.approx(expected[1].item(), abs=1e-4)


def test_one_run_learns_every_kind_and_a_later_one_adds_a_label(tmp_path):
    results = fit_into(Run(tmp_path / "run"), planned(write_robust_experiment(tmp_path)), single())
    assert_none_is_starved(results)

    run = FinishedRun(tmp_path / "run")
    assert saved.evaluate(run)["average"] == pytest.approx(results["average"])
    (tmp_path / "new.csv").write_text("text\na z x b c\n")
    answers = {
        name: next(run.predict(name, tmp_path / "new.csv")) for name in results["tasks"] if name != "qa"
    }
    assert {name: answer["prediction"] for name, answer in answers.items() if name != "tagging"} == {
        "classification": "true",
        "regression": pytest.approx(6000, abs=200),
        "multilabel": ["x", "z"],
        "ranking": "1",
    }
    assert [(one["label"], one["start"]) for one in answers["tagging"]["prediction"]] == [("z", 2), ("x", 4)]

    earlier = load_base(str(tmp_path / "run"))
    (tmp_path / "more.csv").write_text(table(["true", "a maybe"] * 9))
    config = TaskConfig(name="classification", train=str(tmp_path / "more.csv"))
    head = load_task(config, LETTERS, 16, earlier.known_heads).head
    assert head.labels == ("false", "true", "a maybe")
    weights = earlier.network([head]).heads.split()[head].parts["weight"]
    torch.testing.assert_close(
        weights[:2], earlier.heads[earlier.known_heads["classification"]].head.parts["weight"]
    )


def test_new_labels_leave_the_answers_for_the_old_ones_and_lookalikes_are_merged(tmp_path, caplog):
    """The new labels sort before the old ones, and the file lacks one of the old."""
    tasks = [task for task in write_tasks(tmp_path) if task["kind"] in ("multilabel", "tagging")]
    earlier = api.load_run(quick_run(tmp_path, tasks))
    caplog.set_level("INFO", "wcacl_fast")
    row = {"text": "a", "multilabel": ["A", "a", "z"], "words": ["a", "z"], "tagging": ["B-A", "B-z"]}
    (tmp_path / "more.jsonl").write_text(f"{json.dumps(row)}\n" * 4)
    changes = [f"model.encoder={earlier.path}", "train.steps=0"]
    changes += [f"task.{task['name']}.train={tmp_path / 'more.jsonl'}" for task in tasks]
    later = api.train(api.load_experiment(tmp_path / "quick.toml", changes), tmp_path / "later")
    assert "read 'a' as 'A'" in caplog.text

    old, new = (next(run.predict(tmp_path / "rows.jsonl", "multilabel")) for run in (earlier, later))
    assert list(new["probabilities"]) == ["x", "y", "z", "A"]
    assert {label: new["probabilities"][label] for label in "xyz"} == nearly(old["probabilities"])
    models = [load_base(str(run.path)) for run in (earlier, later)]
    old, new = (model.known_heads["tagging"] for model in models)
    assert new.labels == (*old.labels, "B-A", "I-A")
    assert torch.equal(
        models[1].heads[new].head.parts["weight"][:-2], models[0].heads[old].head.parts["weight"]
    )

"""A model's own head, prompt and layers are used, and answer as their libraries do."""

import json

import onnxruntime
import pytest
import tomli_w
import torch
import toy_models
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn
from toy_data import LETTERS, letter_tokenizer
from toy_kinds import write_tasks
from toy_models import random_items, random_model, save
from toy_run import PAIR, assert_same_run, in_format, signal_after, train, wcacl, weights, write_pairs

from wcacl_fast import api
from wcacl_fast.batching.packing import pack
from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.outputs import matched_outputs

TEXTS = ["a x b", "y z c d e"]
WIDTH = 39
LAYERS = {
    "narrower": lambda: [modules.Dense(WIDTH, 7), modules.Normalize()],
    "wider": lambda: [
        modules.Dense(WIDTH, 9, bias=False, activation_function=nn.GELU()),
        modules.Normalize(),
        modules.LayerNorm(9),
        modules.Dense(9, 50, activation_function=None),
    ],
}


def sentence_model(folder, layers, pooling="mean", **saving):
    parts = [
        modules.Transformer(save(random_model("bert"), folder / "bare")),
        modules.Pooling(WIDTH, pooling),
    ]
    prompt = {"prompts": {"other": "o: ", "usual": "p q: "}, "default_prompt_name": "usual"}
    model = SentenceTransformer(modules=parts + layers, device="cpu", **prompt)
    model.save(str(folder / "sentences"), create_model_card=False, **saving)
    return model


def experiment_on(encoder, tasks, **keys):
    content = {"model": {"encoder": str(encoder)}, "train": {"precision": "fp32", "calibrate": False} | keys}
    (path := encoder.with_suffix(".toml")).write_text(tomli_w.dumps(content | {"task": tasks}))
    return path


@pytest.mark.parametrize(("layers", "pooling"), [("narrower", "cls"), ("wider", "mean")])
def test_a_run_and_its_graph_read_the_embeddings_of_sentence_transformers(tmp_path, layers, pooling):
    model = sentence_model(tmp_path, LAYERS[layers](), pooling, safe_serialization=pooling == "mean")
    tasks = [task for task in write_tasks(tmp_path) if task["kind"] in ("classification", "tagging")]
    toy = experiment_on(tmp_path / "sentences", tasks, steps=0, fit_heads=False)
    train(toy, tmp_path / "run")
    if layers == "narrower":
        del model[-1]
    embeddings, saved = model.encode(TEXTS, convert_to_tensor=True), weights(tmp_path / "run")
    matrix = saved["heads.classification.weight"][:, : embeddings.shape[1]]
    logits = embeddings @ matrix.T + saved["heads.classification.bias"]
    run = api.load_run(tmp_path / "run")
    answers = [list(row["probabilities"].values()) for row in run.predict(TEXTS, "classification")]
    torch.testing.assert_close(torch.tensor(answers), logits.softmax(1))

    if layers == "wider":
        run.export(tmp_path / "all.onnx", format="onnx")
        graph = onnxruntime.InferenceSession(tmp_path / "all.onnx")
        prefix = json.loads(graph.get_modelmeta().custom_metadata_map["tasks"])["classification"]["prefix"]
        inputs = LETTERS([prefix + text for text in TEXTS], padding=True, return_tensors="np")
        [exported] = graph.run(["classification.logits"], dict(inputs))
        torch.testing.assert_close(torch.tensor(exported), logits)
        run.export(tmp_path / "tagger", "tagging")
        with pytest.raises(InputError, match=r"own layers.*--format onnx"):
            run.export(tmp_path / "classifier", "classification")


@pytest.mark.parametrize("head_type", ["linear", "aligned"])
def test_the_layers_train_and_resume(tmp_path, head_type):
    write_pairs(tmp_path)
    model = sentence_model(tmp_path, LAYERS["wider"]())
    tasks = [PAIR | {"name": "alike", "label": "alike", "head_type": head_type, "max_rows": 40}]
    train(toy := experiment_on(tmp_path / "sentences", tasks, steps=4), tmp_path / "whole")
    change = weights(tmp_path / "whole")["pooler.layer0_weight"] - model[2].linear.weight
    assert 1e-4 < change.abs().max() < 0.03
    with signal_after(2):
        assert wcacl("train", toy, "--out", tmp_path / "stopped")
    train(toy, tmp_path / "stopped", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")


def test_a_run_that_began_without_the_layers_resumes_without_them(tmp_path):
    sentence_model(tmp_path, LAYERS["narrower"]())
    toy = experiment_on(tmp_path / "sentences", write_tasks(tmp_path)[:1], steps=3)
    with in_format(4), signal_after(1):
        assert wcacl("train", toy, "--out", tmp_path / "run") == 143
    train(toy, tmp_path / "run", resume=True)
    assert "pooler.layer0_weight" not in weights(tmp_path / "run")


def test_layers_that_cannot_be_used_are_refused_unless_the_pooling_is_chosen(tmp_path, caplog):
    sentence_model(tmp_path, [modules.Dense(WIDTH, WIDTH, use_residual=True)])
    with pytest.raises(InputError, match=r"2_Dense is not offered.*set model\.pooling"):
        load_base(str(tmp_path / "sentences"), pooling="auto")
    assert not load_base(str(tmp_path / "sentences"), pooling="mean").design.layers
    assert "cannot be used" in caplog.text


@pytest.mark.parametrize(("outputs", "right", "wrong"), [(1, "1", "0"), (1, "apt", "bad"), (2, "apt", "bad")])
def test_a_reranker_scores_as_in_transformers(tmp_path, outputs, right, wrong):
    model = random_model("bert", "AutoModelForSequenceClassification", num_labels=outputs)
    rows = "".join(f"{n // 2},{n // 2:b},{'xy'[n % 2]} {n:b},{(right, wrong)[n % 2]}\n" for n in range(40))
    (tmp_path / "rows.csv").write_text("query,one,two,label\n" + rows)
    task = PAIR | {"name": "faq", "kind": "ranking", "train": "rows.csv", "group": "query", "positive": right}
    save(model, tmp_path / "reranker")
    train(experiment_on(tmp_path / "reranker", [task], steps=0), tmp_path / "run")
    logits = model(**LETTERS(["a b", "c"], TEXTS, padding=True, return_tensors="pt")).logits
    expected = logits.sigmoid() if outputs == 1 else logits.softmax(1)
    scores = [
        row["score"] for row in api.load_run(tmp_path / "run").predict(zip(["a b", "c"], TEXTS, strict=True))
    ]
    assert scores == pytest.approx(expected[:, -1].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "labels", "trained", "matched"),
    [
        ("classification", "2 0 1", "LABEL_0 LABEL_1 LABEL_2", {0: 2, 1: 0, 2: 1}),
        ("classification", "1 2 3", "LABEL_0 LABEL_1 LABEL_2", {}),
        ("classification", "1 2", "LABEL_0 LABEL_1", {}),
        ("classification", "0 1", "POSITIVE NEGATIVE", {1: 0, 0: 1}),
        ("classification", "ok spam", "NEGATIVE POSITIVE", {}),
        ("classification", "False True", "LABEL_0", {1: 0, 0: None}),
        ("classification", "good bad", "bad neutral good", {0: 2, 1: 0}),
        ("classification", "angry good bad", "bad good", {1: 1, 2: 0}),
        ("classification", "billing other", "sport other", {}),
        ("multilabel", "joy", "anger joy", {0: 1}),
        ("regression", "good", "bad good", {}),
    ],
)
def test_a_classifiers_outputs_serve_the_labels_that_mean_the_same(kind, labels, trained, matched):
    source = Head("classifier", "classification", tuple(trained.split()))
    assert matched_outputs(Head("new", kind, tuple(labels.split())), source) == matched


def test_a_classifier_that_does_not_say_it_is_multilabel_serves_such_a_task(tmp_path):
    model = random_model("bert", "AutoModelForSequenceClassification", id2label={0: "anger", 1: "joy"})
    head, batch = Head("feelings", "multilabel", ("joy", "anger")), pack(random_items([9]))
    batch.segments.zero_()
    logits = toy_models.logits(toy_models.network(save(model, tmp_path), heads=[head]), batch, head)
    torch.testing.assert_close(logits, model(batch.tokens.long()[None]).logits.flip(1))


def test_a_prompt_that_is_pooled_otherwise_is_named(tmp_path, caplog):
    sentence_model(tmp_path, [])
    assert load_base(folder := str(tmp_path / "sentences")).prefix == "p q: " and "leaves" not in caplog.text
    (tmp_path / "sentences" / "1_Pooling" / "config.json").write_text('{"include_prompt": false}')
    assert load_base(folder).prefix == "p q: " and "leaves its prompt out" in caplog.text


def test_texts_are_put_in_lower_case_for_a_model_that_asks_for_it_also_once_it_is_saved(tmp_path):
    sentence_model(tmp_path, [])
    (cased := letter_tokenizer(do_lower_case=False)).save_pretrained(folder := tmp_path / "sentences")
    (folder / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    train(experiment_on(folder, write_tasks(tmp_path)[:1], steps=1), tmp_path / "run")
    for name in folder, tmp_path / "run":
        assert load_base(str(name)).tokenizer("A b", "C") == cased("a b", "c") != cased("A b", "C")


def test_a_head_that_the_configuration_hides_is_named(tmp_path, caplog):
    load_base(save(random_model("bert", "AutoModelForMultipleChoice"), tmp_path))
    assert "has a trained head (classifier.bias) that is not used" in caplog.text

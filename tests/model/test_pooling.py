"""What a sentence's heads read, and starting points with random weights."""

import json

import pytest
import torch
import toy_models
from huggingface_hub import constants
from toy_models import HEADS, network, random_items, random_model, save
from toy_run import assert_same_run, results, signal_after, train, wcacl, weights, write_experiment

from wcacl_fast import api
from wcacl_fast.batching.packing import pack
from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.sentence_pooling import sentence_pooling


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "camembert"])
def test_the_mean_of_a_texts_own_tokens_feeds_the_head_directly(tmp_path, family):
    model, items = random_model(family), random_items([9, 1, 30])
    ours, batch = network(save(model, tmp_path), pooling="mean"), pack(items)
    batch.segments.zero_()
    texts = batch.tokens.long().split([9, 1, 30])
    means = torch.cat([model(tokens[None]).last_hidden_state.mean(1) for tokens in texts])
    head = ours.heads.split()[HEADS[0]].parts
    torch.testing.assert_close(
        toy_models.logits(ours, batch, HEADS[0]), means @ head["weight"].T + head["bias"]
    )


def as_sentence_model(folder, **pooling):
    modules = [{"path": "", "type": "x.Transformer"}, {"path": "1_Pooling", "type": "x.Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("written", "pooling"),
    [
        (None, "first"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode": "mean"}, "mean"),
        ({"pooling_mode": ["cls"]}, "first"),
    ],
    ids=str,
)
def test_auto_takes_what_the_encoder_was_trained_with(tmp_path, written, pooling):
    folder = save(random_model("bert"), tmp_path)
    if written:
        as_sentence_model(tmp_path, **written)
    assert load_base(folder, pooling="auto").design.pooling == pooling
    assert load_base(folder).design.pooling == "first"


@pytest.mark.parametrize(("named", "pooling"), [("mean", "mean"), ("cls", "first")])
def test_auto_follows_a_configuration_that_names_its_pooling(tmp_path, named, pooling):
    model = random_model("modernbert")
    model.config.classifier_pooling = named
    assert load_base(save(model, tmp_path), pooling="auto").design.pooling == pooling


def test_auto_on_the_hub():
    assert load_base("sentence-transformers/all-MiniLM-L6-v2", pooling="auto").design.pooling == "mean"
    assert load_base("google/bert_uncased_L-2_H-128_A-2", pooling="auto").design.pooling == "first"


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Goes offline. cached(name) is the folder of that model's files in an empty cache of the hub."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def snapshot(name):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text("0" * 40)
        save(random_model("bert"), repository / "snapshots" / ("0" * 40))
        return repository / "snapshots" / ("0" * 40)

    return snapshot


def test_offline_a_cache_with_only_the_model_s_files_will_do(cached, caplog):
    snapshot = cached("someone/encoder")
    assert load_base("someone/encoder", pooling="auto").design.pooling == "first"
    assert "If it is one, set model.pooling" in caplog.text

    caplog.clear()
    (noted_as_absent := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
    (noted_as_absent / "modules.json").touch()
    assert sentence_pooling("someone/encoder") is None and not caplog.text


@pytest.mark.parametrize(
    ("name", "sign"),
    [("sentence-transformers/small", "README.md"), ("someone/small", "sentence_bert_config.json")],
)
def test_offline_the_pooling_of_a_sentence_model_is_not_guessed(cached, name, sign):
    snapshot = cached(name)
    (snapshot / sign).write_text("{}")
    with pytest.raises(InputError, match=rf"model\.pooling: how {name} pools cannot be read"):
        sentence_pooling(name)
    as_sentence_model(snapshot, pooling_mode="mean")
    assert sentence_pooling(name) == "mean"


def test_a_login_node_checks_with_the_encoder_that_a_gpu_will_choose(cached, tmp_path, capsys):
    cached("answerdotai/ModernBERT-base")
    rows = [
        f"this is the {mood} day of the week number {n},{mood}"
        for n in range(20)
        for mood in ("best", "worst")
    ]
    (tmp_path / "days.csv").write_text("\n".join(["text,label", *rows]))
    experiment = tmp_path / "days.toml"
    assert wcacl("init", tmp_path / "days.csv", "--out", experiment) == 0
    assert wcacl("check", experiment, "--for-gpu") == 0
    assert "max_length" not in capsys.readouterr().err  # a CPU's limit would leave other tokens in the cache
    assert wcacl("check", experiment) == 2
    assert "--for-gpu" in capsys.readouterr().err


def test_auto_refuses_a_pooling_that_is_not_offered(tmp_path):
    folder = save(random_model("bert"), tmp_path)
    as_sentence_model(tmp_path, pooling_mode_mean_tokens=True, pooling_mode_max_tokens=True)
    with pytest.raises(InputError, match=r"model\.pooling.*max_tokens"):
        load_base(folder, pooling="auto")


def test_a_hub_classifier_is_not_used_under_another_pooling(tmp_path, caplog):
    model = random_model("bert", "AutoModelForSequenceClassification", id2label={0: "no", 1: "yes"})
    folder, head = save(model, tmp_path), Head("spam", "classification", ("no", "yes"))
    assert load_base(folder).has_trained(head)
    assert not load_base(folder, pooling="mean").has_trained(head) and "is not used" in caplog.text


def test_a_run_keeps_its_pooling_wherever_it_is_used(tmp_path, capsys):
    toy, run = write_experiment(tmp_path, ("moods",), train={"steps": 20}), tmp_path / "run"
    as_sentence_model(tmp_path / "encoder", pooling_mode="mean")
    score = train(toy, run, "model.pooling=auto")["average"]
    assert api.load_experiment(run / "experiment.toml").model.pooling == "mean"
    assert score == api.load_run(run).evaluate()["average"] == 100
    train(toy, tmp_path / "next", f"model.encoder={run}", "train.steps=0")
    answers = [
        list(api.load_run(each).predict(tmp_path / "moods-dev.csv")) for each in (run, tmp_path / "next")
    ]
    assert answers[0] == answers[1]
    flags = "--set", f"model.encoder={run}", "--set", "model.pooling=first"
    assert wcacl("train", toy, "--out", tmp_path / "other", *flags) == 2
    assert "were trained with 'mean'" in capsys.readouterr().err


def test_random_weights_need_no_file_follow_the_seed_and_resume(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods",), model={"pretrained": False}, train={"steps": 20})
    (tmp_path / "encoder" / "model.safetensors").unlink()
    train(toy, tmp_path / "whole")
    with signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "cut") == 143
    train(toy, tmp_path / "cut", resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    for seed in (0, 1):
        train(toy, tmp_path / str(seed), f"seed={seed}", "train.steps=0")
    words = [weights(tmp_path / seed)["embeddings.word_embeddings.weight"] for seed in "01"]
    assert not torch.allclose(*words)

    flags = "--set", "transfer.fractions=[0]", "--out", tmp_path / "transfer"
    assert wcacl("transfer", tmp_path / "whole", toy, *flags) == 0  # the run's weights, and not new ones
    assert "has no effect on a transfer" in capsys.readouterr().err
    assert (
        results(tmp_path / "transfer")["settings"]["0"]["average"] == results(tmp_path / "whole")["average"]
    )


def test_random_weights_are_not_those_of_the_folder(tmp_path):
    folder = save(random_model("bert", "AutoModelForSequenceClassification"), tmp_path)
    random, trained = load_base(folder, random_seed=0), load_base(folder)
    assert trained.known_heads and not random.known_heads
    assert not torch.allclose(random.encoder.embeddings.words, trained.encoder.embeddings.words)

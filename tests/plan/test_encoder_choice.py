"""Which encoder the recipe takes, and how hard it trains that."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file
from toy_choices import among_toys, write_open_experiment
from toy_kinds import write_tasks
from toy_run import planned, train, write_encoder, write_experiment

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import load_experiment
from wcacl_fast.fitting import make_plan, probes
from wcacl_fast.fitting.frozen import FrozenEncoder
from wcacl_fast.hardware import A_GPU, Machine
from wcacl_fast.model.base import Base
from wcacl_fast.plan import effort, encoders
from wcacl_fast.plan.rules import Facts
from wcacl_fast.tasks.language import Survey
from wcacl_fast.training.ranks import single

CPU, CASES = Machine(), Path(__file__).parents[1] / "cases"
OPEN = dict.fromkeys(("steps", "epochs", "optimizer", "lr", "recipe"))
SMALL, GENERAL, LARGER = encoders._CANDIDATES[False, True]
TEXTS = {
    "English": "I was charged twice for my order and the refund has not come.",
    "German": "Ich wurde in diesem Monat zweimal belastet, was soll ich also tun?",
    "Dutch": "Het pakket is beschadigd en we willen het geld terug of een nieuw, dat was alles.",
    "Spanish": "Me han cobrado dos veces y no he recibido el pedido a tiempo.",
    "Chinese": "我的订单被重复扣款了，请在 the app 里处理一下" + "，我已经等了两个星期都没有回复" * 3,
}


def facts_of(machine=CPU, surveys=None, found=None, **tables):
    experiment = Experiment.model_validate({"task": [{"name": "t", "train": "t.csv"}]} | tables)
    return Facts(experiment, {}, machine, True, surveys or {"t": Survey(1000, 20_000, 0)}, found or {})


def chosen_for(file, machine=CPU, **keys):
    facts = facts_of(machine, task=[{"name": "t", "train": str(file), **keys}])
    return encoders.best(probes._surveyed(facts, None)).value


def write_texts(file, texts):
    file.write_text("".join(json.dumps({"text": text, "label": "a"}) + "\n" for text in texts))
    return file


@pytest.mark.parametrize("language", TEXTS)
def test_a_tenth_in_another_language_calls_for_a_multilingual_encoder(tmp_path, language):
    file = write_texts(tmp_path / "t.jsonl", [TEXTS["English"]] * 9000 + [TEXTS[language]] * 1000)
    on_cpu, on_gpu = (chosen_for(file, machine) for machine in (CPU, A_GPU))
    assert ("multilingual" in on_cpu) == ("xlm" in on_gpu) == (language != "English")


def test_mixed_languages_are_not_taken_for_english_and_keywords_are(tmp_path):
    assert "multilingual" in chosen_for(CASES / "mixed-languages.csv", label="team")
    assert chosen_for(write_texts(tmp_path / "t.jsonl", ["wireless mouse black", "card declined"])) == SMALL


def test_every_run_reports_its_unknown_tokens(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods", "tones"), train={"steps": 1})
    (tmp_path / "moods-train.csv").write_text("text,label\nj 退,sad\nm 款,glad\n")
    shares = [task["unknown_tokens"] for task in train(toy, tmp_path / "run")["tasks"].values()]
    assert shares == [0.25, 0] and "25% of its tokens are unknown" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ((0.34, 0.42), GENERAL),
        ((0.34, 0.36, 0.34), SMALL),  # within the noise of a thousand rows
        ((0.78, 0.57, 0.81), LARGER),
        ((0.78, 0.57, 0.785), SMALL),
        ((-0.03, 0.005, 0.004), SMALL),  # as coin flips give
        ((0.3, None, 0.5), LARGER),
        ((0.3, None, None), SMALL),
    ],
)
def test_the_probes_decide(shares, expected):
    facts = facts_of(found=dict(zip((SMALL, GENERAL, LARGER), shares, strict=False)))
    assert encoders.best(facts).value == expected
    assert encoders.is_settled(facts) == (expected == GENERAL)


def test_only_what_the_machine_affords_is_probed():
    def probed(texts, tokens, machine=CPU, **tables):
        return encoders.worth_probing(facts_of(machine, {"t": Survey(texts, tokens, 0)}, **tables))

    assert probed(1000, 20_000) == [SMALL, GENERAL, LARGER]
    assert probed(400, 120_000) == [SMALL, LARGER] and len(probed(400, 120_000, A_GPU)) == 3
    assert probed(1000, 10**6) == probed(10**6, 10**7, A_GPU) == []
    assert probed(1000, 20_000, train={"steps": 5}) == probed(1000, 20_000, model={"pooling": "first"}) == []


def test_probes_find_the_encoder_that_knows_and_pass_over_a_missing_one(tmp_path, capsys):
    with among_toys(tmp_path) as candidates:
        assert train(write_open_experiment(tmp_path), tmp_path / "run")["worst"] > 90
    assert load_experiment(tmp_path / "run/experiment.toml").model.encoder == candidates.larger
    assert "% with deaf" in json.loads((tmp_path / "run/run.json").read_text())["reasons"]["model.encoder"]
    assert capsys.readouterr().err.count("passed over") == 1


@pytest.mark.parametrize("has_dev", [False, True])
def test_coin_flips_score_at_chance_with_all_the_choosing(tmp_path, has_dev):
    toy = write_open_experiment(tmp_path, 600 if has_dev else 300, lambda rng, _: rng.choice("xy"))
    if has_dev:
        header, *rows = (tmp_path / "rows.csv").read_text().splitlines(keepends=True)
        (tmp_path / "rows.csv").write_text("".join([header, *rows[:300]]))
        (tmp_path / "dev.csv").write_text("".join([header, *rows[300:]]))
    with among_toys(tmp_path):
        found = train(toy, tmp_path / "run", *[f"task.label.dev={tmp_path / 'dev.csv'}"] * has_dev)
    reasons = json.loads((tmp_path / "run/run.json").read_text())["reasons"]
    assert "% with sound" in reasons["model.encoder"] and "train.ngrams" in reasons
    assert ("train.folds" in reasons) != has_dev
    assert found["tasks"]["label"]["examples"] == 300 and 40 < found["average"] < 60


@pytest.mark.parametrize(("rows", "probed"), [(3000, [1000, 1000]), (effort.FEW_ROWS + 1, [])])
def test_probes_read_a_sample_and_on_many_rows_nothing(tmp_path, monkeypatch, rows, probed):
    sizes, features = [], FrozenEncoder.features

    def counting(frozen, task, examples):
        sizes.append(examples.n_rows)
        return features(frozen, task, examples)

    monkeypatch.setattr(FrozenEncoder, "features", counting)
    with among_toys(tmp_path):
        planned(write_open_experiment(tmp_path, rows))
    assert sizes == probed


def test_a_study_gets_plain_steps(tmp_path):
    toy = write_experiment(tmp_path, ("colours",), train=OPEN)
    to_ship, study = planned(toy).settings, make_plan(load_experiment(toy), single()).settings
    assert to_ship.train.ngrams and to_ship.task[0].class_weights == "softened"
    assert not study.train.ngrams and not study.task[0].class_weights and study.train.steps


@pytest.mark.parametrize(("embeds_sentences", "trains"), [(True, False), (False, True)])
def test_a_slow_sentence_encoder_stays_frozen_on_few_rows(tmp_path, monkeypatch, embeds_sentences, trains):
    from wcacl_fast.fitting import planning

    load_base, toy = planning.load_base, write_experiment(tmp_path, ("colours",), train=OPEN)
    monkeypatch.setattr(Base, "flops_per_token", 10**12)
    monkeypatch.setattr(
        planning, "load_base", lambda *a, **k: replace(load_base(*a, **k), embeds_sentences=embeds_sentences)
    )
    assert planned(toy).settings.train.steps == trains * round(2 * 61 / 32)


@pytest.mark.parametrize(
    ("kinds", "flops", "keys", "expected"),
    [
        (["tagging"], 1, [], (False, 0)),
        (["tagging"], 1, ["train.fit_heads=true"], (True, 0)),
        (["tagging"], 1, ["train.ngrams=true"], (True, 0)),
        (["tagging"], 1, ["train.steps=149"], (True, 0)),
        (["tagging"], 1, ["train.steps=150"], (False, 0)),
        (["tagging"], 1, ["train.epochs=2"], (True, 0)),
        (["tagging"], 1, ["train.epochs=500"], (False, 0)),
        (["tagging"], 1, ["train.minutes=1"], (False, 0)),
        (["tagging"], 10**12, ["train.minutes=1"], (True, 0)),
        (["tagging"], 10**12, [], (True, 1)),
        (["tagging", "classification"], 1, [], (True, 1)),
    ],
)
def test_tags_train_all_layers_under_random_heads_if_the_steps_suffice(
    tmp_path, monkeypatch, kinds, flops, keys, expected
):
    monkeypatch.setattr(Base, "flops_per_token", flops)
    tasks = [task for task in write_tasks(tmp_path) if task["name"] in kinds]
    model = {"encoder": str(write_encoder(tmp_path / "encoder", num_hidden_layers=4)), "max_length": 24}
    (file := tmp_path / "tags.toml").write_text(tomli_w.dumps({"model": model, "task": tasks}))
    settings = planned(file, *keys).settings
    assert (settings.train.fit_heads, settings.model.frozen_layers) == expected
    assert keys or settings.train.fit_heads or settings.train.steps >= 200


def test_frozen_layers_and_the_embeddings_do_not_change(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 3})
    train(toy, tmp_path / "run", "model.frozen_layers=1")
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("encoder", "run/model"))
    changed = {
        name.rsplit(".", name.count(".") - 2)[0] for name in before if not before[name].equal(after[name])
    }
    assert {name for name in changed if "pooler" not in name} == {"encoder.layer.1"}
    assert torch.equal(before["embeddings.LayerNorm.weight"], after["embeddings.LayerNorm.weight"])

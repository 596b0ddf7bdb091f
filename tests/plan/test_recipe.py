"""`recipe = "auto"`: what it decides is written down, and never decided twice."""

from pathlib import Path
from unittest import mock

import pytest
from toy_models import FAMILY_SETTINGS
from toy_run import (
    assert_same_run,
    lines,
    planned,
    signal_after,
    train,
    wcacl,
    write_columns,
    write_encoder,
    write_experiment,
)

from wcacl_fast import api
from wcacl_fast.config import Experiment, SamplerConfig
from wcacl_fast.config.file import load_experiment
from wcacl_fast.hardware import Machine
from wcacl_fast.kinds import KINDS
from wcacl_fast.plan import recipe
from wcacl_fast.plan.rules import Facts

OPEN = dict.fromkeys(("steps", "epochs", "optimizer", "lr"))


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    tables = {"train": OPEN | {"recipe": "auto"}, "model": {"max_length": None}}
    return write_experiment(tmp_path_factory.mktemp("toy"), **tables)


def test_each_choice_is_logged_and_written_and_repeats_the_run(toy, tmp_path, capsys):
    results = train(toy, tmp_path / "run")
    logged = [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("recipe: ")]
    assert {"model.pooling", "train.lr", "train.steps", "sampler.strategy"} < set(logged)
    written = load_experiment(tmp_path / "run" / "experiment.toml")
    assert (written.train.optimizer, written.sampler.strategy) == ("adamw", "robust")
    assert written.train.steps == results["train"]["steps"]
    assert ["dev" in line for line in lines(tmp_path / "run")].count(True) == 1 and "chosen_on" not in results
    train(tmp_path / "run" / "experiment.toml", tmp_path / "again")
    assert "recipe: " not in capsys.readouterr().err
    assert_same_run(tmp_path / "again", tmp_path / "run")


def test_keys_that_are_given_stay_even_at_their_default(toy):
    given = "train.lr=5e-5", "sampler.strategy=worst-case", "train.epochs=5", "train.keep_best=average"
    decided = planned(toy, *given).settings
    assert (decided.train.lr, decided.sampler.strategy) == (5e-5, "worst-case")
    assert decided.train.steps is None and decided.train.eval_every is None
    assert decided.train.optimizer == "adamw"


def test_a_resumed_run_keeps_its_choices_when_the_recipe_would_make_others(toy, tmp_path):
    train(toy, tmp_path / "whole", "train.steps=6")
    with signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "cut", "--set", "train.steps=6") == 143
    with mock.patch.multiple(recipe, _HIGHEST_RATE=1e-5, _LENGTH_ON_A_CPU=16):
        train(toy, tmp_path / "cut", "train.steps=6", resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_layers_that_share_their_weights_get_no_decay(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), "albert", train={"recipe": "auto"})
    assert wcacl("check", toy) == 0


def test_columns_of_one_table_share_their_rows(tmp_path):
    toy = write_columns(tmp_path, share_rows=None, recipe="auto")
    assert planned(toy).settings.train.share_rows


def test_it_is_the_default_and_the_papers_experiments_say_that_they_want_none(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train=OPEN | {"recipe": None})
    auto, paper = planned(toy), planned(toy, "train.recipe=paper")
    assert (auto.settings.train.optimizer, auto.settings.sampler.strategy) == ("adamw", "robust")
    assert (paper.settings.train.optimizer, paper.settings.sampler.strategy) == ("adamax", "worst-case")
    assert not paper.reasons
    for name in ("glue", "glue-small", "glue-pals", "transfer", "qa-base", "qa-experts", "qa-beta-decay"):
        assert load_experiment(Path(__file__).parents[2] / "configs" / f"{name}.toml").train.recipe == "paper"


@pytest.mark.parametrize("key", sorted(SamplerConfig.model_fields.keys() - {"strategy"}))
def test_a_key_of_a_strategy_selects_that_strategy(key):
    field = SamplerConfig.model_fields[key]
    settings = Experiment(glue={}, sampler=SamplerConfig(**{key: field.default}))
    assert field.description.startswith(f"For `{recipe.strategy(mock.Mock(settings=settings)).value}`")


def test_meta_runs_get_rates_but_keep_their_own_steps_and_draws(tmp_path):
    toy = write_columns(tmp_path, share_rows=None, recipe="auto", optimizer=None, lr=None, epochs=None)
    plain, reptile, maml = (
        planned(toy, *keys) for keys in ([], ["meta.algorithm=reptile"], ["meta.algorithm=maml"])
    )
    assert reptile.settings.train.optimizer == "adamw"
    assert reptile.settings.train.lr == pytest.approx(plain.settings.train.lr / 2, rel=0.25)
    assert plain.reasons.keys() - reptile.reasons.keys() == {
        "train.fit_heads",
        "train.ngrams",
        "train.folds",
        "train.steps",
        "train.share_rows",
        "sampler.strategy",
    }
    rates = {"train.optimizer", "train.lr", "train.layer_decay", "train.head_lr_factor"}
    assert reptile.reasons.keys() - maml.reasons.keys() == rates


def test_experts_train_whole_and_choose_among_their_steps_also_from_an_earlier_run(toy, tmp_path):
    train(toy, tmp_path / "base", "train.steps=1")
    experts = write_experiment(tmp_path, ("moods", "tones"), train=OPEN | {"recipe": None})
    experts.write_text(experts.read_text().replace('name = "moods"', 'name = "humours"'))
    keys = f"model.encoder={tmp_path / 'base'}", "meta.steps=5", "meta.inner_steps=1", "meta.tasks_per_step=1"
    train(experts, tmp_path / "run", *keys, command="experts")
    expert = tmp_path / "run" / "experts" / "tones"
    written = load_experiment(expert / "experiment.toml")
    assert (written.train.optimizer, written.model.frozen) == ("adamw", False)
    assert ["dev" in line for line in lines(expert)] == [True] * 5


def test_a_comparison_that_gains_a_row_keeps_its_recipe(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"recipe": None, "steps": 1})
    command = "compare", toy, "--out", tmp_path / "out", "--seeds", 1, "--resume", "--strategies"
    assert wcacl(*command, "uniform", "--set", "train.recipe=paper") == 0
    assert wcacl(*command, "uniform,sqrt") == 0
    assert load_experiment(tmp_path / "out/sqrt/seed-0/experiment.toml").train.recipe == "paper"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["compare", "--strategies", "sqrt", "--set", "train.minutes=1"], "`compare` has --seconds"),
        (["train", "--set", "meta.steps=1", "--set", "train.share_rows=true"], "does not go with [meta]"),
    ],
)
def test_what_they_cannot_serve_is_refused(toy, tmp_path, capsys, command, words):
    assert wcacl(command[0], toy, *command[1:], "--out", tmp_path / "run") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


def with_targets(glue, begun_as=None, name="auto"):
    own = {"train": "a.csv"}
    tasks = [
        own | {"name": "even", "metric": "matthews"},
        own | {"name": "plain"},
        own | {"name": "borrower", "metric": "matthews", "head": "plain"},
        own | {"name": "given", "metric": "matthews", "class_weights": {"a": 2}},
        {"name": "raw", "preset": "sts-b", "standardise": False},
    ]
    experiment = Experiment.model_validate({"train": {"recipe": name}, "glue": glue, "task": tasks})
    if begun_as:
        return recipe.with_choices_of(begun_as, experiment)
    return recipe.LOADING.decide(Facts(experiment, {}, Machine(), False, {}, {})).settings


def test_targets_are_scaled_and_weighted_to_suit_their_metric():
    def keys(experiment):
        pairs = ((task.name, task.class_weights or task.standardise) for task in experiment.tasks)
        return {name: value for name, value in pairs if value}

    given, own = {"given": {"a": 2}}, {"even": "balanced"}
    assert keys(with_targets({})) == given | own | {"CoLA": "balanced", "STS-B": True}
    assert keys(with_targets({"standardise": False, "class_weights": {}})) == given | own
    assert keys(with_targets({}, name="paper")) == given
    for earlier in with_targets({}), with_targets({}, name="paper"):
        assert with_targets({}, begun_as=earlier).tasks == earlier.tasks


def test_a_run_on_glue_resumes_with_its_targets_and_finds_its_files_elsewhere(real_data, tmp_path):
    glue = {"path": str(real_data / "glue"), "tasks": ["CoLA", "STS-B"]}
    toy = write_experiment(tmp_path, (), glue=glue, train={"recipe": "auto", "steps": 4, "eval_rows": 50})
    with signal_after(2):
        assert wcacl("train", toy, "--out", tmp_path / "run") == 143
    average = train(toy, tmp_path / "run", resume=True)["average"]
    written = load_experiment(tmp_path / "run" / "experiment.toml").glue
    assert (written.standardise, written.class_weights) == (True, "balanced")
    (tmp_path / "moved").symlink_to(real_data / "glue")
    moved = api.load_run(tmp_path / "run", [f"glue.path={tmp_path / 'moved'}"])
    assert moved.evaluate()["average"] == pytest.approx(average)


@pytest.mark.parametrize("row", ["uniform", "single-task"])
def test_a_row_of_a_comparison_gains_seeds_with_the_choices_of_its_first(toy, tmp_path, monkeypatch, row):
    (open_precision := toy.with_name("open.toml")).write_text(
        toy.read_text().replace('precision = "fp32"', "")
    )
    command = "compare", open_precision, "--strategies", row, "--set", "train.steps=1", "--out"

    def precisions(name):
        files = (tmp_path / name / row).glob("seed-*/**/experiment.toml")
        return {load_experiment(file).train.precision for file in files}

    monkeypatch.setattr(Machine, "of", lambda _: Machine())
    assert wcacl(*command, tmp_path / "old", "--seeds", 1) == 0
    monkeypatch.setattr(Machine, "of", lambda _: Machine(faster_integers=("int8",)))
    assert wcacl(*command, tmp_path / "old", "--seeds", 2, "--resume") == 0
    assert wcacl(*command, tmp_path / "new", "--seeds", 1) == 0
    assert (tmp_path / "old" / row / "seed-1").is_dir()
    assert (precisions("old"), precisions("new")) == ({"fp32"}, {"int8"})


@pytest.mark.parametrize(
    ("family", "beside_floats", "beside_int16"),
    [("bert", "int8", "int8"), ("modernbert", "int8", "int16"), ("distilbert", "fp32", "int16")],
)
def test_int8_is_taken_where_it_keeps_the_score(tmp_path, monkeypatch, family, beside_floats, beside_int16):
    toy = write_experiment(tmp_path, ("moods",), train={"recipe": "auto", "precision": None})
    write_encoder(tmp_path / "encoder", family, **FAMILY_SETTINGS.get(family, {}))
    for faster, expected in {("int8",): beside_floats, ("int8", "int16"): beside_int16}.items():
        monkeypatch.setattr(Machine, "of", lambda _, faster=faster: Machine(faster_integers=faster))
        assert planned(toy).settings.train.precision == expected


def test_a_resumed_run_of_passages_keeps_their_own_length(tmp_path):
    tables = {"train": {"recipe": "auto", "steps": 2}, "model": {"max_length": None}}
    toy = write_experiment(tmp_path, ("moods", "early"), **tables)
    with mock.patch.object(KINDS["qa"], "default_max_length", 48):
        with signal_after(1):
            assert wcacl("train", toy, "--out", tmp_path / "run") == 143
        train(toy, tmp_path / "run", resume=True)
    assert [task.max_length for task in load_experiment(tmp_path / "run/experiment.toml").task] == [64, 48]

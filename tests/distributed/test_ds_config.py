import json
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from toy_run import planned, write_experiment

from wcacl_fast.config import Experiment
from wcacl_fast.errors import InputError
from wcacl_fast.hardware import Machine
from wcacl_fast.run.folder import Run
from wcacl_fast.training.backends.deepspeed.settings import read_ds_config
from wcacl_fast.training.ranks import Ranks

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
MICRO, GAS, TOTAL = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
ALL_AUTO = json.loads(Path(__file__).with_name("ds-auto.json").read_text())


@pytest.fixture
def read(tmp_path):
    def read(config, ranks=1, **train):
        path = tmp_path / "ds.json"
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        experiment = Experiment.model_validate({"glue": {}, "train": train})
        experiment, settings = read_ds_config(path, experiment, Ranks(CPU, size=ranks))
        return experiment.train, settings

    return read


def optimizer(name, **params):
    return {"optimizer": {"type": name, "params": params}}


def scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize("name", ["ds.json", "configs/ds-stage3.json", "configs/ds-offload.json"])
def test_shipped_files_change_nothing_but_the_precision(read, name, ranks):
    train, settings = read((ROOT / name).read_text(), ranks)
    defaults = Experiment.model_validate({"glue": {}}).train
    assert train.model_dump() == defaults.replace(precision=Machine.of(CPU).best_precision).model_dump()
    assert settings.identity == {}
    assert settings.config["bf16"]["enabled"] == (train.precision == "bf16")


def test_every_auto_is_filled_from_the_experiment(read):
    train, settings = read(ALL_AUTO, 3, lr=0.5, warmup=0.4, max_grad_norm=0.25, precision="bf16")
    assert '"auto"' not in json.dumps(settings.config)
    assert (train.optimizer, train.batch_size, train.accumulation) == ("adamw", 8, 4)
    assert settings.table["gradient_clipping"] == 0.25
    assert settings.config["bf16"]["enabled"] and not settings.config["fp16"]["enabled"]
    rates = list(map(settings.schedule(10), range(10)))
    assert rates == pytest.approx(
        [0, 0, 0.25, 0.3962406, 0.5, 0.5, 0.5 * 5 / 6, 0.5 * 4 / 6, 0.25, 0.5 * 2 / 6]
    )


@pytest.mark.parametrize(
    ("config", "train", "expected"),
    [
        ({MICRO: 16}, {}, (16, 4)),
        ({GAS: 3}, {}, (8, 6)),
        ({MICRO: 4, GAS: 3, TOTAL: 24}, {"batch_size": 4, "accumulation": 6}, (4, 6)),
        ({TOTAL: 64}, {}, (8, 8)),
        ({TOTAL: 64, MICRO: 32}, {}, (32, 2)),
        ({TOTAL: 64, GAS: 1}, {}, (32, 2)),
        ({TOTAL: 64}, {"accumulation": 4}, (16, 4)),
    ],
)
def test_explicit_batch_sizes_are_honoured(read, config, train, expected):
    train, _ = read(config, ranks=2, **train)
    assert (train.batch_size, train.accumulation) == expected


@pytest.mark.parametrize(
    ("config", "precision"),
    [
        ({"bf16": {"enabled": False}}, "fp32"),
        ({"bfloat16": {"enabled": True}}, "bf16"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}}, "fp16"),
        ({"fp16": {"enabled": False}}, Machine.of(CPU).best_precision),
    ],
)
def test_precision(read, config, precision):
    assert read(config, precision="auto")[0].precision == precision


@pytest.mark.parametrize(
    ("config", "rule", "foreign"),
    [
        (optimizer("Adam", torch_adam=True), "adamw", None),
        (optimizer("adamw", amsgrad=False), "adamw", None),
        (optimizer("SGD", momentum=0), "sgd", None),
        (optimizer("Adamax"), "adamax", None),
        (optimizer("Adam", adam_w_mode=False), "adamw", {"type": "Adam", "params": {}}),
        (optimizer("SGD", momentum=0.9), "sgd", {"type": "SGD", "params": {"momentum": 0.9}}),
        (optimizer("rmsprop"), "adamax", {"type": "RMSprop", "params": {}}),
    ],
)
def test_optimizers_are_fused_where_the_rule_is_the_same(read, config, rule, foreign):
    train, settings = read(config)
    assert (train.optimizer, settings.identity.get("optimizer")) == (rule, foreign)


def test_the_optimizers_numbers_become_the_experiments(read):
    train, _ = read(optimizer("AdamW", lr=1e-3, betas=[0.8, 0.9], eps=1e-7, weight_decay=0))
    assert (train.lr, train.betas, train.eps, train.weight_decay) == (1e-3, [0.8, 0.9], 1e-7, 0)


@pytest.mark.parametrize(
    ("config", "rates"),
    [
        (scheduler("WarmupLR", warmup_max_lr=2, warmup_num_steps=2, warmup_type="linear"), [0, 0, 1, 2, 2]),
        (scheduler("StepLR", step_size=2, gamma=0.5), [2, 2, 1, 1, 0.5]),
    ],
)
def test_a_scheduler_block_gives_the_rates(read, config, rates):
    schedule = read(config, lr=2.0)[1].schedule(5)
    assert [schedule(step) for step in reversed(range(5))] == rates[::-1]


def test_the_saved_experiment_repeats_the_run(read, tmp_path):
    config = {MICRO: 2, GAS: 3} | optimizer("RMSprop", lr=0.1) | scheduler("WarmupLR", warmup_num_steps=7)
    train, settings = read(config, 2)
    run, plan = Run(tmp_path / "run"), planned(write_experiment(tmp_path, ("moods",)))
    plan = replace(plan, settings=plan.settings.replace(train=train), deepspeed=settings)
    with run.claimed(plan, Ranks(CPU), resume=False):
        again, repeated = read(config, 2, **tomllib.loads(run.experiment_file.read_text())["train"])
    assert (again.model_dump(), repeated.identity) == (train.model_dump(), settings.identity)
    assert repeated.schedule(100)(3) == settings.schedule(100)(3)


@pytest.mark.parametrize(
    ("config", "train", "words"),
    [
        ({MICRO: 16}, {"batch_size": 8}, [f"{MICRO} to 16", "train.batch_size to 8"]),
        ({GAS: 4}, {"accumulation": 4}, [f"{GAS} to 4", "8 batches", "train.accumulation to 4"]),
        ({MICRO: 4, GAS: 1, TOTAL: 16}, {}, [f"{TOTAL} to 16", f"{GAS} to 1"]),
        ({TOTAL: 20}, {}, [f"{TOTAL} is 20", "train.batch_size, which is 8"]),
        (
            {"gradient_clipping": 0},
            {"max_grad_norm": 2.0},
            ["gradient_clipping to 0", "max_grad_norm to 2.0"],
        ),
        ({"bf16": {"enabled": True}}, {"precision": "fp32"}, ["bf16.enabled to True", "precision to 'fp32'"]),
        (
            {"fp16": {"enabled": False}},
            {"precision": "fp16"},
            ["fp16.enabled to False", "precision to 'fp16'"],
        ),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, {}, ["fp16.enabled", "bf16.enabled"]),
        (optimizer("AdamW"), {"optimizer": "adamax"}, ["optimizer.type to 'AdamW'", "optimizer to 'adamax'"]),
        (optimizer("RMSprop"), {"optimizer": "sgd"}, ["optimizer.type to 'RMSprop'", "optimizer to 'sgd'"]),
        (optimizer("AdamW", lr=0.1), {"lr": 0.2}, ["optimizer.params.lr to 0.1", "train.lr to 0.2"]),
        (scheduler("WarmupLR", warmup_max_lr=0.1), {"lr": 0.2}, ["warmup_max_lr to 0.1", "train.lr to 0.2"]),
        (scheduler("WarmupLR", warmup_num_steps=3), {"warmup": 0.5}, ["steps to 3", "train.warmup to 0.5"]),
        (scheduler("WarmupLR", warmup_num_steps=3), {"warmup": 0.1}, ["steps to 3", "train.warmup to 0.1"]),
        (optimizer("RMSprop"), {"optimizer": "adamax"}, ["type to 'RMSprop'", "optimizer to 'adamax'"]),
        (scheduler("WarmUpLR"), {}, ["Did you mean 'WarmupLR'"]),
        (scheduler("WarmupLR", steps=3), {}, ["scheduler", "'steps'"]),
        (optimizer("AdamW", lr=-1), {}, ["optimizer.params.lr is -1", "greater than 0"]),
        (optimizer("SGD", momentun=0.9), {}, ["Did you mean 'momentum'"]),
        *((optimizer(name), {}, [name, "Choose from"]) for name in ("Lamb", "OneBitAdam", "Muon")),
        ({"optimizer": "Adam"}, {}, ["optimizer is 'Adam'", "block"]),
        ({"optimizer": {"type": "Adam", "params": 3}}, {}, ["optimizer.params is 3", "block"]),
        ({"zero_optimisation": {"stage": 3}}, {}, ["zero_optimisation", "Did you mean 'zero_optimization'"]),
        ({MICRO: 0}, {}, [f"{MICRO} is 0"]),
        ({"bf16": {"enabled": "yes"}}, {}, ["bf16.enabled is 'yes'"]),
        ({"zero_optimization": {"stage": 4}}, {}, ["stage is 4"]),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, {}, ["nvme", "not supported"]),
        ({"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}}, {}, ["ratio", "not supported"]),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, ["autotp_size", "not supported"]),
        ({"pipeline": {"stages": 2}}, {}, ["pipeline.stages", "not supported"]),
        ({"data_types": {"grad_accum_dtype": "fp32"}}, {"precision": "bf16"}, ["stage 2 or 3"]),
        ('{"bf16": {', {}, ["not JSON"]),
        ("[1]", {}, ["not a JSON object"]),
    ],
)
def test_a_mistake_is_named(read, config, train, words):
    with pytest.raises(InputError) as caught:
        read(config, ranks=2, **train)[1].schedule(10)
    assert [word for word in ("ds.json", *words) if word not in str(caught.value)] == []


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: No such file"):
        read_ds_config(tmp_path / "absent.json", Experiment.model_validate({"glue": {}}), Ranks(CPU))


def test_comments_and_keys_of_deepspeeds_own_pass(read):
    text = '{"_optimizer": {"type": "Lamb"}, // for now\n "gradient_predivide_factor": 2,}'
    train, settings = read(text)
    assert (train.optimizer, settings.config["gradient_predivide_factor"]) == ("adamax", 2)


@pytest.mark.parametrize("integers", ["int8", "int16"])
def test_integers_leave_the_floats_between_their_products_to_the_file(read, integers):
    for enabled, floats in {True: "bf16", False: "fp32"}.items():
        train, settings = read({"bf16": {"enabled": enabled}}, precision=integers)
        assert (train.precision, settings.floats) == (integers, floats)

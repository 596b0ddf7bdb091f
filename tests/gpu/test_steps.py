"""Training on a GPU. What does not need one runs on the CPU too, so that the tests themselves are tested."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from toy_models import (
    CPU,
    PACKED,
    assert_same,
    backend,
    gradients,
    network,
    random_batches,
    random_model,
    save,
)
from transformers import BertConfig

from bench import workload
from wcacl_fast import hardware
from wcacl_fast.config import TrainConfig
from wcacl_fast.training.backends.graphs import obstacle_to_graphs
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import Ranks

GPU = torch.device("cuda", 0)
DEVICES = [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
TOLERANCES = {"fp32": 2e-3, "bf16": 0.15, "fp16": 0.03}

# A fast path that fails its check falls back to its reference with this warning, and would pass untested.
pytestmark = pytest.mark.filterwarnings("error:The fast .* failed its check")


@pytest.fixture(autouse=True)
def fresh_compiler():
    """So many widths, dtypes and rates would reach the limit on recompiling, and then run uncompiled."""
    if torch.cuda.is_available():
        torch.compiler.reset()


def saved(family, folder):
    return save(random_model(family, width=96, heads=3), folder)  # heads of 32 can use flash attention


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved("bert", tmp_path_factory.mktemp("model"))


def one_step(plain, batches, step=0):
    """The scores, the training losses and the gradient, which is then cleared."""
    plain.load_state_dict(plain.state_dict() | {"loss_scale": 64.0})
    feeder = Feeder(plain, max_tokens=150)
    losses = feeder.fetch([feeder.score(batches), feeder.learn(batches, seed=0, step=step)])
    gradient = gradients(plain.network)
    plain.step(lr=0.0)
    return losses, gradient


def assert_same_step(actual, expected, precision):
    np.testing.assert_allclose(actual[0], expected[0], rtol=TOLERANCES[precision])
    assert_same(actual[1], expected[1], TOLERANCES[precision])


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", [*PACKED, "camembert"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_step_equals_the_cpus_in_fp32(tmp_path, device, family, precision):
    folder = saved(family, tmp_path)
    plain, reference = backend(folder, device, precision=precision), backend(folder)
    for spans in (False, True):
        batches = random_batches(spans=spans)
        assert_same_step(one_step(plain, batches), one_step(reference, batches), precision)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("device", DEVICES)
def test_training_with_dropout_fits_a_few_batches(folder, device, precision):
    plain, batches = backend(folder, device, dropout=0.1, precision=precision), random_batches()
    plain.load_state_dict(plain.state_dict() | {"loss_scale": 64.0})
    feeder = Feeder(plain, max_tokens=1000)
    before = feeder.fetch([feeder.score(batches)])
    for step in range(20):
        feeder.learn(batches, seed=0, step=step)
        plain.step(lr=2e-3)
    assert feeder.fetch([feeder.score(batches)]).mean() < before.mean() / 2


@pytest.mark.parametrize("device", DEVICES)
def test_recomputed_activations_get_the_same_masks(folder, device):
    settings = {"dropout": 0.3, "precision": "bf16", "cuda_graphs": False}  # graphs exclude recomputing
    stored, recomputed = (backend(folder, device, **settings) for _ in range(2))
    recomputed.network.encoder.recompute_activations()
    assert_same_step(one_step(recomputed, random_batches()), one_step(stored, random_batches()), "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("family", ["bert", "mpnet", "deberta-v2", "modernbert"])
def test_graphs_equal_eager_passes(tmp_path, family, precision, dropout):
    folder = saved(family, tmp_path)
    graphed = backend(folder, GPU, dropout, precision=precision)
    eager = backend(folder, GPU, dropout, precision=precision, cuda_graphs=False)
    eager.rounding = graphed.rounding  # PyTorch's masks depend on the shapes
    for step, spans in enumerate([False, True] * 3):  # each shape is met, captured, and then used again
        batches = random_batches(step, spans)
        assert_same_step(one_step(graphed, batches, step), one_step(eager, batches, step), precision)
    assert len(graphed.graphs) > 0


def test_graphs_exclude_activation_checkpointing():
    assert obstacle_to_graphs(TrainConfig(), on_gpu=True, packed=True) is None
    assert "activation_checkpointing" in obstacle_to_graphs(
        TrainConfig(activation_checkpointing=True), True, True
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["bert", "mpnet", "deberta-v2", "modernbert"])
def test_no_pass_or_step_reads_a_value_on_the_host(tmp_path, family, precision):
    """A tensor on the meta device has no values, so that any wait for the device is an error."""
    meta, folder = torch.device("meta"), saved(family, tmp_path)
    plain = PlainBackend(network(folder, dropout=0.1).to(meta), TrainConfig(precision=precision), Ranks(meta))
    feeder = Feeder(plain, max_tokens=1000)
    pending = [feeder.score(random_batches()), feeder.learn(random_batches(), seed=0, step=0)]
    plain.step(lr=1e-3)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        feeder.fetch(pending)


@contextmanager
def waits(device):
    """A list with an entry for every wait for a GPU; on a CPU, for every call that would be one."""
    if device.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            torch.cuda.set_sync_debug_mode("warn")
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", "called a synchronizing")
            caught.clear()
            try:
                yield caught
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return
    calls = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "item", "tolist", "__bool__", "__int__", "__float__"):
                calls.append(function.__name__)
            return function(*args, **kwargs or {})

    with Reads():
        yield calls


@pytest.mark.parametrize("scoring", ["fresh", "reuse"])
@pytest.mark.parametrize(
    ("device", "graphs"),
    [(CPU, False), *(pytest.param(GPU, graphs, marks=pytest.mark.gpu) for graphs in (False, True))],
    ids=["cpu", "gpu", "graphs"],
)
def test_a_round_waits_for_the_device_once(monkeypatch, device, graphs, scoring):
    monkeypatch.setattr(workload, "single", lambda: Ranks(device))
    config = BertConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=1, intermediate_size=40
    )
    work = workload.synthetic(config, hardware.Machine.of(device).best_precision, rows=workload.BATCH_SIZE)
    loop = work.loop(100, scoring, graphs)  # each task has one batch, so two rounds capture every graph
    for _ in range(2 * workload.STEPS_PER_ROUND):
        loop.advance()
    with waits(device) as seen:
        for _ in range(2 * workload.STEPS_PER_ROUND):
            loop.advance()
    assert len(seen) == 2

"""The route of an H100: whole layers, compiled by Inductor around flash attention, here its stand-in."""

from types import SimpleNamespace

import pytest
import torch
import toy_models
from toy_models import assert_same, gradients, random_items, random_model, save

from tests.distributed.runs import ALONE
from tests.rehearsal.pretend import flash
from wcacl_fast.config import TrainConfig
from wcacl_fast.model.encoders.compiled_layer import WHOLE_LAYER
from wcacl_fast.ops import attention, compiled, dispatch, mode
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder


def forward(*arguments, **options):
    out, log_sums, seed, unused, mask = flash.forward(*arguments, **options)
    return out, log_sums, seed.view(torch.uint64), unused.view(torch.uint64), mask


def backward(*arguments, **options):
    *before, seed, unused = arguments
    return flash.backward(*before, seed.view(torch.int64), unused, **options)


@pytest.fixture
def flash_on_the_cpu(monkeypatch):
    card = SimpleNamespace(capability=(9, 0))
    monkeypatch.setattr(flash, "cards", SimpleNamespace(current=SimpleNamespace(card=card)))
    monkeypatch.setattr(attention.gpu, "_fits_flash", lambda q: q.dtype == torch.bfloat16)
    monkeypatch.setattr(WHOLE_LAYER, "_trusted", {})
    monkeypatch.setattr(compiled, "compiles_on", lambda device: False)  # the ops outside the layer
    for path in dispatch.fast_paths():
        monkeypatch.setattr(path, "_chosen", {})
    with torch.library._scoped_library("aten", "IMPL") as library, mode.using_kernels(mode.COMPILED):
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        torch.compiler.reset()
        yield
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:The fast")
def test_a_compiled_layer_gives_flash_what_it_needs_and_draws_the_same_masks(flash_on_the_cpu, tmp_path):
    types = ["sliding_attention"]
    model = random_model("modernbert", width=32, heads=2, num_hidden_layers=1, layer_types=types)
    network = toy_models.network(save(model, tmp_path), dropout=0.2, pooling="mean")
    backend = PlainBackend(network, TrainConfig(precision="bf16"), ALONE)

    def gradient():
        backend.start_again()
        Feeder(backend, max_tokens=1000).learn([random_items([20, 3, 17])], seed=0, step=0)
        return gradients(backend.network)

    with compiled.uncompiled():
        expected = gradient()
    with torch.profiler.profile() as profiler:
        assert_same(gradient(), expected, tolerance=0.05)
    callers = [(event.name, event.cpu_parent.name) for event in profiler.events() if "::_flash" in event.name]
    assert [name for name, caller in callers if "CompiledFxGraph" in caller] == [
        "aten::_flash_attention_forward",
        "aten::_flash_attention_backward",
    ]

"""Whole layers under torch.compile, as Dynamo traces and guards them. The rehearsals also build kernels."""

import pytest
import torch
import toy_models
from toy_models import assert_same, gradients, random_batches, random_items, random_model, save

from wcacl_fast.config import TrainConfig
from wcacl_fast.model.encoders.compiled_layer import WHOLE_LAYER
from wcacl_fast.model.parameters import freeze
from wcacl_fast.ops import compiled
from wcacl_fast.ops.mode import using_kernels
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import Ranks

pytestmark = pytest.mark.filterwarnings("error:The fast")


@pytest.fixture
def layers_built(monkeypatch):
    """Each graph with a layer's products in it."""
    graphs = []

    def build(graph, inputs):
        if " @ " in graph.code:
            graphs.append(graph)
        return graph

    monkeypatch.setattr(compiled, "inductor", build)
    for path in compiled.REGISTERED.values():
        monkeypatch.setattr(path, "_trusted", {})
    with using_kernels("compiled"):
        yield graphs
    torch.compiler.reset()


def backend_of(network, frozen=False):
    train = TrainConfig(precision="fp32")
    network = freeze(network, train, *[network.encoder] * frozen)
    return PlainBackend(network, train, Ranks(torch.device("cpu")))


def gradient(backend, batches):
    backend.start_again()
    Feeder(backend, max_tokens=1000).learn(batches, seed=0, step=0)
    return {name: backend.network.get_parameter(name).grad.clone() for name in backend.shapes}


def assert_equals_uncompiled(backend, batches):
    with compiled.uncompiled():
        expected = gradient(backend, batches)
    assert_same(gradient(backend, batches), expected)


@pytest.mark.parametrize(
    ("family", "adapter", "kinds"),
    [
        ("modernbert", None, 4),  # the first has no norm; others see all tokens or near ones
        ("deberta-v2", None, 2),  # the last layer computes first tokens alone
        ("mpnet", "pals", 2),
        ("bert", "lora", 3),  # on a frozen encoder, the first layer's input needs no gradient
    ],
)
def test_a_kind_of_layer_is_compiled_once_and_has_the_same_gradient(
    layers_built, tmp_path, family, adapter, kinds
):
    folder = save(random_model(family, num_hidden_layers=6), tmp_path)
    backend = backend_of(toy_models.adapted(folder, adapter, dropout=0.2), frozen=adapter == "lora")
    assert len(layers_built) == kinds
    for lengths in ([5, 9, 2], [7, 7, 7, 7, 7, 7, 7], [2, 2]):
        assert_equals_uncompiled(backend, [random_items(lengths)])
    assert len(layers_built) == kinds


@pytest.mark.parametrize("wrong", ["outputs", "gradients"])
def test_a_wrong_layer_is_noticed_and_not_used(layers_built, monkeypatch, tmp_path, wrong):
    def spoilt(layer, *arguments, right=WHOLE_LAYER.reference):
        out = right(layer, *arguments)
        return out * 1.1 if wrong == "outputs" else out + (layer.up_bias - layer.up_bias.detach()).sum()

    monkeypatch.setattr(WHOLE_LAYER, "fast", spoilt)
    with pytest.warns(RuntimeWarning, match="The fast layer failed its check"):
        backend = backend_of(toy_models.network(save(random_model("bert"), tmp_path)))
    assert_equals_uncompiled(backend, random_batches(spans=False))
    assert gradients(backend.network)["encoder.layers.0.up_bias"].any()


def test_an_fp32_stream_may_carry_the_rounding_of_a_layer_in_bf16(layers_built, monkeypatch, tmp_path):
    def rounding_otherwise(*arguments, right=WHOLE_LAYER.reference):
        stream = right(*arguments)
        return stream._replace(total=stream.total * 1.01)

    monkeypatch.setattr(WHOLE_LAYER, "fast", rounding_otherwise)
    monkeypatch.setattr(compiled, "compiles_on", lambda device: False)  # the ops outside the layer
    network = toy_models.network(save(random_model("modernbert"), tmp_path))
    PlainBackend(network, TrainConfig(precision="bf16", max_tokens=48), Ranks(torch.device("cpu")))
    assert set(WHOLE_LAYER._trusted.values()) == {True}

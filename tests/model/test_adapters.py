"""Adapters in a pass that mixes tasks, against plain models that take one task's sequence at a time."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from toy_models import HEADS, PACKED, adapted, assert_same, random_items, random_model, save

from wcacl_fast.batching.packing import pack
from wcacl_fast.config import ModelConfig
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.adapters.pals import Pals
from wcacl_fast.ops.mode import using_kernels

ITEMS = [
    *random_items([7, 33], 0),
    *random_items([1, 18], 2),
    *random_items([12], 0, seed=1),
]  # none of 1 and 3


def ours(network, first_only):
    batch = pack(ITEMS)
    return network.encoder(batch, None, first_only, network.adapters.branches(batch, None))


def inputs_of(item, model):
    batch = pack([item])
    types = (
        {"token_type_ids": batch.segments[None].long()}
        if getattr(model.config, "type_vocab_size", 0) > 1
        else {}
    )
    return {"input_ids": batch.tokens[None].long(), **types}


def plain_pals(model, item, parts, heads):
    """BERT with one task's PALs, from the specification."""
    h = model.embeddings(**inputs_of(item, model))
    for number, layer in enumerate(model.encoder.layer):
        weight, bias = (
            parts[f"qkv_{part}"].chunk(len(model.encoder.layer))[number] for part in ("weight", "bias")
        )
        narrow = F.linear(h, parts["encode_weight"], parts["encode_bias"])
        q, k, v = (
            x.unflatten(2, (heads, -1)).transpose(1, 2) for x in F.linear(narrow, weight, bias).chunk(3, 2)
        )
        context = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        pal = F.gelu(F.linear(context, parts["decode_weight"], parts["decode_bias"]))
        a = layer.attention(h)[0]
        h = layer.output.LayerNorm(a + layer.output.dense(layer.intermediate(a)) + pal)
    return h[0]


def assert_equal_with_gradients(network, first_only, states_of):
    """`states_of(item, parts)` is the plain model. It shares the network's adapters, as views of them."""
    [stack] = network.adapters.stacks
    parameters = dict(stack.named_parameters())
    each = [
        states_of(item, {name: x.chunk(len(HEADS))[item.head] for name, x in parameters.items()})
        for item in ITEMS
    ]
    results = []
    for states in (ours(network, first_only), torch.cat([own[:1] if first_only else own for own in each])):
        upstream = torch.arange(states.numel()).sin().view(states.shape)
        gradients = torch.autograd.grad(states, list(parameters.values()), upstream)
        results.append({"states": states.detach()} | dict(zip(parameters, gradients, strict=True)))
    assert_same(*results)
    assert not any(results[0][name].chunk(len(HEADS))[1].any() for name in parameters)  # an absent task's


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("first_only", [False, True])
def test_pals_equal_the_specification(tmp_path, first_only, kernels):
    network = adapted(save(model := random_model("bert"), tmp_path), "pals")
    with using_kernels(kernels):
        assert_equal_with_gradients(
            network, first_only, lambda item, parts: plain_pals(model, item, parts, 2)
        )


@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize("adapter", ADAPTER_TYPES)
@pytest.mark.parametrize("family", PACKED)
def test_every_family_equals_its_stock_model_with_the_adapter_hooked_in(
    tmp_path, family, adapter, first_only
):
    network = adapted(save(model := random_model(family), tmp_path), adapter)

    def states_of(item, parts):
        own = network.adapters.weights_of(item.head)._replace(parts=parts)
        hooks = ADAPTER_TYPES[adapter].attach(own, network.encoder, model, torch.ones(1, item.length))
        states = model(**inputs_of(item, model)).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return states

    assert_equal_with_gradients(network, first_only, states_of)
    assert not torch.allclose(
        ours(network, first_only), network.encoder(pack(ITEMS), None, first_only), atol=1e-2
    )


@pytest.mark.parametrize("family", PACKED)
def test_merged_lora_gives_the_same_states(tmp_path, family):
    network = adapted(save(model := random_model(family), tmp_path), "lora")
    for item, states in zip(ITEMS, ours(network, False).split([item.length for item in ITEMS]), strict=True):
        merged = copy.deepcopy(model)
        assert ADAPTER_TYPES["lora"].merge(network.adapters.weights_of(item.head), network.encoder, merged)
        assert_same({"": states}, {"": merged(**inputs_of(item, model)).last_hidden_state[0]})


def test_pals_have_the_papers_number_of_parameters():
    bert_base = SimpleNamespace(config=SimpleNamespace(hidden_size=768), layers=range(12))
    parts = Pals.fresh(Pals.design_for(ModelConfig(), 768), bert_base, torch.zeros)
    assert sum(map(torch.numel, parts.values())) == 1_819_836

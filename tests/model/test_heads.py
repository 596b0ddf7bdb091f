"""Losses worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_models import HEADS, random_items

from wcacl_fast.batching.packing import Wanted, pack
from wcacl_fast.model.heads import Heads
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.pooling import PackedStates, Pooler, PoolerDesign


def item(length, head, *targets):
    [one] = random_items([length], head)
    return one._replace(examples=replace(one.examples, targets=np.array([targets], dtype=np.float32)))


def heads(dropouts=None):
    """The width is 1, and the pooler passes a positive number on unchanged."""
    rows = [[0, 1, 2], [3], [1, -1], [1, 2]]
    matrices = {
        head: HeadWeights(
            "linear", {"weight": torch.tensor(row)[:, None].float(), "bias": torch.zeros(len(row))}
        )
        for head, row in zip(HEADS, rows, strict=True)
    }
    pooler = Pooler(PoolerDesign(activation="relu"), {"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    return Heads(pooler, matrices, dropouts or {})


def test_each_sequence_gets_the_loss_of_its_own_head():
    batch = pack([item(1, 0, 2), item(2, 1, 0.5), item(1, 2, 1), item(3, 3, 0, 2)])
    hidden = torch.tensor([math.log(2), 0.5, 9, math.log(3), 0, math.log(2), math.log(3)])[:, None]
    span = (math.log((1 + 2 + 3) / 1) + math.log((1 + 4 + 9) / 9)) / 2
    sentences = [math.log((1 + 2 + 4) / 4), (1.5 - 0.5) ** 2, math.log((3 + 1 / 3) * 3)]
    assert heads().losses(
        PackedStates(hidden, replace(batch, wanted=Wanted(per_token=True))), False
    ).tolist() == pytest.approx([*sentences, span])
    first_tokens = hidden[batch.offsets[:-1]]
    assert heads().losses(
        PackedStates(first_tokens, batch, first_only=True), False
    ).tolist() == pytest.approx([*sentences, 0])


def test_other_heads_get_a_gradient_of_zero():
    module = heads()
    module.losses(PackedStates(torch.tensor([[0.5]]), pack([item(1, 1, 0.5)])), False).sum().backward()
    assert module.types.linear.weight.grad[:, 0].tolist() == [0, 0, 0, 2 * (1.5 - 0.5) * 0.5, 0, 0, 0, 0]


def test_each_head_has_its_own_dropout():
    torch.manual_seed(0)
    batch = pack([item(1, 1, 0)] * 2000 + [item(1, 2, 0)] * 100)
    losses = heads({"stars": 0.25}).losses(PackedStates(torch.ones(2100, 1), batch), True).detach()
    assert losses[:2000].unique().tolist() == pytest.approx([0, (3 / 0.75) ** 2])
    assert (losses[:2000] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert losses[2000:].unique().tolist() == pytest.approx([math.log(1 + math.exp(-2))])

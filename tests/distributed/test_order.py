"""Gradients arrive in one order, whatever a module does with its parameters."""

from itertools import permutations

import pytest
import torch
from torch import nn

from tests.distributed.runs import ALONE
from wcacl_fast.errors import TrainingError
from wcacl_fast.training.backends.deepspeed.order import FixedOrder, OrderGuard


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.tensor([value])) for value in (2.0, 3.0, 5.0))

    def forward(self, x, uses):
        for name in uses:
            x = x * getattr(self, name)
        return x


class Stack(nn.ModuleList):
    def __init__(self):
        super().__init__([Moody(), Moody()])

    def forward(self, uses):
        return self[1](self[0](torch.ones(1), uses), uses).sum()


def arrivals(network):
    seen = []
    for name, parameter in network.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    return seen


@pytest.mark.parametrize("uses", [*map("".join, permutations("abc")), "abca", "b"])
def test_the_order_is_fixed_and_the_gradients_are_unchanged(uses):
    held, free = Stack(), Stack()
    order, seen = FixedOrder(held), arrivals(held)
    with order.recording():
        loss = held(uses)
    order.imposed_on(loss).backward()
    free(uses).backward()
    assert seen == ["1.c", "1.b", "1.a", "0.c", "0.b", "0.a"]
    assert [p.grad.item() for p in held.parameters()] == [
        0 if p.grad is None else p.grad.item() for p in free.parameters()
    ]


def test_a_modules_gradients_do_not_wait_for_the_modules_before_it():
    network = Stack()
    order, seen = FixedOrder(network), arrivals(network)
    network[1].register_forward_pre_hook(lambda _, x: x[0].register_hook(lambda _: seen.append("0")) and None)
    with order.recording():
        loss = network("abc")
    order.imposed_on(loss).backward()
    assert seen.index("0") == 3


def passes(ranks, uses_by_pass):
    """How many passes and gradients each rank got through, and what stopped it."""
    network = Stack()
    guard, seen, done, message = OrderGuard(network, ranks), arrivals(network), 0, None
    try:
        for uses in uses_by_pass:
            network(uses[ranks.rank]).backward()
            guard.end_pass()
            done += 1
    except TrainingError as error:
        message = str(error)
    return ranks.everyones([done, len(seen), message])


def test_ranks_that_disagree_in_their_first_pass_all_stop(launch):
    for done, _, message in launch(2)(passes, [("abc", "acb")]):
        assert done == 0 and "rank 1 arrive in another order" in message
        assert "1.b came when that of 1.c was due" in message


@pytest.mark.parametrize("uses", ["acb", "ab"])
def test_a_later_gradient_out_of_turn_is_never_delivered(launch, uses):
    first, second = launch(2)(passes, [("abc", "abc"), ("abc", uses)])
    assert first == [2, 12, None]
    assert second[:2] == [1, 6] and "WCACL_KERNELS=reference" in second[2]


def test_a_last_gradient_that_never_comes_is_noticed(launch):
    assert "nothing came when that of 0.a was due" in launch(2)(without_the_last_gradient)


def without_the_last_gradient(ranks):
    network = Stack()
    guard = OrderGuard(network, ranks)
    network("abc").backward()
    guard.end_pass()
    network("abc").backward(inputs=list(network.parameters())[1:])
    with pytest.raises(TrainingError) as caught:
        guard.end_pass()
    return str(caught.value)


def test_a_single_rank_has_nobody_to_disagree_with():
    assert passes(ALONE, [("abc",), ("cab",)]) == [[2, 12, None]]

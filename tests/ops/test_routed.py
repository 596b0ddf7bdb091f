"""Maps that each sequence chooses for itself, against their references and against a loop over sequences."""

import pytest
import torch

from wcacl_fast.ops.routed import (
    Routes,
    add_low_rank,
    add_low_rank_reference,
    routed_linear,
    routed_linear_reference,
)

LENGTHS, SLOTS = [1, 30, 7, 13, 49, 2], [2, 0, -1, 2, 0, 3]  # nobody takes slot 1


def routes(device="cpu", slots=SLOTS):
    lengths = torch.tensor(LENGTHS)
    parts = torch.tensor(slots), torch.tensor([0, *lengths.cumsum(0)]), torch.repeat_interleave(lengths)
    return Routes(*(part.to(device, torch.int32) for part in parts))


@pytest.mark.parametrize(("inputs", "outputs", "rank"), [(1, 1, 1), (39, 300, 8), (270, 17, 19)])
def test_the_low_rank_kernel_equals_its_reference(target, inputs, outputs, rank):
    rows = sum(LENGTHS)
    shapes = (rows, outputs), (rows, inputs), (4, rank, inputs), (4, rank, outputs)
    arguments = *(target.random(*shape, scale=0.3) for shape in shapes), routes(target.device)
    target.assert_same(
        lambda y, *others: add_low_rank(y.clone(), *others), add_low_rank_reference, *arguments
    )


def test_the_routed_linear_map_equals_its_reference(target):
    arguments = target.random(sum(LENGTHS), 21), target.random(4, 10, 21), target.random(4, 10)
    target.assert_same(routed_linear, routed_linear_reference, *arguments, routes(target.device))


def test_the_references_give_each_sequence_its_own_weights():
    x, down, up, biases = (
        torch.randn(sum(LENGTHS), 5),
        torch.randn(4, 3, 5),
        torch.randn(4, 3, 6),
        torch.randn(4, 3),
    )
    pairs = list(zip(x.split(LENGTHS), SLOTS, strict=True))
    narrow = torch.cat([(rows @ down[slot].T + biases[slot]) * (slot >= 0) for rows, slot in pairs])
    wide = torch.cat([1 + rows @ down[slot].T @ up[slot] * (slot >= 0) for rows, slot in pairs])
    torch.testing.assert_close(routed_linear_reference(x, down, biases, routes()), narrow)
    torch.testing.assert_close(add_low_rank_reference(torch.ones(len(x), 6), x, down, up, routes()), wide)


def test_a_slot_that_has_no_weights_is_refused():
    x = torch.ones(sum(LENGTHS), 2)
    with pytest.raises(ValueError, match="slots must name"):
        add_low_rank(x.clone(), x, torch.ones(3, 1, 2), torch.ones(3, 1, 2), routes())

"""Rows of an embedding table, in fp32 whatever the table's dtype."""

from typing import Any

import torch
from torch import Tensor

from wcacl_fast.ops import mode
from wcacl_fast.ops.first_order import first_order_only
from wcacl_fast.ops.in_place import ledger_for


def lookup_reference(table: Tensor, rows: Tensor) -> Tensor:
    """table [V, H], integer rows [T] -> fp32 [T, H]."""
    return table.float().index_select(0, rows)


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """table [V, H], integer rows [T] -> fp32 [T, H]."""
    return (lookup_reference if mode.kernels() == mode.REFERENCE else _Lookup.apply)(table, rows.long())


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.rows, ctx.shape = table, rows, table.shape
        ctx.ledger = ledger_for(table) if table.dtype == torch.float32 else None
        return table.index_select(0, rows).float()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        if ctx.ledger:
            sums, _ = ctx.ledger.claim(ctx.table)
            sums.index_add_(0, ctx.rows, grad)
            return None, None
        # In fp32: a 16-bit sum over a thousand tokens of one segment would lose most of them.
        return grad.new_zeros(ctx.shape).index_add_(0, ctx.rows, grad).to(ctx.table.dtype), None

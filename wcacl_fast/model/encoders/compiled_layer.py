"""A whole layer as one compiled function, which all layers of its kind share.

A call of a compiled function costs the host more than the few ops that one fused kernel replaces.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from wcacl_fast.ops.attention.tiles import takes_bands
from wcacl_fast.ops.compiled import ALIGNMENT, Compiled, compiles_on, uncompiled
from wcacl_fast.ops.dispatch import assert_same_effects, effects
from wcacl_fast.ops.dropout import Dropout
from wcacl_fast.ops.linear import linear

if TYPE_CHECKING:
    from wcacl_fast.model.encoders.packed import PackedLayer, Turn

_SLACK = 2  # times an op's tolerance: a layer's dozen ops round differently once they are fused


def _compute(layer: "PackedLayer", x: Any, turn: "Turn", shared: Any, dropouts: tuple) -> Any:
    return layer.compute(x, turn, shared, dropouts)


class _CompiledLayer(Compiled):
    def _check(self, arguments: tuple) -> None:
        with uncompiled():
            effects(self.reference, arguments)  # Dynamo cannot trace the checks of attention's first use
            assert_same_effects(self.fast, self.reference, arguments, _SLACK, arguments[0].qkv_weight.dtype)


WHOLE_LAYER = _CompiledLayer("layer", _compute)


def compute_layer(
    layer: "PackedLayer", x: Any, turn: "Turn", shared: Any, dropouts: tuple[Dropout | None, ...]
) -> Any:
    """Where the whole does not suit, or has failed its check, each op is still compiled by itself."""
    weight, shape = layer.qkv_weight, turn.batch.shape
    suits = compiles_on(weight.device) and layer.linear is linear and weight.data_ptr() % ALIGNMENT == 0
    if not suits or turn.sample or shape.max_length < 2:
        return layer.compute(x, turn, shared, dropouts)
    inputs = (x,) if isinstance(x, Tensor) else x
    traits: tuple = (
        (type(layer), weight.shape, weight.dtype, weight.requires_grad, layer.window),
        tuple(part is not None and (part.dtype, part.requires_grad) for part in inputs),
        (turn.first_only, shape.sequences == 1, takes_bands(shape.max_length, layer.window)),
        tuple(map(type, turn.branches)),
        tuple(dropout and dropout.p for dropout in dropouts),
    )
    return WHOLE_LAYER.run(weight.device, traits, layer, x, turn, shared, dropouts)

"""Changes to an ONNX graph: new nodes, and a second way to the same outputs."""

from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common


class Editor:
    """Adds nodes to a graph, before its `place`."""

    def __init__(self, graph: Any) -> None:
        self._graph, self._names = graph, (f"int8.{number}" for number in count())
        self.place: Any = None

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        """NumPy's arrays and numbers among the inputs are stored in the graph."""
        values = [self.stored(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
        node = ir.node(operator, values, attributes, domain=domain, name=next(self._names))
        node.outputs[0].name = next(self._names)
        self._graph.insert_before(self.place, node)
        return node.outputs[0]

    def replace(self, node: Any, value: Any) -> None:
        [old] = node.outputs
        value.shape, value.type = old.shape, old.type
        old.replace_all_uses_with(value)

    def stored(self, array: Any) -> Any:
        value = _constant(next(self._names), array)
        self._graph.register_initializer(value)
        return value


def add_branch(model: Any, other: Any, switch: str) -> None:
    """Makes the model compute the other's graph where its input `switch` is true. Equal weights are shared.

    A caller may leave that input out.
    """
    inputs, outputs = (list(map(_like, values)) for values in (model.graph.inputs, model.graph.outputs))
    branches = {"then_branch": other.graph, "else_branch": model.graph}
    for side, graph in branches.items():
        for old, new in zip(graph.inputs, inputs, strict=True):
            old.replace_all_uses_with(new)
        graph.inputs.clear()
        for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
            value.name = f"{side}.{value.name}"
    is_on = _constant(switch, False)
    model.graph = ir.Graph(
        [*inputs, is_on],
        outputs,
        nodes=[ir.node("If", [is_on], branches, outputs=outputs)],
        opset_imports=model.opset_imports,
        name=model.graph.name,
    )
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.DeduplicateHashedInitializersPass()(model)
    model.graph.register_initializer(is_on)


def _constant(name: str, array: Any) -> Any:
    tensor = ir.tensor(np.array(array, order="C"), name=name)
    return ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)


def _like(value: Any) -> Any:
    return ir.val(value.name, value.dtype, value.shape)

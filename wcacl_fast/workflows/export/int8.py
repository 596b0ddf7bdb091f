"""Rewrites an exported graph to multiply in 8 bits, so that no row's result depends on the other rows.

ONNX Runtime's own quantiser gives a whole batch one scale. Here each token has its own, and all that comes
before a rounding is computed alike in any batch. Two changes of basis, which the weights undo, keep a few
large channels from taking up the whole range: smoothing (Xiao et al. 2023) and rotation (Ashkboos et al.
2024).
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from scipy.linalg import hadamard

from wcacl_fast.inference.onnx import OnnxModel
from wcacl_fast.model.precision import PROBE, PROBE_LENGTH, examples_of
from wcacl_fast.serving.metadata import Metadata
from wcacl_fast.workflows.export.fused import RUNTIME, fuse

_BLOCK = 16  # channels that are rotated together
_LEAST_WIDTH = 16  # narrower matrices, such as an adapter's, cost little as they are
_LEAST_ROWS = 1024  # of a table that is worth rounding
_LEAST_PEAK = 0.125  # of the mean: a channel that is quiet on the probe may not be so on other texts


def quantise(source: Path, target: Path) -> None:
    """Heads on whole sentences stay in fp32: they are small, and their features differ much in size."""
    model = ir.load(source, format="protobuf")
    products = defaultdict(list)
    for node in filter(_is_a_product_of_tokens, model.graph):
        products[node.inputs[0]].append(node)
    peaks, editor = _peaks(model, list(products), target.parent), _Editor(model.graph)
    for tokens, nodes in products.items():
        _round_products(editor, tokens, nodes, peaks[tokens])
    for node in list(filter(_is_a_large_lookup, model.graph)):
        _round_table(editor, node)
    fuse(model)
    RemoveUnusedNodesPass()(model)
    ir.save(model, target, format="protobuf")


def _is_a_product_of_tokens(node: Any) -> bool:
    """Whether it is [batch, length, K] times a stored [K, N]."""
    if node.op_type != "MatMul" or (matrix := node.inputs[1].const_value) is None:
        return False
    return (
        len(node.inputs[0].shape or ()) == 3 and len(matrix.shape) == 2 and min(matrix.shape) >= _LEAST_WIDTH
    )


def _is_a_large_lookup(node: Any) -> bool:
    if node.op_type != "Gather" or (table := node.inputs[0].const_value) is None:
        return False
    by_row = len(table.shape) == 2 and node.attributes.get_int("axis", 0) == 0
    return by_row and table.dtype == ir.DataType.FLOAT and table.shape[0] >= _LEAST_ROWS


def _peaks(model: Any, values: Sequence[Any], folder: Path) -> Mapping[Any, np.ndarray]:
    """Gives the largest magnitude in each channel of these values, on a few fixed texts."""
    model.graph.outputs.extend(values)
    with TemporaryDirectory(dir=folder, prefix=".") as scratch:
        ir.save(model, path := Path(scratch, "watched.onnx"), format="protobuf")
        graph = OnnxModel(path)
    for _ in values:
        model.graph.outputs.pop()
    metadata = Metadata(graph.metadata, path)
    length = min(PROBE_LENGTH, *(task.reader.max_length for task in metadata.tasks().values()))
    probe = examples_of(PROBE, metadata.sequencer(graph.takes_types), length)
    seen = graph.run([value.name for value in values], probe, range(len(probe)))
    return {value: np.abs(tokens).max(axis=(0, 1)) for value, tokens in zip(values, seen, strict=False)}


class _Editor:
    """Adds nodes to a graph, before its `place`."""

    def __init__(self, graph: Any) -> None:
        self._graph, self._names = graph, (f"int8.{number}" for number in count())
        self.place: Any = None

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        """NumPy's arrays and numbers among the inputs are stored in the graph."""
        values = [self._stored(x) if isinstance(x, np.ndarray | np.generic) else x for x in inputs]
        node = ir.node(operator, values, attributes, domain=domain, name=next(self._names))
        node.outputs[0].name = next(self._names)
        self._graph.insert_before(self.place, node)
        return node.outputs[0]

    def replace(self, node: Any, value: Any) -> None:
        [old] = node.outputs
        value.shape, value.type = old.shape, old.type
        old.replace_all_uses_with(value)

    def _stored(self, array: Any) -> Any:
        value = ir.val(name := next(self._names), const_value=ir.tensor(np.asarray(array), name=name))
        self._graph.register_initializer(value)
        return value


def _round_products(editor: _Editor, tokens: Any, nodes: Sequence[Any], peaks: np.ndarray) -> None:
    """The nodes multiply the same tokens, which are rounded once for all."""
    editor.place, matrices = nodes[0], [node.inputs[1].const_value.numpy() for node in nodes]
    depth, width = matrices[0].shape
    if depth > width and depth % _BLOCK == 0:  # a feed-forward block: which channels are large varies
        rotation = hadamard(_BLOCK, np.float32) / np.float32(_BLOCK**0.5)
        blocks = editor.add("Reshape", tokens, np.array([0, -1, _BLOCK]))
        tokens = editor.add("Reshape", editor.add("MatMul", blocks, rotation), np.array([0, -1, depth]))
        matrices = [(rotation @ x.reshape(-1, _BLOCK, x.shape[1])).reshape(x.shape) for x in matrices]
    else:
        smoothing = np.sqrt(_floored(np.abs(np.hstack(matrices)).max(axis=1)) / _floored(peaks))
        tokens, matrices = editor.add("Mul", tokens, smoothing), [x / smoothing[:, None] for x in matrices]
    largest, zero = editor.add("ReduceMax", editor.add("Abs", tokens), np.array([-1])), np.uint8(128)
    rounded = editor.add("QuantizeLinear", editor.add("Div", tokens, largest), np.float32(1 / 127), zero)
    for node, matrix in zip(nodes, matrices, strict=True):
        weights, scales = _rounded(matrix, _reach(matrix))
        factors = rounded, weights, largest, scales / 127, zero
        editor.replace(node, editor.add("MatMulIntegerToFloat", *factors, domain=RUNTIME))


def _round_table(editor: _Editor, node: Any) -> None:
    editor.place, (table, rows) = node, node.inputs
    table = table.const_value.numpy()
    entries, scales = _rounded(table, np.abs(table).max(axis=1, keepdims=True))
    found = editor.add("Cast", editor.add("Gather", entries, rows), to=ir.DataType.FLOAT)
    editor.replace(node, editor.add("Mul", found, editor.add("Gather", scales, rows)))


def _floored(peaks: np.ndarray) -> np.ndarray:
    return peaks.clip(min=_LEAST_PEAK * peaks.mean() or 1)


def _reach(matrix: np.ndarray) -> np.ndarray:
    """Gives each column's largest weight, or sum of two neighbours.

    Without VNNI, ONNX Runtime adds neighbouring products in 16 bits, and that sum must not overflow.
    """
    neighbours = np.add.reduceat(matrix, np.arange(0, len(matrix), 2))
    return np.maximum(np.abs(matrix).max(axis=0), np.abs(neighbours).max(axis=0))


def _rounded(values: np.ndarray, reach: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the int8 values and their scales."""
    scales = np.where(reach > 0, reach / 127, 1).astype(np.float32)
    return np.rint(values / scales).astype(np.int8), scales

"""Rewrites an exported graph to multiply in 8 bits, so that no row's result depends on the other rows.

ONNX Runtime's own quantiser gives a whole batch one scale. Here each token has its own, and all that comes
before a rounding is computed alike in any batch. Two changes of basis, which the weights undo, keep a few
large channels from taking up the whole range: smoothing (Xiao et al. 2023) and rotation (Ashkboos et al.
2024).
"""

import math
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

_BLOCK = 32  # channels that are rotated together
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
    passes = defaultdict(list)  # a graph may run the encoder several times, and stores its weights once
    for tokens, nodes in products.items():
        passes[tuple(_stored_factor(node) for node in nodes)].append(tokens)
    for factors, inputs in passes.items():
        matrices = [x.const_value.numpy().T if turned else x.const_value.numpy() for x, turned in factors]
        highest = np.max([peaks[tokens] for tokens in inputs], axis=0)
        _round_products(editor, {tokens: products[tokens] for tokens in inputs}, matrices, highest)
    for table in dict.fromkeys(node.inputs[0] for node in model.graph if _is_a_large_lookup(node)):
        _round_table(editor, table)
    fuse(model)
    RemoveUnusedNodesPass()(model)
    ir.save(model, target, format="protobuf")


def _stored_factor(node: Any) -> tuple[Any, bool]:
    """Gives a product's second factor, and whether it is transposed first, as those with several uses are."""
    source = (factor := node.inputs[1]).producer()
    return (source.inputs[0], True) if source and source.op_type == "Transpose" else (factor, False)


def _is_a_product_of_tokens(node: Any) -> bool:
    """Whether it is [batch, length, K] times a stored [K, N]."""
    if node.op_type != "MatMul" or (matrix := _stored_factor(node)[0].const_value) is None:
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
        value = ir.val(
            name := next(self._names), const_value=ir.tensor(np.array(array, order="C"), name=name)
        )
        self._graph.register_initializer(value)
        return value


def _round_products(
    editor: _Editor, products: Mapping[Any, Sequence[Any]], matrices: Sequence[np.ndarray], peaks: np.ndarray
) -> None:
    """Each of the `products`' inputs is rounded once, and has a node for each of the matrices."""
    depth, width = matrices[0].shape
    if smooths := depth <= width:  # within a feed-forward block, the large channels vary from token to token
        gains = np.sqrt(_floored(np.abs(np.hstack(matrices)).max(axis=1)) / _floored(peaks))
        matrices = [x / gains[:, None] for x in matrices]
    block = math.gcd(depth, _BLOCK)
    basis = hadamard(block, np.float32) / np.float32(block**0.5)
    matrices = [(basis @ x.reshape(-1, block, x.shape[1])).reshape(x.shape) for x in matrices]
    factors = (_rounded(matrix, _reach(matrix)) for matrix in matrices)
    stored = [(editor.stored(weights), editor.stored(scales / 127)) for weights, scales in factors]
    for tokens, nodes in products.items():
        editor.place = nodes[0]
        smooth = editor.add("Mul", tokens, gains) if smooths else tokens
        blocks = editor.add("Reshape", smooth, np.array([0, -1, block]))
        even = editor.add("Reshape", editor.add("MatMul", blocks, basis), np.array([0, -1, depth]))
        largest, zero = editor.add("ReduceMax", editor.add("Abs", even), np.array([-1])), np.uint8(128)
        rounded = editor.add("QuantizeLinear", editor.add("Div", even, largest), np.float32(1 / 127), zero)
        for node, (weights, scales) in zip(nodes, stored, strict=True):
            inputs = rounded, weights, largest, scales, zero
            editor.replace(node, editor.add("MatMulIntegerToFloat", *inputs, domain=RUNTIME))


def _round_table(editor: _Editor, table: Any) -> None:
    values = table.const_value.numpy()
    entries, scales = map(editor.stored, _rounded(values, np.abs(values).max(axis=1, keepdims=True)))
    for node in filter(_is_a_large_lookup, table.consumers()):
        editor.place, rows = node, node.inputs[1]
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

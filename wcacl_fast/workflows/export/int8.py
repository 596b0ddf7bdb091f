"""Rewrites an exported graph to multiply in 8 bits, so that no row's result depends on the other rows.

ONNX Runtime's own quantiser gives a whole batch one scale. Here each token has its own, and all that comes
before a rounding is computed alike in any batch. Two changes of basis, which the weights undo, keep a few
large channels from taking up the whole range: smoothing (Xiao et al. 2023) and rotation (Ashkboos et al.
2024).

Rounding still turns a close call now and then. For the kinds that make many calls in a row, the graph has a
precise branch, which also multiplies what rounding took from the tokens and from the weights.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from scipy.linalg import hadamard

from wcacl_fast.data.examples import Examples
from wcacl_fast.inference.onnx import MARGINS, PRECISE, OnnxModel
from wcacl_fast.model.precision import PROBE, PROBE_LENGTH, examples_of
from wcacl_fast.serving.metadata import Metadata
from wcacl_fast.workflows.export.editing import Editor, add_branch
from wcacl_fast.workflows.export.fused import RUNTIME, fuse

_BLOCK = 32  # channels that are rotated together
_LEAST_WIDTH = 16  # narrower matrices, such as an adapter's, cost little as they are
_LEAST_ROWS = 1024  # of a table that is worth rounding
_LEAST_PEAK = 0.125  # of the mean: a channel that is quiet on the probe may not be so on other texts
_STEP, _ZERO = np.float32(1 / 127), np.uint8(128)  # of a token, as a share of its largest channel
_PARTS = 16  # of a weight's step, in the precise branch
_DEVIATIONS = 4  # of a logit's error on the probe. A lead that is smaller is a close call


def quantise(source: Path, target: Path) -> None:
    peaks = _peaks(source)
    model = _in_integers(source, peaks, precise=False)
    metadata = Metadata(model.metadata_props, source)
    if tasks := [task for task in metadata.tasks().values() if task.kind.has_close_calls]:
        precise = _in_integers(source, peaks, precise=True)
        (rough, probe), (exact, _) = _with_probe(model, source), _with_probe(precise, source)
        errors = {task.name: rough.logits(probe, task) - exact.logits(probe, task) for task in tasks}
        margins = {name: _DEVIATIONS * float(np.sqrt(np.square(x).mean())) for name, x in errors.items()}
        model.metadata_props[MARGINS] = json.dumps(margins)
        add_branch(model, precise, PRECISE)
    ir.save(model, target, format="protobuf")


def _in_integers(source: Path, peaks: Mapping[str, np.ndarray], precise: bool) -> Any:
    """Heads on whole sentences stay in fp32: they are small, and their features differ much in size."""
    model = ir.load(source, format="protobuf")
    products, editor = _products(model), Editor(model.graph)
    passes = defaultdict(list)  # a graph may run the encoder several times, and stores its weights once
    for tokens, nodes in products.items():
        passes[tuple(_stored_factor(node) for node in nodes)].append(tokens)
    for factors, inputs in passes.items():
        matrices = [x.const_value.numpy().T if turned else x.const_value.numpy() for x, turned in factors]
        highest = np.max([peaks[tokens.name] for tokens in inputs], axis=0)
        _round_products(editor, {tokens: products[tokens] for tokens in inputs}, matrices, highest, precise)
    for table in dict.fromkeys(node.inputs[0] for node in model.graph if _is_a_large_lookup(node)):
        _round_table(editor, table, precise)
    fuse(model)
    RemoveUnusedNodesPass()(model)
    return model


def _products(model: Any) -> dict[Any, list[Any]]:
    """Lists the products that are rounded, by the tokens that they multiply."""
    products = defaultdict(list)
    for node in filter(_is_a_product_of_tokens, model.graph):
        products[node.inputs[0]].append(node)
    return products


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


def _peaks(source: Path) -> dict[str, np.ndarray]:
    """Gives the largest magnitude in each channel of the products' tokens, by their name, on the probe."""
    model = ir.load(source, format="protobuf")
    model.graph.outputs.extend(values := list(_products(model)))
    graph, probe = _with_probe(model, source)
    seen = graph.run(names := [value.name for value in values], probe, range(len(probe)))
    return {name: np.abs(tokens).max(axis=(0, 1)) for name, tokens in zip(names, seen, strict=False)}


def _with_probe(model: Any, source: Path) -> tuple[OnnxModel, Examples]:
    """Opens the model as it is now, and gives a few fixed texts to try it on."""
    with TemporaryDirectory(dir=source.parent, prefix=".") as scratch:
        ir.save(model, path := Path(scratch, "probed.onnx"), format="protobuf")
        graph = OnnxModel(path)
    metadata = Metadata(graph.metadata, source)
    length = min(PROBE_LENGTH, *(task.reader.max_length for task in metadata.tasks().values()))
    return graph, examples_of(PROBE, metadata.sequencer(graph.takes_types), length)


def _round_products(
    editor: Editor,
    products: Mapping[Any, Sequence[Any]],
    matrices: Sequence[np.ndarray],
    peaks: np.ndarray,
    precise: bool,
) -> None:
    """Each of the `products`' inputs is rounded once, and has a node for each of the matrices."""
    depth, width = matrices[0].shape
    if smooths := depth <= width:  # within a feed-forward block, the large channels vary from token to token
        gains = np.sqrt(_floored(np.abs(np.hstack(matrices)).max(axis=1)) / _floored(peaks))
        matrices = [x / gains[:, None] for x in matrices]
    block = math.gcd(depth, _BLOCK)
    basis = hadamard(block, np.float32) / np.float32(block**0.5)
    matrices = [(basis @ x.reshape(-1, block, x.shape[1])).reshape(x.shape) for x in matrices]
    factors = [_Rounded(editor, matrix, _reach(matrix)) for matrix in matrices]
    for tokens, nodes in products.items():
        editor.place = nodes[0]
        smooth = editor.add("Mul", tokens, gains) if smooths else tokens
        blocks = editor.add("Reshape", smooth, np.array([0, -1, block]))
        even = editor.add("Reshape", editor.add("MatMul", blocks, basis), np.array([0, -1, depth]))
        largest = editor.add("ReduceMax", editor.add("Abs", even), np.array([-1]))
        rounded = editor.add("QuantizeLinear", scaled := editor.add("Div", even, largest), _STEP, _ZERO)
        if precise:
            lost = editor.add("Sub", scaled, editor.add("DequantizeLinear", rounded, _STEP, _ZERO))
            rest = editor.add("QuantizeLinear", lost, _STEP * _STEP, _ZERO)
        for node, factor in zip(nodes, factors, strict=True):
            terms = [(rounded, factor.values, _STEP)]
            if precise:
                terms += [(rest, factor.values, _STEP * _STEP), (rounded, factor.rest, _STEP / _PARTS)]
            parts = [
                editor.add("MatMulIntegerToFloat", x, y, largest, step * factor.scales, _ZERO, domain=RUNTIME)
                for x, y, step in terms
            ]
            editor.replace(node, editor.add("Sum", *parts) if precise else parts[0])


def _round_table(editor: Editor, table: Any, precise: bool) -> None:
    values = table.const_value.numpy()
    rounded = _Rounded(editor, values, np.abs(values).max(axis=1, keepdims=True))
    scales = editor.stored(rounded.scales)
    for node in filter(_is_a_large_lookup, table.consumers()):
        editor.place, rows = node, node.inputs[1]
        found = editor.add("Cast", editor.add("Gather", rounded.values, rows), to=ir.DataType.FLOAT)
        if precise:
            rest = editor.add("Cast", rounded.rest_of(rows), to=ir.DataType.FLOAT)
            found = editor.add("Add", found, editor.add("Div", rest, np.float32(_PARTS)))
        editor.replace(node, editor.add("Mul", found, editor.add("Gather", scales, rows)))


class _Rounded:
    """A matrix in the graph: its `values` are int8, in steps of its `scales`."""

    def __init__(self, editor: Editor, matrix: np.ndarray, reach: np.ndarray) -> None:
        self.scales = np.where(reach > 0, reach / 127, 1).astype(np.float32)
        self._editor, self._steps = editor, matrix / self.scales
        self.values = editor.stored(np.rint(self._steps).astype(np.int8))

    @cached_property
    def rest(self) -> Any:
        """What rounding took, as int8, in parts of a step. All passes through the encoder share it."""
        return self._unpacked(self._packed)

    def rest_of(self, rows: Any) -> Any:
        return self._unpacked(self._editor.add("Gather", self._packed, rows))

    @cached_property
    def _packed(self) -> Any:
        """Half a byte each: the left half of a row in the high bits, and the right half in the low."""
        width, middle = self._steps.shape[1], _PARTS // 2
        parts = np.rint(_PARTS * (self._steps - np.rint(self._steps))).clip(max=middle - 1) + middle
        left, right = np.hsplit(np.pad(parts.astype(np.uint8), [(0, 0), (0, width % 2)]), 2)
        return self._editor.stored(left << 4 | right)

    def _unpacked(self, packed: Any) -> Any:
        add, width = self._editor.add, self._steps.shape[1]
        halves = (
            add("BitShift", packed, np.uint8(4), direction="RIGHT"),
            add("BitwiseAnd", packed, np.uint8(15)),
        )
        whole = add("Slice", add("Concat", *halves, axis=-1), *np.array([[0], [width], [-1]]))
        return add("Sub", add("Cast", whole, to=ir.DataType.INT8), np.int8(_PARTS // 2))


def _floored(peaks: np.ndarray) -> np.ndarray:
    return peaks.clip(min=_LEAST_PEAK * peaks.mean() or 1)


def _reach(matrix: np.ndarray) -> np.ndarray:
    """Gives each column's largest weight, or sum of two neighbours.

    Without VNNI, ONNX Runtime adds neighbouring products in 16 bits, and that sum must not overflow.
    """
    neighbours = np.add.reduceat(matrix, np.arange(0, len(matrix), 2))
    return np.maximum(np.abs(matrix).max(axis=0), np.abs(neighbours).max(axis=0))

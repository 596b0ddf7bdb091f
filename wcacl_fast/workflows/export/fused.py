"""Puts ONNX Runtime's own operators in the place of the patterns that they compute in one step."""

from typing import Any

from onnxscript.rewriter import pattern

RUNTIME = "com.microsoft"  # the domain of its operators


def fuse(model: Any) -> None:
    """An encoder that is built otherwise keeps its plain operators."""
    model.opset_imports[RUNTIME] = 1
    pattern.RewriteRuleSet([_Attention.rule(), _BiasGelu.rule()]).apply_to_model(model)


class _Attention(pattern.RewriteRuleClassBase):
    """BERT's, from the products of queries, keys and values, which have yet to get their biases."""

    def pattern(
        self, op: Any, q: Any, k: Any, v: Any, bq: Any, bk: Any, bv: Any, scale: Any, mask: Any
    ) -> Any:
        def heads(x: Any, order: list[int], **names: Any) -> Any:
            return op.Transpose(op.Reshape(x, _allow_other_inputs=True, **names), perm=order)

        scores = op.MatMul(heads(q + bq, [0, 2, 1, 3], _outputs=["parted"]), heads(k + bk, [0, 2, 3, 1]))
        attended = op.MatMul(op.Softmax(scores * scale + mask, axis=-1), heads(v + bv, [0, 2, 1, 3]))
        return op.Reshape(op.Transpose(attended, perm=[0, 2, 1, 3]), _allow_other_inputs=True)

    def check(self, context: Any, bq: Any, bk: Any, bv: Any, scale: Any, mask: Any, **_: Any) -> bool:
        """The operator takes no mask that is the same for all queries."""
        is_square = len(mask.shape or ()) == 4 and mask.shape[2] == mask.shape[3]
        return is_square and all(value.const_value is not None for value in (bq, bk, bv, scale))

    def rewrite(
        self, op: Any, q: Any, k: Any, v: Any, bq: Any, bk: Any, bv: Any, scale: Any, mask: Any, parted: Any
    ) -> Any:
        settings = {"num_heads": q.shape[-1] // parted.shape[-1], "scale": scale.const_value.numpy().item()}
        biases = op.Concat(bq, bk, bv, axis=0)
        return op.MultiHeadAttention(q, k, v, biases, None, mask, _domain=RUNTIME, **settings)


class _BiasGelu(pattern.RewriteRuleClassBase):
    def pattern(self, op: Any, x: Any, bias: Any) -> Any:
        biased = x + bias
        return biased * op.Mul(0.5, op.Erf(biased / 2**0.5) + 1.0)

    def check(self, context: Any, bias: Any, **_: Any) -> bool:
        return bias.const_value is not None and len(bias.shape) == 1

    def rewrite(self, op: Any, x: Any, bias: Any) -> Any:
        return op.BiasGelu(x, bias, _domain=RUNTIME)

"""Scaled dot-product attention as one step. No reader gives it: `idioms/attention.py` does."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Role
from ports.codegen.tree import Expression, Omittable, omit_if_default
from ports.graph.core import Op, Value

ALL = slice(None)
HEADS_AFTER_LENGTH = (0, 2, 1, 3)  # as Keras takes them
LOWEST_SAFE_BIAS = -100  # as in `biased_attention`


@dataclass(frozen=True)
class DotProductAttention(Op):
    """Takes query, key and value, each as (batch, heads, length, size) or without the heads.

    It has a mask or a bias, or neither, and with a bias it is not causal.
    """

    causal: bool = False
    mask: Value | None = None  # true where a query may attend to a key
    bias: Value | None = None  # added to the scores
    # A query that may attend to nothing gets the mean value. Otherwise the source gives it NaN.
    averages_blocked: bool = False
    scale: float | None = None  # None is one over the root of the size
    dropout: float = 0.0

    @property
    def options(self) -> dict[str, Omittable]:
        return {
            "is_causal": omit_if_default(self.causal, False),
            "scale": omit_if_default(self.scale, None),
        }

    def to_torch(self, emitter: Emitter) -> None:
        given = *emitter.inputs, self.mask, self.bias
        operands = [emitter.get(value) for value in given if value]
        rate = tree.Conditional(
            tree.expression(self.dropout), tree.SELF.attribute("training"), tree.expression(0.0)
        )
        dropout = rate if self.dropout else 0.0
        if self._mask_needs_helper():
            options = {"causal": self.causal, "zero_masked": False, "dropout": dropout}
            scale = self.options["scale"]
            emitter.give(tree.call("fused_attention", *operands, **options, scale=scale))
            return
        function = "F.scaled_dot_product_attention"
        if self._bias_needs_helper():
            function = "biased_attention"
        dropout_p = omit_if_default(dropout, 0.0)
        emitter.give(tree.call(function, *operands, dropout_p=dropout_p, **self.options))

    def _mask_needs_helper(self) -> bool:
        """PyTorch's function takes one mask, and gives zeros to a query that has no keys."""
        if self.mask is None:
            return False
        fixed = self.mask.constant
        may_block = fixed is None or not fixed.any(-1).all()
        return self.causal or (self.averages_blocked and may_block)

    def _bias_needs_helper(self) -> bool:
        if self.bias is None:
            return False
        fixed = self.bias.constant
        return fixed is None or bool(fixed.max(-1).min() <= LOWEST_SAFE_BIAS)

    def to_keras(self, emitter: KerasEmitter) -> None:
        if emitter.x.rank == 4:
            operands = [emitter.get(value, HEADS_AFTER_LENGTH) for value in emitter.inputs]
            emitter.give(self._keras_call(emitter, operands), HEADS_AFTER_LENGTH)
        else:  # Keras needs an axis for the one head
            operands = [emitter.with_new_axes(emitter.get(x), [2], 3) for x in emitter.inputs]
            emitter.give(self._keras_call(emitter, operands)[ALL, ALL, 0])

    def _keras_call(self, emitter: KerasEmitter, operands: list[Expression]) -> Expression:
        mask, bias = (_per_head(emitter, value) for value in (self.mask, self.bias))
        is_open = any(value.shape[-2] is None for value in emitter.inputs)
        if self.causal and is_open and emitter.in_a_class and not self.dropout:
            return tree.call("causal_attention", *operands, mask=mask, scale=self.options["scale"])
        if not self.dropout:
            function = "ops.dot_product_attention"
            return tree.call(function, *operands, bias=bias, mask=mask, **self.options)
        layer = Member.module("DotProductAttention", {}, {}, dropout=self.dropout, **self.options)
        layer = emitter.adopt(layer, "attention", (emitter.origin.layer, layer.construction))
        code = tree.call(MEMBER, *operands, bias=bias, attention_mask=mask)
        return emitter.step(code, layer, Role.LAYER)


def _per_head(emitter: Emitter, value: Value | None) -> Omittable:
    """A mask or a bias that broadcasts against (batch, heads, queries, keys)."""
    code = emitter.optional(value)
    if code and value and value.rank == emitter.x.rank == 3:
        code = emitter.with_new_axes(code, [1], 3)
    return omit_if_default(code, None)

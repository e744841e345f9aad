"""Multi-head attention, and the dot-product and additive attention layers."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Tensor
from ports.codegen.tree import omit_if_default
from ports.graph import mapping
from ports.graph.core import Op, Value, Weight
from ports.ops.elementwise import Cast, Elementwise
from ports.ops.indexing import with_new_axis
from ports.ops.registry import Call, reads

LOWEST = -1e30
PROJECTIONS = ("query", "key", "value", "output")


@dataclass(frozen=True)
class Attending(Op):
    """Takes query, key and value. Gives the result and the attention weights."""

    dropout: float
    mask: Value | None  # true where a query may attend to a key
    causal: bool
    zero_masked: bool  # what a query gets that may attend to nothing: zeros, or the mean value
    add_mask: bool  # as a large negative number, which lets a gradient reach such a query

    keeps_open_axes = True
    updates_in_training = True

    def call_helper(self, emitter: Emitter, module: Member, **more: Value | None) -> None:
        masks = {"mask": self.mask, **more}
        options = {
            name: omit_if_default(emitter.optional(mask), None) for name, mask in masks.items()
        }
        with_weights = _uses_weights(emitter)
        options["causal"] = omit_if_default(self.causal, False)
        options["return_weights"] = omit_if_default(with_weights, False)
        code = tree.call(MEMBER, *map(emitter.get, emitter.inputs), **options)
        emitter.give_all(emitter.unpack(code, 2 if with_weights else 1, module))


def _uses_weights(emitter: Emitter) -> bool:
    """Without them, PyTorch can take its fused kernel."""
    return any(map(emitter.is_used, emitter.outputs[1:]))


@dataclass(frozen=True)
class MultiHeadAttention(Attending):
    kernels: tuple[Weight, ...]  # in the order of PROJECTIONS
    biases: tuple[Weight, ...]

    def tensors(self) -> dict[str, Tensor]:
        found = {}
        for name, kernel in zip(PROJECTIONS, self.kernels, strict=True):
            way = mapping.matrix(kernel.array.shape, 2 if name == "output" else 1)
            found[f"{name}.weight"] = Tensor.of(kernel, way)
        for name, bias in zip(PROJECTIONS, self.biases, strict=False):
            found[f"{name}.bias"] = Tensor.of(bias, mapping.vector(bias.array.shape))
        return found

    @property
    def even_split(self) -> tuple[int, int] | None:
        size, heads, _ = self.kernels[0].array.shape
        return (heads, size) if self._fits_stock(with_weights=False) else None

    def to_torch(self, emitter: Emitter) -> None:
        size, heads, key_dim = self.kernels[0].array.shape
        sizes, tensors = {"embed_dim": size, "heads": heads}, self.tensors()
        options = {
            "dropout": omit_if_default(self.dropout, 0.0),
            "bias": omit_if_default(bool(self.biases), True),
        }
        # All of a model's attention layers get one class, so that equal blocks are alike.
        layers = [
            (node.op, any(map(emitter.is_used, node.outputs[1:])))
            for node in emitter.plan.graph.nodes
            if type(node.op) is MultiHeadAttention
        ]
        fit_stock = all(op._fits_stock(with_weights) for op, with_weights in layers)
        if fit_stock and not emitter.plan.sizes_vary:
            self._write_stock(emitter, sizes, tensors, options)
            return
        kind = "MultiHeadAttention"
        if any(with_weights or not op._is_usual() for op, with_weights in layers):
            kind = "GeneralMultiHeadAttention"
            options = {
                **{name: omit_if_default(n, None) for name, n in self._unusual_sizes().items()},
                "zero_masked": omit_if_default(self.zero_masked and bool(self.mask), False),
                "add_mask": omit_if_default(self.add_mask and bool(self.mask), False),
                **options,
            }
        module = Member.module(kind, {**sizes, "key_dim": key_dim}, tensors, **options)
        self.call_helper(emitter, module)

    def _unusual_sizes(self) -> dict[str, int | None]:
        """None for each that is as in the query's projection."""
        query, key, value, output = (kernel.array.shape for kernel in self.kernels)
        size, _, key_dim = query
        return {
            "value_dim": value[2] if value[2] != key_dim else None,
            "key_size": key[0] if key[0] != size else None,
            "value_size": value[0] if value[0] != size else None,
            "output_size": output[2] if output[2] != size else None,
        }

    def _is_usual(self) -> bool:
        """Whether the short helper has its sizes, and treats its mask as it does."""
        masks_as_keras_3 = not self.add_mask and self.zero_masked == (self.dropout > 0)
        return not any(self._unusual_sizes().values()) and (masks_as_keras_3 or not self.mask)

    def _fits_stock(self, with_weights: bool) -> bool:
        size, heads, key_dim = self.kernels[0].array.shape
        is_square = heads * key_dim == size and not any(self._unusual_sizes().values())
        # PyTorch's layer gives the weights after dropout, and Keras's those before it.
        drops_weights = self.dropout and with_weights
        return is_square and not (self.mask or self.causal or drops_weights)

    def _write_stock(
        self,
        emitter: Emitter,
        sizes: dict[str, int],
        tensors: dict[str, Tensor],
        options: dict[str, Any],
    ) -> None:
        stacked: dict[str, Tensor | None] = {}
        for part in ("weight", "bias") if self.biases else ("weight",):
            three = [tensors[f"{name}.{part}"] for name in PROJECTIONS[:3]]
            array = np.concatenate([tensor.array for tensor in three])
            sources = tuple(tensor.sources[0] for tensor in three)
            stacked[f"in_proj_{part}"] = dataclasses.replace(three[0], array=array, sources=sources)
            stacked[f"out_proj.{part}"] = tensors[f"output.{part}"]
        module = Member.module("nn.MultiheadAttention", sizes, stacked, batch_first=True, **options)
        weights = "average_attn_weights" if _uses_weights(emitter) else "need_weights"
        code = tree.call(MEMBER, *map(emitter.get, emitter.inputs), **{weights: False})
        emitter.give_all(emitter.unpack(code, 2, module))

    def to_keras(self, emitter: KerasEmitter) -> None:
        query, key, value = map(emitter.get, emitter.inputs)
        _, heads, key_dim = self.kernels[0].array.shape
        pairs = itertools.zip_longest(self.kernels, self.biases)
        tensors = {str(i): Tensor.optional(w) for i, w in enumerate(itertools.chain(*pairs))}
        layer = emitter.module(
            "layers.MultiHeadAttention",
            {},
            tensors,
            num_heads=heads,
            key_dim=key_dim,
            dropout=omit_if_default(self.dropout, 0.0),
            use_bias=omit_if_default(bool(self.biases), True),
        )
        # Keras gives zeros to a query that may attend to nothing only where it has the weights.
        scores = emitter.is_used(emitter.outputs[1]) or (self.zero_masked and not self.dropout)
        code = tree.call(
            MEMBER,
            query,
            value,
            key=omit_if_default(None if key is value else key, None),
            attention_mask=omit_if_default(emitter.optional(self.mask), None),
            use_causal_mask=omit_if_default(self.causal, False),
            return_attention_scores=omit_if_default(scores, False),
        )
        emitter.give_all(emitter.unpack(code, 2 if scores else 1, layer))


@dataclass(frozen=True)
class GroupedQueryAttention(MultiHeadAttention):
    """Its keys and values have fewer heads than its queries."""

    @property
    def even_split(self) -> tuple[int, int] | None:
        return None

    def to_torch(self, emitter: Emitter) -> None:
        size, heads, head_dim = self.kernels[0].array.shape
        sizes = {"embed_dim": size, "heads": heads}
        sizes |= {"key_value_heads": self.kernels[1].array.shape[1], "head_dim": head_dim}
        module = Member.module(
            "GroupedQueryAttention",
            sizes,
            self.tensors(),
            dropout=omit_if_default(self.dropout, 0.0),
            bias=omit_if_default(bool(self.biases), True),
        )
        self.call_helper(emitter, module)


@dataclass(frozen=True)
class Attention(Attending):
    additive: bool
    scale: Weight | None
    gain: Weight | None
    query_mask: Value | None

    def to_torch(self, emitter: Emitter) -> None:
        module = Member.module(
            "Attention",
            {},
            {
                "scale": Tensor.optional(self.scale),
                "gain": Tensor.optional(self.gain),
            },
            additive=omit_if_default(self.additive, False),
            scale_shape=omit_if_default(self.scale and self.scale.array.shape, None),
            gain=omit_if_default(bool(self.gain), False),
            dropout=omit_if_default(self.dropout, 0.0),
            zero_masked=omit_if_default(self.zero_masked and bool(self.mask), False),
            add_mask=omit_if_default(self.add_mask and bool(self.mask), False),
        )
        self.call_helper(emitter, module, query_mask=self.query_mask)


def _as_bool(call: Call, mask: Value) -> Value:
    return (
        mask
        if mask.dtype == "bool"
        else call.add(Cast("bool"), mask, shape=mask.shape, dtype="bool")
    )


def _is_plain(call: Call) -> bool:
    options = call.options
    unusual = options.get("use_gate") or options.get("sliding_window")
    flat = call.x.rank == 3 and call.arguments["value"].rank == 3
    return flat and not unusual and np.size(options.get("output_shape") or 0) == 1


def _is_plain_grouped(call: Call) -> bool:
    given = call.arguments
    tensors = (given.get(name) for name in ("query", "key", "value"))
    widths = {x.shape[-1] for x in tensors if x is not None}
    return _is_plain(call) and len(widths) == 1 and not given.get("return_attention_scores")


@reads(
    "GroupedQueryAttention",
    ignored=(
        *("head_dim", "num_query_heads", "num_key_value_heads", "use_bias"),  # in the weights
        *("use_gate", "sliding_window"),
    ),
    when=_is_plain_grouped,
)
@reads(
    "MultiHeadAttention",
    ignored=(
        *("num_heads", "key_dim", "value_dim", "use_bias", "output_shape"),  # in the weights
        *("query_shape", "key_shape", "value_shape", "attention_axes"),  # one sequence axis
        *("use_gate", "sliding_window", "flash_attention"),
    ),
    when=_is_plain,
)
def multi_head(call: Call, *, dropout: float, softmax_robust_masking: bool = False) -> list[Value]:
    given = call.arguments
    query, value = given["query"], given["value"]
    # The key's mask is often the value's, and then counts once.
    implicit = dict.fromkeys(
        (given[name], axis)
        for name, axis in (("query_mask", 2), ("value_mask", 1), ("key_mask", 1))
        if given.get(name) is not None
    )
    masks = [with_new_axis(call, _as_bool(call, mask), axis) for mask, axis in implicit]
    if (explicit := given.get("attention_mask")) is not None:
        masks.append(_as_bool(call, explicit))

    def both(a: Value, b: Value) -> Value:
        if max(a.rank, b.rank) == 4:  # one has an axis for the heads
            a, b = (with_new_axis(call, mask, 1) if mask.rank == 3 else mask for mask in (a, b))
        return call.add(
            Elementwise("LogicalAnd"), a, b, shape=(None,) * max(a.rank, b.rank), dtype="bool"
        )

    kind = MultiHeadAttention if call.kind == "MultiHeadAttention" else GroupedQueryAttention
    op = kind(
        dropout=float(dropout) if call.trains else 0.0,
        mask=functools.reduce(both, masks) if masks else None,
        causal=bool(given.get("use_causal_mask")),
        # Keras 3 takes another path, with another answer, for dropout or to give the weights.
        zero_masked=call.keras_version == 3 and (dropout > 0 or len(call.results) == 2),
        add_mask=call.keras_version == 2 and not softmax_robust_masking,
        kernels=tuple(weight for weight in call.weights if weight.name == "kernel"),
        biases=tuple(weight for weight in call.weights if weight.name == "bias"),
    )
    return call.add_many(op, [query, given.get("key") or value, value], call.results)


@reads("Attention", "AdditiveAttention", ignored=("use_scale",))
def attention(
    call: Call, *, dropout: float = 0.0, score_mode: str = "dot", causal: bool = False
) -> list[Value]:
    query, value, *key = call.x
    query_mask, mask, *_ = call.arguments.get("mask") or (None, None)
    op = Attention(
        dropout=float(dropout) if call.trains else 0.0,
        mask=mask and with_new_axis(call, mask, mask.rank - 1),
        causal=causal or bool(call.arguments.get("use_causal_mask")),
        zero_masked=call.keras_version == 3,
        add_mask=call.keras_version == 2,
        additive=call.kind == "AdditiveAttention" or score_mode == "concat",
        scale=call.weight("scale"),
        gain=call.weight("concat_score_weight"),
        query_mask=query_mask,
    )
    return call.add_many(op, [query, *(key or [value]), value], call.results)

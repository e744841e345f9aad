"""A product with a bare parameter, with or without a bias, is a dense layer."""

import math
from dataclasses import dataclass

from ports.graph import mapping
from ports.graph.core import Node, Size, Value, Weight
from ports.graph.orders import source_order
from ports.ops.custom import Parameter
from ports.ops.dense import Dense, MatMul
from ports.ops.elementwise import Elementwise
from ports.ops.idioms.contractions import Lettered, contraction
from ports.ops.idioms.matching import (
    Rewrite,
    Rewrites,
    Surroundings,
    both_orders,
    elementwise_name,
    layer_origin,
    varies_along,
)
from ports.ops.shape import Reshape, reshaped
from ports.ops.sizes import Length, lengths_of


@dataclass(frozen=True)
class Projection:
    """A contraction of a tensor with a parameter that is the same for all its other axes."""

    x: Lettered
    kernel: Lettered
    result: Lettered
    parameter: Node
    weight: Weight

    @property
    def kept(self) -> str:
        return self.result.shared_with(self.x)

    @property
    def inputs(self) -> str:
        return self.x.shared_with(self.kernel)

    @property
    def outputs(self) -> str:
        return self.result.shared_with(self.kernel)

    def kernel_sizes(self, letters: str) -> list[int]:
        return [self.weight.array.shape[axis] for axis in self.kernel.axes(letters)]

    def kernel_layout(self) -> mapping.Mapping:
        """From the parameter to a matrix of (inputs, outputs)."""
        steps: list[mapping.Permute | mapping.Reshape] = []
        axes = self.kernel.axes(self.inputs + self.outputs)
        if axes != source_order(len(axes)):
            steps.append(mapping.Permute(axes))
        if len(axes) > 2:
            inputs, outputs = self.kernel_sizes(self.inputs), self.kernel_sizes(self.outputs)
            matrix = math.prod(inputs), math.prod(outputs)
            steps.append(mapping.Reshape((*inputs, *outputs), matrix))
        return mapping.Mapping(tuple(steps))


def projection(around: Surroundings) -> Projection | None:
    product = contraction(around.node)
    if product is None:
        return None
    for x, other in product.both_orders():
        kernel = other.untransposed(around)
        node = around.maker(kernel.value)
        if not (node and isinstance(node.op, Parameter)):
            continue
        found = Projection(x, kernel, product.result, node, node.op.weight)
        is_plain = found.inputs and found.outputs and not set(found.inputs) & set(found.outputs)
        # A product of two weights has no batch, and is no layer's work.
        has_batch = None in x.sizes(found.kept)
        if is_plain and has_batch and x.sizes(found.inputs) == kernel.sizes(found.inputs):
            return found
    return None


def dense(around: Surroundings) -> Rewrites:
    found = projection(around)
    if found is None:
        return
    steps, product = [found.parameter, around.node], found.result.value
    addition = around.only_user(product)
    if addition and elementwise_name(addition) == "AddV2":
        for _, addend in both_orders(addition.inputs):
            parameter, bias = around.parameter(addend) or (None, None)
            is_bias = varies_along(addend, product, found.result.axes(found.outputs))
            if parameter and bias and is_bias and bias.trainable == found.weight.trainable:
                yield _as_dense(around, found, bias, addition.outputs[0], [*steps, parameter])
    yield _as_dense(around, found, None, product, steps)


def _as_dense(
    around: Surroundings, found: Projection, bias: Weight | None, old: Value, steps: list[Node]
) -> Rewrite:
    rewrite = Rewrite(old, steps, layer_origin(around.node, found.weight, "dense"))
    call, rank = rewrite.call, len(found.kept)
    inputs, outputs = found.kernel_sizes(found.inputs), found.kernel_sizes(found.outputs)
    x = found.x.arranged(call, found.kept + found.inputs)
    kept = lengths_of(call, x)[:rank]
    if len(inputs) > 1:
        x = reshaped(call, x, [*kept, math.prod(inputs)])
    op = Dense(found.weight, bias, found.kernel_layout())
    y = rewrite.add_layer(op, x, (*x.shape[:rank], math.prod(outputs)))
    if len(outputs) > 1:
        y = reshaped(call, y, [*kept, *outputs])
    Lettered(y, found.kept + found.outputs).arranged(call, found.result.letters)
    return rewrite


def product_of_flattened_rows(around: Surroundings) -> Rewrites:
    """`(x.reshape(-1, n) @ w + b).reshape(*x.shape[:-1], m)` needs neither reshape.

    Keras's `matmul` and `tensordot` come to that, and so does `addmm` on a sequence.
    """
    product = around.node
    if product.op != MatMul() or any(value.rank != 2 for value in product.inputs):
        return
    rows, matrix = product.inputs
    flattening, y, bias = around.maker(rows), product.outputs[0], None
    following = around.only_user(y)
    if following and elementwise_name(following) == "AddV2":
        bias = next((value for value in following.inputs if value.shape == y.shape[1:]), None)
        following = around.only_user(following.outputs[0]) if bias else None
    if not (flattening and isinstance(flattening.op, Reshape)):
        return
    if not (following and isinstance(following.op, Reshape)):
        return
    x, old = flattening.inputs[0], following.outputs[0]
    if not (x.rank and old.rank):
        return
    keeps_features = (x.shape[-1], old.shape[-1]) == matrix.shape and None not in matrix.shape
    if keeps_features and _restores_rows(following.op.shape, x, old):
        rewrite = Rewrite(old, [product])
        y = rewrite.call.add(MatMul(), x, matrix)
        if bias:
            rewrite.call.add(Elementwise("AddV2"), y, bias)
        yield rewrite


def _restores_rows(sizes: tuple[Size, ...], x: Value, result: Value) -> bool:
    """Whether a reshape to these sizes gives the leading axes of x. One may be left to follow."""
    if x.shape[:-1] != result.shape[:-1]:
        return False
    unproven = [
        axis
        for axis, size in enumerate(sizes[:-1])
        if x.shape[axis] is None and not _is_length(size, x, axis)
    ]
    return len(unproven) <= 1


def _is_length(size: Size, x: Value, axis: int) -> bool:
    node = size.node if isinstance(size, Value) else None
    return node is not None and node.op == Length(axis) and node.inputs == (x,)

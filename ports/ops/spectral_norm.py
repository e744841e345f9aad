"""Spectral normalisation, which takes a step of power iteration with each call in training.

Keras's overwrites the kernel, and PyTorch's divides by the norm anew in each call.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Member, Tensor
from ports.codegen.tree import omit_if_default
from ports.graph.core import Graph, Op, Value, Weight
from ports.ops import activation
from ports.ops.in_training import TRAINING
from ports.ops.registry import READERS, Call, ranks, reads
from ports.ops.torch_call import parameter

# The last axis of their kernels is the first of PyTorch's weights.
WRAPPED = ("Dense", *ranks("Conv{}D", "Conv{}DTranspose"))
EPSILONS = {2: 1e-6, 3: 1e-7}  # by the version of Keras


@dataclass(frozen=True)
class KernelNormalization(Op):
    """Keras's. It follows the layer whose kernel it overwrites, and passes its result on."""

    kernel: Weight
    vector: Weight
    iterations: int
    epsilon: float

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(*emitter.as_held(emitter.x))
        # A shared layer's later calls look for its module as it was made. The comparer has none.
        calls = [node for node in emitter.plan.graph.all_nodes() if node.op == self]
        if self.kernel in emitter.plan.owners and calls[-1] is emitter.node:
            self._wrap(emitter, emitter.plan.owners[self.kernel][0])

    def _wrap(self, emitter: Emitter, member: Member) -> None:
        tensors = {f"layer.{name}": tensor for name, tensor in member.tensors.items()}
        tensors["vector_u"] = Tensor(self.vector.array, (self.vector,), statistic=True)
        wrapper = Member.module(
            "SpectralNormalization",
            {"layer": member.construction},
            power_iterations=omit_if_default(self.iterations, 1),
            eps=omit_if_default(self.epsilon, EPSILONS[3]),
        )
        member.kind, member.arguments, member.tensors = wrapper.kind, wrapper.arguments, tensors
        for attribute, tensor in tensors.items():
            emitter.plan.owners.update(dict.fromkeys(tensor.sources, (member, attribute)))


def _wraps_a_stock_layer(call: Call) -> bool:
    inner = call.options["layer"]
    function = inner["config"].get("activation")
    return (
        inner["module"] == "keras.layers"
        and inner["class_name"] in WRAPPED
        and isinstance(function, str)
        and function in activation.NAMES
    )


@reads("SpectralNormalization", when=_wraps_a_stock_layer)
def kernel_normalization(call: Call, *, layer: dict[str, Any], power_iterations: int) -> Value:
    kind, options = layer["class_name"], dict(layer["config"])
    function = options.pop("activation")
    vector, kernel = call.weight("vector_u"), call.weight("kernel")
    assert vector and kernel
    weights = [kernel, *(weight for weight in call.weights if weight not in (kernel, vector))]
    (y,) = READERS[kind](dataclasses.replace(call, kind=kind, options=options, weights=weights))
    if call.trains:
        epsilon = EPSILONS[call.keras_version]
        op = KernelNormalization(kernel, vector, power_iterations, epsilon)
        y = call.add(op, y)
    return activation.named(dataclasses.replace(call, arguments={"x": y}), function=function)


@dataclass(frozen=True)
class SpectralNorm(Op):
    """PyTorch's. Takes the weight, `u` and `v`, and divides the weight by its spectral norm."""

    dim: int
    iterations: int
    epsilon: float
    u_first: bool  # the parametrization begins each step with `u`, and the older hook with `v`

    updates_in_training = True

    def to_torch(self, emitter: Emitter) -> None:
        """In inference, for the comparer."""
        weight, u, v = map(emitter.get, emitter.inputs)
        matrix = weight.method("movedim", self.dim, 0).method("flatten", 1)
        emitter.give(weight / (u @ matrix @ v))

    def to_keras(self, emitter: KerasEmitter) -> None:
        code = tree.call(
            "spectral_norm",
            *map(emitter.get, emitter.inputs),
            TRAINING,
            axis=omit_if_default(self.dim, 0),
            iterations=omit_if_default(self.iterations, 1),
            epsilon=omit_if_default(self.epsilon, 1e-12),
            u_first=omit_if_default(self.u_first, True),
        )
        emitter.give(code)


def updated_in_training(graph: Graph) -> Iterator[Weight]:
    """The weights that the port's forward pass changes, as the source's does."""
    for node in graph.all_nodes():
        if isinstance(node.op, KernelNormalization):
            yield from (node.op.kernel, node.op.vector)
        elif isinstance(node.op, SpectralNorm):
            yield from filter(None, map(parameter, node.inputs[1:]))

"""SimpleRNN, LSTM and GRU. PyTorch's own where they are exact, and a loop over time where not."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Role, Tensor
from ports.codegen.tree import (
    Expression,
    Name,
    Omittable,
    Variable,
    expression,
    omit_if_default,
    one_or_tuple,
)
from ports.graph.core import Initializer, LayerSetting, Op, Value, Weight, as_typed
from ports.graph.mapping import Mapping, Permute, Reorder
from ports.ops.activation import FUNCTIONS, canonical
from ports.ops.indexing import ALL, Flip, Index
from ports.ops.noise import Noise
from ports.ops.registry import READERS, Call, RefusedError, reads
from ports.ops.shape import joined
from ports.ops.state import Update
from ports.report.causes import Cause

STOCK = {"SimpleRNN": "nn.RNN", "LSTM": "nn.LSTM", "GRU": "nn.GRU"}
GATES = {"SimpleRNN": (0,), "LSTM": (0, 1, 2, 3), "GRU": (1, 0, 2)}  # Keras's z, r, h to r, z, n


@dataclass(frozen=True)
class Recurrent(Op):
    """Takes a sequence, then any initial states. Gives the outputs, then the final states.

    The states are those of the first direction, then those of any second.
    """

    kind: str
    directions: tuple[tuple[Weight, ...], ...]  # for each: kernel, recurrent kernel, any bias
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    reset_after: bool = True
    forget_bias: bool = False
    dropout: float = 0.0  # with a mask for each gate
    recurrent_dropout: float = 0.0
    mask: Value | None = None
    zero_masked: bool = False

    updates_in_training = True
    keeps_open_axes = True

    def weights_by_role(self) -> dict[str, Weight | None]:
        """Of one direction, since the comparer splits a layer that has two."""
        ((kernel, recurrent, *bias),) = self.directions
        return {"kernel": kernel, "recurrent kernel": recurrent, "bias": bias[0] if bias else None}

    def settings(self) -> list[LayerSetting]:
        return [
            LayerSetting("The activation", Cause.DIFFERENT_ACTIVATION, self.activation),
            LayerSetting("The gates' activation", Cause.DIFFERENT_ACTIVATION, self.gate_activation),
            LayerSetting("Resetting after the matrix product", Cause.GRU_RESET, self.reset_after),
            LayerSetting("The recurrent dropout", Cause.DROPOUT, as_typed(self.recurrent_dropout)),
        ]

    @property
    def is_stock(self) -> bool:
        # A masked layer also runs over the padding, where a ReLU's state could overflow.
        activations = ("tanh", "relu") if self.kind == "SimpleRNN" and not self.mask else ("tanh",)
        usual = self.activation in activations and self.gate_activation == "sigmoid"
        return usual and self.reset_after and not (self.dropout or self.recurrent_dropout)

    def tensors(self, weights: tuple[Weight, ...]) -> dict[str, Tensor]:
        kernel, recurrent, *biases = weights
        way, bias_way = gate_mappings(self.kind)
        found = {"weight_ih": Tensor.of(kernel, way), "weight_hh": Tensor.of(recurrent, way)}
        for bias in biases:
            if bias.array.ndim == 2:  # a GRU that resets after has PyTorch's two biases
                both = Tensor.of(bias, way)
                for name, column in zip(("bias_ih", "bias_hh"), both.array.T, strict=True):
                    found[name] = dataclasses.replace(both, array=column)
                continue
            tensor = Tensor.of(bias, bias_way)
            if self.forget_bias:
                ones = Initializer("forget_gate")
                tensor = dataclasses.replace(tensor, initializers=(*tensor.initializers, ones))
            found["bias_ih"] = tensor
            if self.is_stock:
                found["bias_hh"] = Tensor.filled(bias.array.shape, 0.0)
        return found

    def to_torch(self, emitter: Emitter) -> None:
        x, *states = map(emitter.get, emitter.inputs)
        first = self.directions[0]
        sizes = {"input_size": len(first[0].array), "hidden_size": len(first[1].array)}
        bias = omit_if_default(len(first) == 3, True)
        if self.is_stock:
            module = self._stock_module(sizes, bias)
            if self.mask:
                self._call_masked(emitter, module, x, emitter.get(self.mask), states)
            else:
                self._call_stock(emitter, module, x, states)
            return
        options = {
            "activation": omit_if_default(_function(self.activation), Name("torch.tanh")),
            "gate_activation": omit_if_default(
                _function(self.gate_activation), Name("torch.sigmoid")
            ),
            "dropout": omit_if_default(self.dropout, 0.0),
            "recurrent_dropout": omit_if_default(self.recurrent_dropout, 0.0),
            "zero_masked": omit_if_default(self.zero_masked and bool(self.mask), False),
        }
        kind = f"Keras{self.kind}{'' if self.reset_after else 'ResetBefore'}"
        module = Member.module(kind, sizes, {**self.tensors(first)}, bias=bias, **options)
        mask = omit_if_default(emitter.optional(self.mask), None)
        code = tree.call(MEMBER, x, *states, mask=mask)
        emitter.give_all(emitter.unpack(code, len(emitter.outputs), module))

    def _stock_module(self, sizes: dict[str, int], bias: Omittable) -> Member:
        tensors = {
            f"{name}_l0{suffix}": tensor
            for suffix, weights in zip(("", "_reverse"), self.directions, strict=False)
            for name, tensor in self.tensors(weights).items()
        }
        return Member.module(
            STOCK[self.kind],
            sizes,
            tensors,
            nonlinearity=omit_if_default(self.activation, "tanh"),
            bias=bias,
            batch_first=True,
            bidirectional=omit_if_default(len(self.directions) == 2, False),
        )

    def _call_masked(
        self,
        emitter: Emitter,
        module: Member,
        x: Expression,
        mask: Expression,
        states: list[Expression],
    ) -> None:
        with_cell = self.kind == "LSTM" and emitter.is_used(emitter.outputs[2])
        helper = "skip_masked_with_cell" if with_cell else "skip_masked"
        zero_masked = omit_if_default(self.zero_masked, False)
        code = tree.call(helper, MEMBER, x, mask, *states, zero_masked=zero_masked)
        emitter.give_all(emitter.unpack(code, 3 if with_cell else 2, module))

    def _call_stock(
        self, emitter: Emitter, module: Member, x: Expression, states: list[Expression]
    ) -> None:
        two_way = len(self.directions) == 2
        each, arguments = 2 if self.kind == "LSTM" else 1, [x]
        if states:
            rows = (states[place::each] for place in range(each))
            starts = [tree.call("torch.stack", row) if two_way else row[0][None] for row in rows]
            arguments.append(one_or_tuple(starts))
        used = [*map(emitter.is_used, emitter.outputs[1:])]
        sequence, finals = Variable(), [Variable() for _ in range(each if any(used) else 1)]
        target = expression((sequence, one_or_tuple(finals)))
        emitter.assign(target, tree.call(MEMBER, *arguments), emitter.adopt(module), Role.LAYER)
        emitter.give(sequence)
        for index in (index for index, is_used in enumerate(used) if is_used):
            direction, state = divmod(index, len(finals))
            emitter.give(finals[state][direction], index=index + 1)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, *states = map(emitter.get, emitter.inputs)
        used, first = [*map(emitter.is_used, emitter.outputs)], self.directions[0]
        only_last = len(self.directions) == 1 and not any(used[:1] + used[2:])
        with_states = any(used[1:]) and not only_last
        options = {
            "activation": omit_if_default(self.activation, "tanh"),
            "use_bias": omit_if_default(len(first) == 3, True),
            "return_sequences": omit_if_default(not only_last, False),
            "return_state": omit_if_default(with_states, False),
        }
        weights = (weight for direction in self.directions for weight in direction)
        tensors = {str(place): Tensor.of(weight) for place, weight in enumerate(weights)}
        kind, units = f"layers.{self.kind}", len(first[1].array)
        if len(self.directions) == 1:
            layer = emitter.module(kind, {"units": units}, tensors, **options)
        else:
            inner = tree.call(kind, units, **options)
            layer = emitter.module("layers.Bidirectional", {"layer": inner}, tensors)
        mask = omit_if_default(emitter.optional(self.mask), None)
        code = tree.call(MEMBER, x, initial_state=omit_if_default(states, []), mask=mask)
        count = len(emitter.outputs) if with_states else 1
        for index, result in enumerate(emitter.unpack(code, count, layer), only_last):
            emitter.give(result, index=index)


def gate_mappings(kind: str) -> tuple[Mapping, Mapping]:
    """For a matrix, and for a vector."""
    gates = Reorder(GATES[kind])
    return Mapping((Permute((1, 0)), gates)), Mapping((gates,))


def _function(name: str) -> Expression:
    return tree.call("nn.Identity") if name == "linear" else Name(FUNCTIONS[name])


def _describe(call: Call, kind: str, options: dict[str, Any], weights: list[Weight]) -> Recurrent:
    names = [options["activation"] or "linear", options.get("recurrent_activation", "sigmoid")]
    if not all(isinstance(name, str) for name in names):
        raise RefusedError("it has a custom activation")
    activation, gate = (canonical(name, call.keras_version) for name in names)
    if {activation, gate} - {*FUNCTIONS, "linear"} or "leaky_relu" in (activation, gate):
        raise RefusedError(f"its activations, {activation} and {gate}, are not supported")
    return Recurrent(
        kind,
        (tuple(weights),),
        activation,
        gate,
        reset_after=options.get("reset_after", True),
        forget_bias=options.get("unit_forget_bias", False),
        recurrent_dropout=float(options["recurrent_dropout"]) if call.trains else 0.0,
    )


def results_of(op: Recurrent, x: Value) -> list[Value]:
    units, ways = len(op.directions[0][1].array), len(op.directions)
    states = [Value((x.shape[0], units))] * (2 if op.kind == "LSTM" else 1) * ways
    return [Value((*x.shape[:2], units * ways)), *states]


@reads(
    *STOCK,
    ignored=(
        *("units", "use_bias", "unroll", "use_cudnn", "input_dim", "input_length"),
        # `_describe` reads these.
        *("activation", "recurrent_activation", "reset_after", "unit_forget_bias"),
    ),
)
def recurrent(
    call: Call,
    *,
    return_sequences: bool,
    return_state: bool,
    go_backwards: bool,
    stateful: bool,
    dropout: float,
    recurrent_dropout: float,
    implementation: int = 2,
    zero_output_for_mask: bool = False,
    time_major: bool = False,
) -> list[Value]:
    if stateful or time_major:
        raise RefusedError("it is time-major, or is stateful where its state cannot be followed")
    x, *states = as_list(call.x)
    states = states or as_list(call.arguments.get("initial_state") or [])
    mask = as_list(call.arguments.get("mask"))[0]
    dropout = float(dropout) if call.trains else 0.0
    if dropout and (call.kind == "SimpleRNN" or not (implementation == 1 or recurrent_dropout)):
        # One mask serves all gates, so it can stand before the layer.
        x, dropout = call.add(Noise("nn.Dropout", dropout, (1,)), x, shape=x.shape), 0.0
    if go_backwards:
        x = call.add(Flip((1,)), x, shape=x.shape)
        mask = mask and call.add(Flip((1,)), mask, shape=mask.shape, dtype=mask.dtype)
    op = _describe(call, call.kind, call.options, call.weights)
    op = dataclasses.replace(op, dropout=dropout, mask=mask, zero_masked=zero_output_for_mask)
    sequence, *finals = call.add_many(op, [x, *states], results_of(op, x))
    output = sequence if return_sequences else call.add(Index((ALL, -1, ALL)), sequence)
    return [output, *finals] if return_state else [output]


def stateful_recurrent(call: Call, updates: list[Update]) -> list[Value]:
    """A layer that starts from the states which its last call ended in."""
    if call.arguments.get("initial_state") is not None or len(as_list(call.x)) > 1:
        raise RefusedError("it is stateful, and is also given an initial state")
    options = call.options | {"stateful": False, "return_state": True}
    arguments = call.arguments | {"initial_state": [update.new for update in updates]}
    plain = dataclasses.replace(call, options=options, arguments=arguments)
    output, *finals = READERS[call.kind](plain)
    for update, final in zip(updates, finals, strict=True):
        update.assign(call, final)
    return [output, *finals] if call.options["return_state"] else [output]


def as_list(item: Any) -> list[Any]:
    return list(item) if isinstance(item, list | tuple) else [item]


def _is_one_module(call: Call) -> bool:
    """Whether PyTorch's `bidirectional=True` is exact. If not, each direction is read by itself."""
    layers = [call.options["layer"], call.options.get("backward_layer") or call.options["layer"]]
    kind, (forward, backward) = layers[0]["class_name"], (layer["config"] for layer in layers)
    given = (*as_list(call.arguments.get("mask")), call.arguments.get("initial_state"))
    unusual = ("return_state", "go_backwards", "stateful", "time_major", "dropout")
    if kind not in STOCK or kind != layers[1]["class_name"] or any(map(forward.get, unusual)):
        return False
    if any(given) or not isinstance(call.x, Value) or call.options["merge_mode"] != "concat":
        return False
    if any(forward[key] != backward.get(key) for key in forward.keys() - {"name", "go_backwards"}):
        return False
    try:
        return _describe(call, kind, forward, call.weights).is_stock
    except RefusedError:
        return False


@reads("Bidirectional", ignored=("backward_layer", "merge_mode"), when=_is_one_module)
def bidirectional(call: Call, *, layer: dict[str, Any]) -> Value:
    half = len(call.weights) // 2
    op = _describe(call, layer["class_name"], layer["config"], call.weights)
    op = dataclasses.replace(
        op, directions=(tuple(call.weights[:half]), tuple(call.weights[half:]))
    )
    sequence, *finals = call.add_many(op, [call.x], results_of(op, call.x))
    if layer["config"]["return_sequences"]:
        return sequence
    return joined(call, finals[:: len(finals) // 2], 1)


def final_state(x: Value, items: Sequence[object]) -> Value | None:
    """The state that `x[items]` is, if that is the last step of a one-way layer's outputs."""
    node = x.node
    one_way = node and isinstance(node.op, Recurrent) and len(node.op.directions) == 1
    return (
        node.outputs[1]
        if node and one_way and x is node.outputs[0] and items == [ALL, -1, ALL]
        else None
    )

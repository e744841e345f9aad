"""Keras's `ConvLSTM1D`, `2D` and `3D`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.program import MEMBER, Member, Tensor
from ports.codegen.tree import Expression, Name, compact, omit_if_default
from ports.graph import mapping
from ports.graph.core import Initializer, Value, Weight
from ports.ops.activation import FUNCTIONS, canonical
from ports.ops.indexing import Flip, along
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads
from ports.ops.windows import Window

KINDS = ranks("ConvLSTM{}D")


@dataclass(frozen=True)
class ConvLSTM(Window):
    """Takes a sequence of images, then any initial states. Gives the outputs, then the states."""

    kernel: Weight
    recurrent_kernel: Weight
    bias: Weight | None
    activation: str
    gate_activation: str
    forget_bias: bool
    dropout: float
    recurrent_dropout: float
    mask: Value | None
    zero_masked: bool

    def weights_by_role(self) -> dict[str, Weight | None]:
        return {"kernel": self.kernel, "recurrent kernel": self.recurrent_kernel, "bias": self.bias}

    def to_torch(self, emitter: Emitter) -> None:
        x, *states = emitter.inputs
        of_image = self.order(x.rank - 1)
        of_sequence = (0, of_image[1] + 1, 1, *(axis + 1 for axis in of_image[2:]))
        code = tree.call(
            MEMBER,
            emitter.get(x, of_sequence),
            *(emitter.get(state, of_image) for state in states),
            mask=omit_if_default(emitter.optional(self.mask), None),
        )
        results = emitter.unpack(code, 3, self._module(Value(x.shape[1:])))
        for index, order in enumerate((of_sequence, of_image, of_image)):
            emitter.give(results[index], order, index)

    def _module(self, image: Value) -> Member:
        *_, channels, gates = self.kernel.array.shape
        way, bias = mapping.kernel(image.rank), Tensor.optional(self.bias)
        if bias and self.forget_bias:
            initializers = (*bias.initializers, Initializer("forget_gate"))
            bias = dataclasses.replace(bias, initializers=initializers)
        tensors = {
            "weight_ih": Tensor.of(self.kernel, way),
            "weight_hh": Tensor.of(self.recurrent_kernel, way),
            "bias": bias,
        }
        pads = tuple(pad for pair in reversed(self.pads(image) or ()) for pad in pair)
        return Member.module(
            "ConvLSTM",
            {"in_channels": channels, "filters": gates // 4},
            tensors,
            kernel_size=self.size,
            stride=omit_if_default(compact(self.strides), 1),
            padding=omit_if_default(pads, (0,) * len(pads)),
            dilation=omit_if_default(compact(self.dilation), 1),
            bias=omit_if_default(self.bias is not None, True),
            activation=omit_if_default(_function(self.activation), Name("torch.tanh")),
            gate_activation=omit_if_default(_function(self.gate_activation), Name("torch.sigmoid")),
            dropout=omit_if_default(self.dropout, 0.0),
            recurrent_dropout=omit_if_default(self.recurrent_dropout, 0.0),
            zero_masked=omit_if_default(self.zero_masked and bool(self.mask), False),
        )


def _function(name: str) -> Expression:
    return tree.call("nn.Identity") if name == "linear" else Name(FUNCTIONS[name])


def _activation(call: Call, name: object) -> str:
    name = canonical(name, call.keras_version) if isinstance(name, str) else "a custom one"
    if name not in (*FUNCTIONS, "linear") or name == "leaky_relu":
        raise RefusedError(f"its activation, {name}, is not supported")
    return name


@reads(*KINDS, ignored=("filters", "use_bias", "unroll"))
def conv_lstm(
    call: Call,
    *,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    padding: str,
    data_format: str,
    dilation_rate: Sequence[int],
    activation: object,
    recurrent_activation: object,
    unit_forget_bias: bool,
    dropout: float,
    recurrent_dropout: float,
    return_sequences: bool,
    return_state: bool,
    go_backwards: bool,
    stateful: bool,
    zero_output_for_mask: bool = False,
    time_major: bool = False,
) -> list[Value]:
    if stateful or time_major:
        raise RefusedError("it is time-major, or is stateful where its state cannot be followed")
    x, *states = call.x if isinstance(call.x, list | tuple) else [call.x]
    states = states or list(call.arguments.get("initial_state") or [])
    mask = call.arguments.get("mask")
    mask = mask[0] if isinstance(mask, list | tuple) else mask
    if None in x.shape[2:] or (mask and mask.rank != 2):
        raise RefusedError("its images have an open size, or its mask is not one for each step")
    if go_backwards:
        x = call.add(Flip((1,)), x, shape=x.shape)
        mask = mask and call.add(Flip((1,)), mask, shape=mask.shape, dtype=mask.dtype)
    kernel, recurrent_kernel, *bias = call.weights
    op = ConvLSTM(
        is_last(data_format),
        tuple(kernel_size),
        tuple(strides),
        tuple(dilation_rate),
        padding,
        kernel,
        recurrent_kernel,
        bias[0] if bias else None,
        _activation(call, activation or "linear"),
        _activation(call, recurrent_activation or "linear"),
        unit_forget_bias,
        float(dropout) if call.trains else 0.0,
        float(recurrent_dropout) if call.trains else 0.0,
        mask,
        zero_output_for_mask,
    )
    image = call.result.shape[-(x.rank - 2) :]
    state = Value((x.shape[0], *image))
    like = [Value((*x.shape[:2], *image)), state, state]
    sequence, *finals = call.add_many(op, [x, *states], like)
    output = sequence if return_sequences else along(call, sequence, 1, -1)
    return [output, *finals] if return_state else [output]

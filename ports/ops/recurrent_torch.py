"""The readers of PyTorch's recurrent layers and cells."""

from collections.abc import Sequence

from ports.graph.core import Value
from ports.graph.mapping import Location
from ports.ops.elementwise import compute
from ports.ops.indexing import along, with_new_axis
from ports.ops.noise import dropped
from ports.ops.recurrent import Recurrent, as_list, gate_mappings, results_of
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.shape import joined, swapped
from ports.ops.sizes import is_zeros
from ports.ops.torch_call import TorchCall, parameter
from ports.report.causes import Cause

TORCH_KINDS = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "SimpleRNN", "rnn_relu": "SimpleRNN"}


def _torch_layer(
    call: TorchCall,
    x: Value,
    states: list[Value],
    directions: list[Sequence[Value]],
    mask: Value | None = None,
) -> list[Value]:
    """One layer of a stack, batch first. Each direction has two or four tensors."""
    name = call.kind[6:].removesuffix("_cell")
    kind, found = TORCH_KINDS[name], []
    way, bias_way = gate_mappings(kind)
    for kernel, recurrent, *biases in directions:
        live = [bias for bias in biases if getattr(parameter(bias), "trainable", False)]
        if kind != "GRU":  # only their sum matters, so one may be frozen
            biases.sort(key=lambda bias: bias not in live)
        needed = biases if kind == "GRU" else biases[:1]
        if not (call.owns(kernel, recurrent, *needed) and all(map(call.owns, biases))):
            raise RefusedError(
                "its weights are computed, shared with another layer, or partly frozen"
            )
        weights = [call.take(kernel, way), call.take(recurrent, way)]
        if biases and kind == "GRU":
            weights.append(
                call.held(*((b, Location(b.name, way, column=c)) for c, b in enumerate(biases)))
            )
        elif biases:
            weights.append(call.held(*((bias, Location(bias.name, bias_way)) for bias in biases)))
            if len(live) == 2:
                weights[-1].twice = True
                message = (
                    "Its two biases become one, which each update moves half as far as their sum."
                )
                call.note(Cause.MERGED_BIASES, message, "None is needed for inference.")
        found.append(tuple(weights))
    op = Recurrent(kind, tuple(found), "relu" if name == "rnn_relu" else "tanh", mask=mask)
    inputs = [x] if all(map(is_zeros, states)) else [x, *states]
    return call.add_many(op, inputs, results_of(op, x))


def _is_raw_input(x: Value) -> bool:
    """Whether it comes from an input through no layer with weights."""
    while x.node and x.node.inputs and not x.node.op.weights_by_role():
        x = x.node.inputs[0]
    return x.node is None


@reads_torch(*TORCH_KINDS)
def torch_recurrent(
    call: TorchCall,
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool | Sequence[Value],  # for a sequence packed by hand, the weights stand here
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    mask: Value | None = None,  # of a packed sequence, which `torch/packing.py` keeps padded
) -> list[Value]:
    ways = 2 if bidirectional else 1
    each = 4 if has_biases else 2
    if not isinstance(has_biases, bool) or len(params) != num_layers * ways * each:
        raise RefusedError("it has a proj_size, or takes a sequence that was packed by hand")
    x, starts, finals = x if batch_first else swapped(call, x, 0, 1), as_list(hx), list[Value]()
    if mask and _is_raw_input(x):  # its padding may be NaN, which would reach the gradients
        x = compute(call, "SelectV2", with_new_axis(call, mask, 2), x, 0)
    for layer in range(num_layers):
        rows = range(layer * ways, (layer + 1) * ways)
        states = [along(call, start, 0, row) for row in rows for start in starts]
        if train and layer > 0:
            x = dropped(call, x, dropout)
        directions = [params[row * each : (row + 1) * each] for row in rows]
        x, *ends = _torch_layer(call, x, states, directions, mask)
        finals += ends
    stacked = (joined(call, finals[i :: len(starts)], 0, stack=True) for i in range(len(starts)))
    return [x if batch_first else swapped(call, x, 0, 1), *stacked]


@reads_torch(*(f"{name}_cell" for name in TORCH_KINDS))
def cell(
    call: TorchCall, x: Value, hx: Value | Sequence[Value], *weights: Value | None
) -> list[Value]:
    tensors = [weight for weight in weights if weight]
    return _torch_layer(call, with_new_axis(call, x, 1), as_list(hx), [tensors])[1:]

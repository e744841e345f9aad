"""The readers of PyTorch's normalisations."""

from collections.abc import Callable, Sequence

import numpy as np

from ports.graph.core import Value, Weight
from ports.ops.elementwise import compute
from ports.ops.indexing import ALL, Item, indexed
from ports.ops.norm import BatchNorm, GroupNorm, LayerNorm, Norm, note_variance
from ports.ops.parameters import Ints
from ports.ops.reduce import reduced
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.torch_call import TorchCall, parameter
from ports.ops.windows import per_axis
from ports.report.causes import Cause


def _affine(
    call: TorchCall, y: Value, weight: Value | None, bias: Value | None, per_channel: bool
) -> Value:
    for name, value in (("Mul", weight), ("AddV2", bias)):
        if value:
            spread: list[Item] = [ALL, *[None] * (y.rank - 2)] if per_channel else []
            y = compute(call, name, y, indexed(call, value, spread))
    return y


def _normalised(
    call: TorchCall,
    x: Value,
    make: Callable[[Weight | None, Weight | None], Norm],
    weight: Value | None,
    bias: Value | None,
    per_channel: bool = True,
) -> Value:
    """The layer holds the scale and the shift if it can, and else they follow it."""
    weight, bias = call.unless_idle(weight, 1, bias), call.unless_idle(bias, 0, weight)
    if call.owns(weight, bias):
        return call.add(make(call.take_any(weight), call.take_any(bias)), x)
    return _affine(call, call.add(make(None, None), x), weight, bias, per_channel)


@reads_torch("batch_norm")
def torch_batch_norm(
    call: TorchCall,
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if running_mean is None:
        axes = [axis for axis in range(x.rank) if axis != 1]
        mean, variance = (reduced(call, method, x, axes, True) for method in ("mean", "var"))
        scale = compute(call, "Rsqrt", compute(call, "AddV2", variance, eps))
        return _affine(
            call, compute(call, "Mul", compute(call, "Sub", x, mean), scale), weight, bias, True
        )
    are_stored = {running_mean, running_var} <= call.stored
    if running_var is None or not are_stored or call.inference[1].get("training"):
        raise RefusedError("its statistics are computed, or it uses the batch's under .eval() too")
    weight, bias = call.unless_idle(weight, 1, bias), call.unless_idle(bias, 0, weight)
    learns = {getattr(parameter(value), "trainable", False) for value in (weight, bias) if value}
    if training and learns == {False}:
        message = "Its weights are frozen and its statistics are not. Keras freezes both."
        call.note(Cause.FROZEN_STATISTICS, message, "None is needed if it was meant to be frozen.")
    elif training:
        note_variance(call, 1)
    statistics = round(1 - momentum, 12), call.take(running_mean), call.take(running_var), training
    if not training and True in learns:  # a frozen Keras layer learns nothing
        return _affine(
            call, call.add(BatchNorm((1,), eps, None, None, *statistics), x), weight, bias, True
        )
    return _normalised(call, x, lambda *own: BatchNorm((1,), eps, *own, *statistics), weight, bias)  # type: ignore[call-arg]


@reads_torch("layer_norm")
def torch_layer_norm(
    call: TorchCall,
    x: Value,
    normalized_shape: Ints,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    axes = tuple(range(x.rank - len(per_axis(normalized_shape, 1)), x.rank))
    return _normalised(call, x, lambda g, b: LayerNorm(axes, eps, g, b, True), weight, bias, False)


@reads_torch("rms_norm")
def rms_norm(
    call: TorchCall,
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    axes = tuple(range(x.rank - len(normalized_shape), x.rank))
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    if weight and call.owns(weight):
        return call.add(LayerNorm(axes, eps, call.take(weight), None, False), x)
    power = reduced(call, "mean", compute(call, "Square", x), axes, True)
    y = compute(call, "Mul", x, compute(call, "Rsqrt", compute(call, "AddV2", power, eps)))
    return _affine(call, y, weight, None, False)


@reads_torch("group_norm")
def torch_group_norm(
    call: TorchCall,
    x: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    if eps <= 0:
        raise RefusedError("Keras's layer takes only a positive epsilon")
    return _normalised(call, x, lambda g, b: GroupNorm((1,), eps, g, b, num_groups), weight, bias)


@reads_torch("instance_norm")
def instance_norm(
    call: TorchCall,
    x: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if call.inference[1]["use_input_stats"]:
        return torch_group_norm(call, x, x.shape[1] or 0, weight, bias, eps)
    message = "In training it uses each sample's statistics, and the port the stored ones."
    call.note(Cause.TRAINING_BRANCH, message, "Add that to the port by hand.")
    return torch_batch_norm(call, x, running_mean, running_var, weight, bias, eps=eps)


@reads_torch("_weight_norm")
def weight_norm(call: TorchCall, v: Value, g: Value, dim: int = 0) -> Value:
    others = [axis for axis in range(v.rank) if axis != dim]
    length = compute(call, "Sqrt", reduced(call, "sum", compute(call, "Square", v), others, True))
    return compute(call, "Mul", v, compute(call, "RealDiv", g, length))

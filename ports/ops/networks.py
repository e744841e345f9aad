"""The functions of `tf.nn` and `tf.image` that a custom layer calls, and that have no window."""

import numpy as np

from ports.graph.core import Unsupported, Value
from ports.ops.elementwise import compute, converted
from ports.ops.function import called, called_for_all
from ports.ops.indexing import ALL, indexed
from ports.ops.reduce import reduced
from ports.ops.registry import Call, RefusedError, is_last, numbers, reads
from ports.ops.shape import swapped

FUNCTIONS = {
    "tf.AdjustContrastv2": "adjust_contrast",
    "tf.AdjustHue": "adjust_hue",
    "tf.AdjustSaturation": "adjust_saturation",
    "tf.RGBToHSV": "rgb_to_hsv",
}


@reads(*FUNCTIONS)
def colours(call: Call) -> Value:
    return called(call, FUNCTIONS[call.kind], *call.inputs)


@reads("tf.HSVToRGB")
def hsv_to_rgb(call: Call) -> Value:
    """TensorFlow lets no gradient through."""
    return called(call, "hsv_to_rgb", compute(call, "StopGradient", call.x))


def _only_for_the_gradient(call: Call, results: list[Value]) -> list[Value]:
    """An op's further results, which TensorFlow keeps for its backward pass."""
    problem = Unsupported(f"it takes the gradient of {call.kind[3:]} in its forward pass")
    return call.add_many(problem, [], results)


@reads("tf.SoftmaxCrossEntropyWithLogits")
def cross_entropy(call: Call) -> list[Value]:
    loss = called(call, "softmax_cross_entropy", *call.inputs)
    return [loss, *_only_for_the_gradient(call, call.results[1:])]


@reads("tf.SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(call: Call) -> list[Value]:
    logits, labels = call.inputs
    labels = converted(call, labels, "int64")
    loss = called(call, "F.cross_entropy", logits, labels, reduction="none")
    return [loss, *_only_for_the_gradient(call, call.results[1:])]


@reads("nn.sigmoid_cross_entropy_with_logits")
def binary_cross_entropy(call: Call) -> Value:
    labels, logits = call.inputs
    return called(call, "F.binary_cross_entropy_with_logits", logits, labels, reduction="none")


@reads("nn.ctc_loss_dense")
def ctc_loss(call: Call, *, logits_time_major: bool, blank_index: int) -> Value:
    labels, logits, *lengths = call.inputs
    logits = logits if logits_time_major else swapped(call, logits, 0, 1)
    options = {"blank": blank_index} if blank_index else {}
    return called(call, "ctc_loss", logits, labels, *lengths, **options)


@reads("tf.InTopKV2")
def in_top_k(call: Call) -> Value:
    predictions, targets, count = call.inputs
    return called(call, "in_top_k", predictions, targets, k=numbers(count)[0])


@reads("tf.LRN")
def local_response_norm(
    call: Call, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Value:
    options = {"bias": np.float32(bias), "alpha": np.float32(alpha), "beta": np.float32(beta)}
    return called(call, "local_response_normalization", call.x, radius=depth_radius, **options)


@reads("tf.FusedBatchNormV3", ignored=("exponential_avg_factor",))  # only in its statistics
def fused_batch_norm(
    call: Call, *, epsilon: float, data_format: str, is_training: bool
) -> list[Value]:
    x, scale, offset, mean, variance = call.inputs
    channels = x.rank - 1 if is_last(data_format) else 1

    def per_channel(vector: Value) -> Value:
        return indexed(call, vector, [ALL, *[None] * (x.rank - 1 - channels)])

    if is_training:
        others = [axis for axis in range(x.rank) if axis != channels]
        mean, variance = (reduced(call, method, x, others, False) for method in ("mean", "var"))
    spread = compute(call, "Rsqrt", compute(call, "AddV2", variance, epsilon))
    factor = per_channel(compute(call, "Mul", scale, spread))
    y = compute(call, "Mul", compute(call, "Sub", x, per_channel(mean)), factor)
    problem = Unsupported("it uses the statistics that FusedBatchNorm gives")
    statistics = call.add_many(problem, [], call.results[1:])
    return [compute(call, "AddV2", y, per_channel(offset)), *statistics]


@reads("tf.FakeQuantWithMinMaxArgs")
def fake_quantize(
    call: Call, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Value:
    """The range is moved so that zero is one of its steps, in float32 as TensorFlow does it."""
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
    width = np.float32(max) - np.float32(min)
    step, steps_in_one = width / (last - first), (last - first) / width
    zero = np.clip(np.floor(first - np.float32(min) / step + np.float32(0.5)), first, last)
    low, high = (first - zero) * step, (last - zero) * step
    return called(call, "fake_quantize", call.x, low=low, high=high, step=step, scale=steps_in_one)


@reads("tf.Unique", "tf.UniqueWithCounts")
def unique(call: Call) -> list[Value]:
    options = {"return_counts": True} if call.kind == "tf.UniqueWithCounts" else {}
    return called_for_all(call, "unique_in_order", call.x, **options)


@reads("tf.ReverseSequence")
def reverse_sequence(call: Call, *, seq_dim: int, batch_dim: int) -> Value:
    if (batch_dim, seq_dim) != (0, 1):
        raise RefusedError("it reverses sequences whose first axes are not the batch and the steps")
    return called(call, "reverse_sequence", *call.inputs)

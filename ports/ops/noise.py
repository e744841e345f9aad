"""Dropout and noise: layers that act only in training, unless a dropout is always on."""

from collections.abc import Sequence
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Member, Role
from ports.codegen.tree import omit_if_default
from ports.graph.core import Op, Size, Value, as_typed
from ports.graph.orders import channels_first
from ports.ops.elementwise import compute
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads, reads_torch, sizes
from ports.ops.torch_call import TorchCall

ALWAYS_DROPS = "it drops values under .eval() too; pass training=self.training"


@dataclass(frozen=True)
class Noise(Op):
    module: str
    amount: float
    shared_axes: tuple[int, ...] = ()  # along which one draw serves
    always: bool = False  # it is a dropout that acts in inference too

    keeps_open_axes = True
    updates_in_training = True

    def describe(self) -> str:
        text = f"{self.module.removeprefix('nn.')} at {as_typed(self.amount)}"
        return f"{text}, shared along {len(self.shared_axes)} axes" if self.shared_axes else text

    def to_torch(self, emitter: Emitter) -> None:
        order, rank = emitter.order(emitter.x), emitter.x.rank
        own = [axis for axis in range(rank) if axis not in self.shared_axes]
        shared = tuple(sorted(order.index(axis) for axis in self.shared_axes))
        if self.always:
            x = emitter.get(emitter.x, order)
            code = tree.call("F.dropout", x, self.amount, training=True)
            emitter.give(
                tree.call("shared_dropout", x, self.amount, shared) if shared else code, order
            )
            return
        if not self.shared_axes:
            module = Member.module(self.module, {"rate": self.amount})
        elif rank <= 5 and own == list(order[:2]):
            module = Member.module(f"nn.Dropout{rank - 2}d", {"rate": self.amount})
        else:
            module = Member.module("SharedDropout", {"rate": self.amount}, shared_dims=shared)
        emitter.give(emitter.apply(module, emitter.get(emitter.x, order), role=Role.NOISE), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, rank = emitter.order(emitter.x), emitter.x.rank
        shape = tuple(1 if axis in self.shared_axes else None for axis in order)
        kind, shared = self.module.replace("nn.", "layers."), shape if self.shared_axes else None
        if self.always:
            kind = "MonteCarloDropout"
        elif rank in (3, 4, 5) and shape == (None, *[1] * (rank - 2), None):
            kind, shared = f"layers.SpatialDropout{rank - 2}D", None
        x = emitter.get(emitter.x, order)
        noise_shape = omit_if_default(shared, None)
        y = emitter.layer(kind, x, {"rate": self.amount}, Role.NOISE, noise_shape=noise_shape)
        emitter.give(y, order)


def dropped(call: Call, x: Value, rate: float, shared: tuple[int, ...] = ()) -> Value:
    return call.add(Noise("nn.Dropout", rate, shared), x, shape=x.shape) if rate else x


def _noise(call: Call, module: str, amount: float, shared: tuple[int, ...] = ()) -> Value:
    if not (call.trains and amount):
        return call.x
    return call.add(Noise(module, round(float(amount), 12), shared, call.always_trains), call.x)


def _shared_axes(x: Value, noise_shape: Sequence[Size | None] | None) -> tuple[int, ...]:
    shape = [*[1] * (x.rank - len(noise_shape)), *noise_shape] if noise_shape is not None else []
    return tuple(axis for axis, size in enumerate(shape) if size == 1 != x.shape[axis])


@reads("Dropout", "AlphaDropout")
def dropout(call: Call, *, rate: float, noise_shape: Sequence[int | None] | None = None) -> Value:
    shared = _shared_axes(call.x, noise_shape)
    if shared and call.kind == "AlphaDropout":
        raise RefusedError("PyTorch's alpha dropout takes no noise_shape")
    return _noise(call, f"nn.{call.kind}", rate, shared)


@reads("dropout")
def dropout_function(call: Call) -> Value:
    """`tf.nn.dropout` or `keras.random.dropout`, which know of no mode."""
    x, rate, noise_shape = call.inputs
    if rate.constant is None:
        raise RefusedError("the rate of its dropout is a tensor")
    shared = _shared_axes(x, sizes(noise_shape) if noise_shape else None)
    if not rate.constant:
        return x
    return call.add(Noise("nn.Dropout", float(str(rate.constant)), shared, always=True), x)


@reads(*ranks("SpatialDropout{}D"), ignored=("noise_shape",))
def spatial_dropout(call: Call, *, rate: float, data_format: str = "channels_last") -> Value:
    spatial = channels_first(call.x.rank, -1 if is_last(data_format) else 1)[2:]
    return _noise(call, "nn.Dropout", rate, spatial)


@reads("GaussianNoise", "GaussianDropout")
def gaussian(call: Call, *, stddev: float = 0.0, rate: float = 0.0) -> Value:
    return _noise(call, call.kind, stddev or rate)


@reads_torch("dropout", "alpha_dropout", *ranks("dropout{}d"))
def torch_dropout(
    call: TorchCall, x: Value, p: float = 0.5, training: bool = True, train: bool = True
) -> Value:
    args, kwargs = call.inference
    always = bool(kwargs.get("training", kwargs.get("train", args[2:] == () or args[2])))
    rate_in_inference = args[1] if args[1:] else kwargs.get("p", 0.5)
    is_on = bool(p and training and train)
    always = always and bool(rate_in_inference)
    if always and (call.kind == "torch.alpha_dropout" or not is_on or p != rate_in_inference):
        raise RefusedError(ALWAYS_DROPS)
    if not is_on:
        return x
    if p == 1 and always:
        return compute(call, "Mul", x, 0)
    if p == 1:
        raise RefusedError("it drops every value, which Keras does not allow")
    if call.kind == "torch.alpha_dropout":
        return call.add(Noise("nn.AlphaDropout", p), x)
    if call.kind == "torch.dropout":
        return call.add(Noise("nn.Dropout", p, (), always), x)
    # Whole channels go. An input without a batch axis has them first.
    unbatched = (
        call.kind in ("torch.dropout1d", "torch.dropout3d") and x.rank != int(call.kind[-2]) + 2
    )
    shared = tuple(range(1 if unbatched else 2, x.rank))
    return call.add(Noise("nn.Dropout", p, shared, always), x)


@reads_torch("dropping")
def stochastic_depth(
    call: TorchCall, x: Value, rate: float = 0.0, shared_axes: tuple[int, ...] = ()
) -> Value:
    """A module that gives back its input in inference, and what it was seen to do in training."""
    return dropped(call, x, rate, shared_axes)

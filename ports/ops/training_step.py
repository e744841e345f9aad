"""What a training step does beside computing: it calls the model, differentiates and updates."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Name, call, omit_if_default
from ports.graph.core import Op

MODEL, OPTIMIZER = Name("model"), Name("optimizer")


def _effect(emitter: Emitter, code: Expression) -> None:
    emitter.assign(tree.Tuple(()), code, None, Role.EFFECT)


def _optimizer(name: str | None) -> Expression:
    """It has a name only where there are several."""
    return OPTIMIZER if name is None else OPTIMIZER[name]


@dataclass(frozen=True)
class CallModel(Op):
    """Gives the scores before any final softmax or sigmoid, and then any added loss."""

    has_heads: bool
    keys: tuple[str, ...] | None
    adds_loss: bool

    def to_torch(self, emitter: Emitter) -> None:
        input_orders, output_orders = emitter.plan.model_orders
        inputs = [*map(emitter.get, emitter.inputs, input_orders)]
        forward = MODEL.attribute("logits") if self.has_heads else MODEL
        code: Expression = call(forward, *inputs)
        if self.adds_loss:
            code, added = emitter.unpack(call("with_added_losses", MODEL, forward, *inputs), 2)
            emitter.give(added, index=len(output_orders))
        results: list[Expression] = [code]
        if self.keys:
            results = [*map(emitter.variable(code).__getitem__, self.keys)]
        elif len(output_orders) > 1:
            results = [*emitter.unpack(code, len(output_orders))]
        for index, (result, order) in enumerate(zip(results, output_orders, strict=True)):
            emitter.give(result, order, index, Role.BLOCK)


@dataclass(frozen=True)
class Penalty(Op):
    """The sum of the regularisers on the model's weights."""

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(call("penalty", MODEL))


@dataclass(frozen=True)
class Mode(Op):
    """Keras is told the mode in each call, and a PyTorch model stays in one."""

    training: bool

    def to_torch(self, emitter: Emitter) -> None:
        _effect(emitter, MODEL.method("train" if self.training else "eval"))


@dataclass(frozen=True)
class Tape(Op):
    """Where a `GradientTape` starts or stops. It is not written: PyTorch always records."""

    starts: bool


@dataclass(frozen=True)
class Watch(Op):
    def to_torch(self, emitter: Emitter) -> None:
        _effect(emitter, emitter.as_held(emitter.x)[0].method("requires_grad_"))


@dataclass(frozen=True)
class InputGradient(Op):
    """That of the sum of its first input, in its second."""

    is_differentiated: bool  # in its turn, as a gradient penalty is

    def to_torch(self, emitter: Emitter) -> None:
        (y, _), (x, order) = map(emitter.as_held, emitter.inputs)
        total = y.method("sum") if emitter.x.rank else y
        option = {"create_graph" if self.is_differentiated else "retain_graph": True}
        (gradient,) = emitter.unpack(call("torch.autograd.grad", total, x, **option)[0], 1)
        emitter.give(gradient, order)


@dataclass(frozen=True)
class Backward(Op):
    """Leaves the gradients of its input in the weights of these optimizers."""

    optimizers: tuple[str | None, ...]
    reaches_others: bool = False  # weights that they do not train
    is_shared: bool = False  # a later one goes through some of the same steps

    def to_torch(self, emitter: Emitter) -> None:
        loss, _ = emitter.as_held(emitter.x)
        optimizers = [*map(_optimizer, self.optimizers)]
        for optimizer in optimizers:
            _effect(emitter, optimizer.method("zero_grad"))
        inputs = call("parameters_of", *optimizers) if self.reaches_others else None
        options = {
            "inputs": omit_if_default(inputs, None),
            "retain_graph": omit_if_default(self.is_shared, False),
        }
        _effect(
            emitter, (loss.method("sum") if emitter.x.rank else loss).method("backward", **options)
        )


@dataclass(frozen=True)
class Update(Op):
    optimizer: str | None
    max_norm: float | None = None  # of all its gradients together

    def to_torch(self, emitter: Emitter) -> None:
        optimizer = _optimizer(self.optimizer)
        if self.max_norm is not None:
            parameters = call("parameters_of", optimizer)
            _effect(emitter, call("nn.utils.clip_grad_norm_", parameters, self.max_norm))
        _effect(emitter, optimizer.method("step"))

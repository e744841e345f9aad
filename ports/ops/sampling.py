"""Random numbers that a model's own code draws.

Only standard distributions are ops. A mean, a scale or a threshold is arithmetic around one, so it
is verified as any other. A port draws in the source's order of axes, which lets both replay the
same numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import MEMBER, Member, Role
from ports.codegen.tree import Expression, Name, omit_if_default
from ports.graph.core import SIZE, Graph, Op, Size, Value
from ports.graph.orders import Order, source_order
from ports.ops.noise import Noise
from ports.ops.parameters import OneOrMany
from ports.ops.registry import Call, RefusedError, reads, reads_torch, sizes
from ports.ops.shape import reshaped
from ports.ops.sizes import Create, Length, known, lengths_of, spread
from ports.ops.torch_call import TorchCall

FIXED_SEED = (
    "it draws with a seed of its own, whose numbers only its framework knows; "
    "draw without one, or in Keras 3 with a SeedGenerator that the layer holds"
)
# What the tracer seeds TensorFlow's graph with. An op that has another was seeded by the model.
TRACING_SEED = 1_618_033_988
FROM_TENSORFLOW = {
    "tf.RandomStandardNormal": "normal",
    "tf.RandomUniform": "uniform",
    "tf.TruncatedNormal": "truncated_normal",
}
IN_TORCH = {"normal": "torch.randn", "uniform": "torch.rand"}


@dataclass(frozen=True)
class Random(Op):
    """It gives other values in each call, in inference too."""

    @property
    def title(self) -> str:
        return "sampling"


def draws(op: Op) -> bool:
    """Whether it is random whatever the mode, as an ordinary dropout is not."""
    return isinstance(op, Random) or (isinstance(op, Noise) and op.always)


def drawing_layers(graph: Graph) -> list[str]:
    """Those that draw in inference. Noise for training stands in regions."""
    return list(dict.fromkeys(node.origin.name for node in graph.nodes if draws(node.op)))


def _give_seeded(
    emitter: KerasEmitter, function: str, *arguments: object, order: Order | None = None
) -> None:
    """Each layer has one generator, which Keras moves on between calls on every backend."""
    generator = emitter.adopt(Member("keras.random.SeedGenerator"), "seed_generator")
    code = tree.call(function, *arguments, seed=MEMBER)
    emitter.give(emitter.step(code, generator, Role.HELPER), order)


@dataclass(frozen=True)
class Draw(Random):
    # normal, uniform, truncated_normal, randint (from, up to), gamma (concentration), permutation
    distribution: str
    shape: tuple[Size, ...]
    parameters: tuple[Size | float, ...] = ()

    @property
    def title(self) -> str:
        return f"random_{self.distribution}"

    def describe(self) -> str:
        return f"a {self.distribution} draw"

    def _measured(self) -> list[Value]:
        """The tensors whose lengths its open sizes are."""
        nodes = (size.node for size in self.shape if isinstance(size, Value))
        return [node.inputs[0] for node in nodes if node and isinstance(node.op, Length)]

    def _like(self, emitter: Emitter) -> Value | None:
        """A tensor that the port holds in just this shape."""
        for x in self._measured()[:1]:
            own = all(
                not isinstance(size, Value)
                or (size.node and (size.node.op, size.node.inputs) == (Length(axis), (x,)))
                for axis, size in enumerate(self.shape)
            )
            if own and x.shape == known(self.shape) and emitter.order(x) == source_order(x.rank):
                return x
        return None

    def _neighbour(self, emitter: Emitter) -> Value:
        """A tensor to take the device from: one that it measures, or else the latest."""
        graph = emitter.plan.graph
        outermost = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
        latest = (x for x in reversed(emitter.plan.placements) if x in outermost)
        return next(x for x in (*self._measured(), *latest) if x.dtype != SIZE)

    def _order(self, emitter: Emitter) -> Order | None:
        """One number for each image is in any layout as it is."""
        is_per_image = self.shape[1:] == (1, 1, 1)
        return emitter.image_order(4) if is_per_image else None

    def _arguments(self, emitter: Emitter) -> tuple[tuple[Expression, ...], list[object]]:
        parameters = [emitter.size(p) if isinstance(p, Value) else p for p in self.parameters]
        return tuple(map(emitter.size, self.shape)), [*parameters]

    def to_torch(self, emitter: Emitter) -> None:
        dtype, like = emitter.outputs[0].dtype, self._like(emitter)
        if self.distribution in IN_TORCH and like and like.dtype == dtype:
            emitter.give(tree.call(f"{IN_TORCH[self.distribution]}_like", emitter.get(like)))
            return
        shape, parameters = self._arguments(emitter)
        device = emitter.as_held(self._neighbour(emitter))[0].attribute("device")
        usual = "int64" if self.distribution in ("randint", "permutation") else "float32"
        option = omit_if_default(Name(f"torch.{dtype}"), Name(f"torch.{usual}"))
        function, arguments = {
            "randint": ("torch.randint", (*parameters, shape)),
            "permutation": ("torch.randperm", shape),
            "gamma": ("random_gamma", (shape, *parameters)),
            "truncated_normal": ("truncated_normal", (shape,)),
        }.get(self.distribution) or (IN_TORCH[self.distribution], (shape,))
        code = tree.call(function, *arguments, dtype=option, device=device)
        emitter.give(code, self._order(emitter))

    def to_keras(self, emitter: KerasEmitter) -> None:
        shape, parameters = self._arguments(emitter)
        if self.distribution == "permutation":
            _give_seeded(emitter, "random_permutation", *shape)
            return
        like = self._like(emitter)
        size = emitter.shape(emitter.get(like)) if like else shape
        function = f"keras.random.{self.distribution}"
        _give_seeded(emitter, function, size, *parameters, order=self._order(emitter))


@dataclass(frozen=True)
class Categorical(Random):
    """`count` classes for each row of its input."""

    count: Size
    takes_logits: bool  # and else weights, which need not sum to one
    replacement: bool = True

    def to_torch(self, emitter: Emitter) -> None:
        x = emitter.get(emitter.x)
        weights = x.method("softmax", -1) if self.takes_logits else x
        replacement = omit_if_default(self.replacement, False)
        count = emitter.size(self.count)
        emitter.give(tree.call("torch.multinomial", weights, count, replacement=replacement))

    def to_keras(self, emitter: KerasEmitter) -> None:
        x = emitter.get(emitter.x)
        logits = x if self.takes_logits else tree.call("ops.log", x)
        function = "keras.random.categorical" if self.replacement else "distinct_classes"
        _give_seeded(emitter, function, logits, emitter.size(self.count))


@dataclass(frozen=True)
class Shuffle(Random):
    """Along the first axis."""

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        x = emitter.get(emitter.x)
        count, device = emitter.length(emitter.x, 0), x.attribute("device")
        emitter.give(x[tree.call("torch.randperm", count, device=device)])


def _refuse_own_seed(seed: int) -> None:
    if seed != TRACING_SEED:
        raise RefusedError(FIXED_SEED)


def _drawn(
    call: Call, distribution: str, shape: Sequence[Size], *parameters: Size | float
) -> Value:
    if call.result.dtype not in ("float32", "int32", "int64"):
        raise RefusedError(f"it draws random numbers of type {call.result.dtype}")
    return call.add(Draw(distribution, tuple(shape), parameters))


@reads(*FROM_TENSORFLOW, ignored=("seed2",))
def standard(call: Call, *, seed: int) -> Value:
    _refuse_own_seed(seed)
    return _drawn(call, FROM_TENSORFLOW[call.kind], sizes(call.x))


@reads("tf.RandomUniformInt", ignored=("seed2",))
def integers(call: Call, *, seed: int) -> Value:
    _refuse_own_seed(seed)
    shape, (low,), (high,) = map(sizes, call.inputs)
    return _drawn(call, "randint", shape, low, high)


@reads("tf.RandomGamma", ignored=("seed2",))
def gamma(call: Call, *, seed: int) -> Value:
    _refuse_own_seed(seed)
    shape, concentration = call.inputs
    if concentration.constant is None or concentration.rank:
        raise RefusedError("it draws from a gamma distribution whose shape is not one fixed number")
    return _drawn(call, "gamma", sizes(shape), float(str(concentration.constant)))


@reads("tf.Multinomial", ignored=("seed2",))
def categorical(call: Call, *, seed: int) -> Value:
    _refuse_own_seed(seed)
    logits, count = call.inputs
    return call.add(Categorical(sizes(count)[0], takes_logits=True), logits)


@reads("tf.RandomShuffle", ignored=("seed2",))
def shuffle(call: Call, *, seed: int) -> Value:
    _refuse_own_seed(seed)
    return call.add(Shuffle(), call.x) if call.x.rank else call.x


@reads("tf.StatelessRandomNormalV2", "tf.StatelessRandomUniformV2", "tf.StatelessMultinomial")
@reads("tf.StatelessRandomUniformIntV2", "tf.StatelessTruncatedNormalV2")
def stateless(call: Call) -> Value:
    """The tracer has turned those that draw anew in each call into the ops above."""
    raise RefusedError(FIXED_SEED)


def _shape_of(call: Call, x: Value) -> Sequence[Size]:
    """Without making the blank tensor of `torch.empty(shape).normal_()`."""
    if x.node and isinstance(x.node.op, Create) and x.node.op.function == "full":
        return x.node.op.sizes
    return lengths_of(call, x)


@reads_torch("randn", "rand", "randn_like", "rand_like")
def torch_standard(
    call: TorchCall,
    *given: OneOrMany[Size],
    size: Sequence[Size] = (),
    dtype: object = None,
    generator: None = None,
    requires_grad: bool = False,
) -> Value:
    shape: Sequence[Size] = spread(given) or size
    if call.kind.endswith("_like"):
        (x,) = shape
        assert isinstance(x, Value)
        shape = _shape_of(call, x)
    return _drawn(call, "normal" if "randn" in call.kind else "uniform", shape)


@reads_torch("randint")
def torch_integers(
    call: TorchCall, low: Size, high: Size, size: Sequence[Size], dtype: object = None
) -> Value:
    return _drawn(call, "randint", size, low, high)


@reads_torch("randperm")
def torch_permutation(
    call: TorchCall, n: Size, dtype: object = None, generator: None = None
) -> Value:
    return _drawn(call, "permutation", [n])


@reads_torch("multinomial")
def torch_categorical(
    call: TorchCall, x: Value, num_samples: Size, replacement: bool = False, generator: None = None
) -> Value:
    op = Categorical(num_samples, False, replacement or num_samples == 1)
    if x.rank == 2:
        return call.add(op, x)
    row = reshaped(call, x, [1, *lengths_of(call, x)])
    return reshaped(call, call.add(op, row, shape=known([1, num_samples])), [num_samples])

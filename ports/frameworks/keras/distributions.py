"""An initialiser as Keras code: as a layer's argument, and as statements that redraw a weight."""

import math
from dataclasses import dataclass, replace

from ports.codegen import tree
from ports.codegen.names import class_name
from ports.codegen.program import PARAMETER, Tensor
from ports.codegen.tree import Expression, Literal, Name, call, omit_if_default, operation
from ports.graph.core import Initializer
from ports.graph.mapping import Permute

LAYER, WEIGHT, BOUND, STDDEV = Name("layer"), Name("weight"), Name("bound"), Name("stddev")
SHAPE = WEIGHT.attribute("shape")
UNIFORM = Name("keras.initializers.RandomUniform")
RECURRENT = ("LSTM", "GRU", "SimpleRNN")
NAMED = {
    (1.0, "fan_avg", "uniform"): "glorot_uniform",
    (2.0, "fan_in", "uniform"): "he_uniform",
    (1.0, "fan_in", "uniform"): "lecun_uniform",
}
TRANSPOSED = {"fan_in": "fan_out", "fan_out": "fan_in", "last_axis": "fan_out"}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Start:
    argument: Expression | None  # None where no initializer of Keras's holds at every size
    nearest_argument: Expression
    values: Expression  # for WEIGHT, which is a weight of LAYER
    sizes: tree.Body = ()  # assignments that `values` needs
    patch: tree.Body = ()  # what is then written over
    is_exact: bool = True

    @property
    def statements(self) -> tree.Body:
        return *self.sizes, tree.Evaluate(WEIGHT.method("assign", self.values)), *self.patch


@dataclass(frozen=True)
class Place:
    """Where a weight is, which decides what its fans are."""

    shape: Shape
    kind: str  # of layer
    path: str
    kernel: Shape  # the shape of that layer's first weight
    is_transposed: bool  # its axes are in PyTorch's order, outputs first


def start_of(tensor: Tensor, kind: str, path: str, kernel: Shape = ()) -> Start:
    if not tensor.initializers:
        return _constant(0.0)
    locations = tensor.sources[0].locations
    steps = [*tensor.mapping.steps, *(step for each in locations for step in each.mapping.steps)]
    is_as_in_torch = tensor.array.ndim == 2 and all(step == Permute((0, 1)) for step in steps)
    place = Place(tensor.array.shape, kind, path, kernel, is_as_in_torch)
    return _start(tensor.initializers[0], place)


def _start(initializer: Initializer, place: Place) -> Start:
    match initializer.kind, initializer.arguments:
        case "constant", (value,):
            return _constant(value)
        case "uniform", (low, high):
            argument = call(UNIFORM, low, high)
            return Start(argument, argument, call("keras.random.uniform", SHAPE, low, high))
        case "normal" | "truncated_normal" as kind, (mean, stddev):
            name = "RandomNormal" if kind == "normal" else "TruncatedNormal"
            center = omit_if_default(mean, 0.0)
            argument = call(f"keras.initializers.{name}", mean=center, stddev=stddev)
            spread = omit_if_default(stddev, 1.0)
            values = call(f"keras.random.{kind}", SHAPE, mean=center, stddev=spread)
            return Start(argument, argument, values)
        case "variance", (scale, mode, form, fan):
            return _by_fan(scale, mode, form, fan, place)
        case "orthogonal", (gain, longer_side):
            # Where Keras sees another matrix in the weight, this keeps the variance.
            gain *= math.sqrt(max(math.prod(place.shape[:-1]), place.shape[-1]) / longer_side)
            made = call("keras.initializers.Orthogonal", gain=omit_if_default(_short(gain), 1.0))
            return _by_initializer(made, "orthogonal" if gain == 1 else None)
        case "identity", (gain,) if len(place.shape) == 2:
            made = call("keras.initializers.Identity", gain=omit_if_default(gain, 1.0))
            return _by_initializer(made)
        case "sum", (first, second):
            a, b = _start(first, place), _start(second, place)
            is_exact = a.sizes == b.sizes or not (a.sizes and b.sizes)
            total = a.values + b.values if is_exact else a.values
            return Start(None, a.nearest_argument, total, a.sizes or b.sizes, is_exact=is_exact)
        case "patched", (whole, first, last, value):
            return _patched(_start(whole, place), first, last, value, place)
    return replace(_by_fan(1.0, "fan_avg", "uniform", place.shape[0], place), is_exact=False)


def _constant(value: float) -> Start:
    if value in (0, 1):
        name = "ones" if value else "zeros"
        return Start(Literal(name), Literal(name), call(f"ops.{name}", SHAPE))
    argument = call("keras.initializers.Constant", value)
    return Start(argument, argument, call("ops.full", SHAPE, value))


def _by_initializer(made: Expression, name: str | None = None) -> Start:
    argument = Literal(name) if name else made
    return Start(argument, argument, call(made, SHAPE))


def _by_fan(scale: float, mode: str, form: str, fan: float, place: Place) -> Start:
    """A variance of `scale / fan`. The mode is in PyTorch's terms."""
    reach = _short(math.sqrt(scale / fan * (3 if form == "uniform" else 1)))
    numbers = ("uniform", (-reach, reach)) if form == "uniform" else ("normal", (0.0, reach))
    start = _start(Initializer(*numbers), place)  # which is right only at this size
    if own_mode := _own_mode(mode, fan, place):
        made = call("keras.initializers.VarianceScaling", _fraction(scale), own_mode, form)
        named = NAMED.get((scale, own_mode, form))
        if named:
            made = call(f"keras.initializers.{class_name(named, '')}")
        start = _by_initializer(made, named)
        if not (form == "uniform" and math.isclose(scale, 1 / 3, rel_tol=1e-5)):
            return start
    elif place.kind == PARAMETER:
        return start  # in its class, the number becomes a formula of the sizes
    if (size := _layer_size(mode, fan, place)) is None:
        return start
    code, value = size
    factor = _short(scale * value / fan * (3 if form == "uniform" else 1), digits=6)
    root = code**-0.5 if factor == 1 else operation("/", _fraction(factor), code) ** 0.5
    if form == "uniform":
        name, values = BOUND, call("keras.random.uniform", SHAPE, operation("-", BOUND), BOUND)
    else:
        name, values = STDDEV, call("keras.random.normal", SHAPE, stddev=STDDEV)
    argument = start.argument if own_mode else None
    return Start(argument, start.nearest_argument, values, (tree.Assign(name, root),))


def _own_mode(mode: str, fan: float, place: Place) -> str | None:
    """Keras's name for this fan, where its initializers see that in the weight's shape."""
    is_unlike = place.kind == "MultiHeadAttention" or place.kind.startswith("Depthwise")
    if is_unlike or mode in ("kernel_fan_in", "units") or not place.shape:
        return None
    *window, inputs, outputs = place.shape if len(place.shape) > 1 else place.shape * 2
    fans: dict[str, float] = {"fan_in": inputs, "fan_out": outputs}
    fans["fan_avg"] = (inputs + outputs) / 2
    likeliest = TRANSPOSED.get(mode, mode) if place.is_transposed else mode
    fitting = [name for name, size in fans.items() if size * math.prod(window) == fan]
    return likeliest if likeliest in fitting else next(iter(fitting), None)


def _layer_size(mode: str, fan: float, place: Place) -> tuple[Expression, float] | None:
    """Code for a size of the layer to which this fan is in proportion, and that size."""
    kernel = LAYER.attribute("kernel.shape")
    if place.kind == "MultiHeadAttention":
        width = LAYER.attribute("num_heads") * LAYER.attribute("key_dim")
        return width, math.prod(place.kernel[1:])
    if place.kind in RECURRENT:
        return (LAYER.attribute("units"), fan) if mode == "units" else None
    if place.path not in ("kernel", "bias") or place.is_transposed:
        return None
    if place.kind.startswith("Depthwise"):
        window = call("math.prod", LAYER.attribute("kernel_size"))
        whole = call("math.prod", kernel)
        sizes = {"fan_out": whole, "fan_avg": (window + whole) / 2}
        return sizes.get(mode, window), fan
    is_fan_in = mode in ("fan_in", "kernel_fan_in") and math.prod(place.kernel[:-1]) == fan
    return (call("math.prod", kernel[:-1]), fan) if is_fan_in else None


def _patched(whole: Start, first: int, last: int, value: float, place: Place) -> Start:
    """With an embedding's padding row, or an LSTM's forget gate, at a value of its own."""
    units = LAYER.attribute("units")
    corner: tuple[object, ...]
    if place.kind == "Embedding":
        is_last = last == place.shape[0] and first > 0
        row = LAYER.attribute("input_dim") - (last - first) if is_last else first
        corner, shape = (row, 0), tree.expression((last - first, LAYER.attribute("output_dim")))
    elif place.kind == "LSTM" and place.shape == (4 * first,) and last == 2 * first:
        corner, shape = (units,), tree.expression((units,))
    else:
        return replace(whole, is_exact=False)
    part = call("ops.full", shape, value) if value else call("ops.zeros", shape)
    values = call("ops.convert_to_tensor", WEIGHT)  # JAX takes no variable here
    update = WEIGHT.method("assign", call("ops.slice_update", values, corner, part))
    return replace(whole, argument=None, patch=(tree.Evaluate(update),))


def _fraction(number: float) -> Expression:
    return operation("/", 1, 3) if math.isclose(number, 1 / 3, rel_tol=1e-5) else Literal(number)


def _short(number: float, digits: int = 8) -> float:
    return float(f"{number:.{digits}g}")

"""How a source layer or op reaches its reader.

A reader's keyword parameters are the options that it uses. Any other option must be listed as
ignored, or the layer is refused: an option that nobody looked at could change the result.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ports.graph.core import Graph, Node, Note, Op, Origin, Shape, Size, Value, Weight
from ports.ops.size_lists import SizeList, is_size_list, measured
from ports.report.causes import Cause

# These say nothing about the function, or reach the graph another way: with the weights.
IGNORED = frozenset(
    {
        "name",
        "trainable",
        "dtype",
        "seed",
        "rng_type",
        "autocast",
        "batch_input_shape",
        "input_shape",
    }
)
IGNORED_ENDINGS = ("_initializer", "_regularizer", "_constraint")
# In PyTorch's calls.
ABOUT_MEMORY = ("inplace", "device", "memory_format", "non_blocking", "pin_memory", "layout")
SYNONYMS = {"input": "x", "axis": "dim", "keepdims": "keepdim"}
AXIS_PARAMETERS = frozenset({"dim", "dims", "dim0", "dimension", "start_dim"})

Function = TypeVar("Function", bound=Callable[..., Value | list[Value]])


class RefusedError(Exception):
    """Why a layer cannot be ported."""


@dataclass
class Call:
    """One call of a layer, or one TensorFlow op, as plain records."""

    kind: str
    options: dict[str, Any]
    arguments: dict[str, Any]  # by parameter name, with a Value for each tensor
    origin: Origin
    results: list[Value] = field(default_factory=list)  # the shapes and types that it gives
    weights: list[Weight] = field(default_factory=list)
    keras_version: int = 3
    trains: bool = True  # false where it is frozen, or always called with `training=False`
    always_trains: bool = False  # it is called with `training=True` in inference too
    graph: Graph = field(default_factory=lambda: Graph(""))
    # For a TensorFlow op: its result on constant inputs.
    evaluate: Callable[..., list[np.ndarray]] | None = None

    @property
    def inputs(self) -> list[Any]:
        return list(self.arguments.values())

    @property
    def x(self) -> Any:
        return self.inputs[0]

    @property
    def result(self) -> Value:
        return self.results[0]

    def weight(self, *names: str) -> Weight | None:
        return next((weight for weight in self.weights if weight.name in names), None)

    def add_many(self, op: Op, inputs: list[Value], like: list[Value]) -> list[Value]:
        inputs = [*map(self.as_tensor, inputs)]
        outputs = [Value(v.shape, v.dtype, examples=v.examples) for v in like]
        node = Node(op, tuple(inputs), tuple(outputs), self.origin)
        for output in outputs:
            output.node = node
        self.graph.nodes.append(node)
        return outputs

    def as_tensor(self, value: Value) -> Value:
        """A list of open sizes is not a tensor of the port until something needs it as one."""
        if not is_size_list(value):
            return value
        items = tuple(sizes(value))
        first_open = next(item for item in items if isinstance(item, Value))
        return self.add(SizeList(items), measured(first_open), shape=value.shape, dtype="int32")

    def add(self, op: Op, *inputs: Value, shape: Shape | None = None, dtype: str = "") -> Value:
        """Add a node. Its output is like the call's own, unless told otherwise."""
        like = Value(self.result.shape if shape is None else shape, dtype or self.result.dtype)
        like.examples = self.result.examples if shape is None else ()
        return self.add_many(op, list(inputs), [like])[0]

    def note(self, cause: Cause, message: str, fix: str, size: float | None = None) -> None:
        self.graph.notes.append(Note(cause, self.origin.name, message, fix, size))


def sizes(value: Value) -> list[Size]:
    """The integers and open sizes in a value that is known without the data."""
    if value.dtype == "size":
        return [value]
    if value.constant is None:
        raise RefusedError("a shape, an axis or an index depends on the values in a tensor")
    return value.constant.reshape(-1).tolist()


def numbers(value: Value) -> list[Any]:
    found = sizes(value)
    if any(isinstance(item, Value) for item in found):
        raise RefusedError("it needs a fixed number where the size of an open axis stands")
    return found


def axes(value: Value, rank: int) -> tuple[int, ...]:
    return tuple(axis % rank for axis in numbers(value))


def is_last(data_format: str | None) -> bool:
    """Whether a layer's or a TensorFlow op's format has the channels last."""
    return data_format not in ("channels_first", "NCHW", "NCDHW")


@dataclass(frozen=True)
class Reader:
    function: Callable[..., Value | list[Value]]
    ignored: tuple[str, ...]
    condition: Callable[[Call], bool]

    def when(self, call: Call) -> bool:
        """Where this is false the layer is not read whole, but traced through to its ops."""
        computes_its_kernel = call.options.get("lora_rank")
        return not computes_its_kernel and self.condition(call)

    def __call__(self, call: Call) -> list[Value]:
        used = inspect.getfullargspec(self.function).kwonlyargs
        unknown = [
            f"{key}={value!r:.40}"
            for key, value in call.options.items()
            if key not in (*used, *self.ignored, *IGNORED) and not key.endswith(IGNORED_ENDINGS)
            if value is not None or key != "quantization_config"
        ]
        if unknown:
            raise RefusedError(f"its option {', '.join(unknown)} is not supported")
        result = self.function(call, **{k: call.options[k] for k in used if k in call.options})
        return result if isinstance(result, list) else [result]


READERS: dict[str, Reader] = {}


def reads(
    *kinds: str, ignored: tuple[str, ...] = (), when: Callable[[Call], bool] = lambda call: True
) -> Callable[[Function], Function]:
    """Register the reader of Keras layers (`Dense`) or TensorFlow ops (`tf.MatMul`)."""

    def register(function: Function) -> Function:
        for kind in kinds:
            if kind in READERS:
                raise ValueError(f"{kind} has two readers")
            READERS[kind] = Reader(function, ignored, when)
        return function

    return register


TORCH_READERS: dict[str, Callable[..., list[Value]]] = {}


def reads_torch(*names: str) -> Callable[[Function], Function]:
    """Register the reader of PyTorch functions and tensor methods. It has their parameters."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def read(call: Call, /, *args: Any, **kwargs: Any) -> list[Value]:
            given = bound(signature, call.kind, (call, *args), kwargs)
            _settle_forms(call, given)
            result = function(*given.args, **given.kwargs)
            results = result if isinstance(result, list) else [result]
            if len(results) < len(call.results):
                raise RefusedError(f"only the first result of {call.kind} has a port")
            return results

        signature = inspect.signature(function)
        if taken := TORCH_READERS.keys() & names:
            raise ValueError(f"{taken} has two readers")
        TORCH_READERS.update(dict.fromkeys(names, read))
        return function

    return register


def bound(
    signature: inspect.Signature, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """A PyTorch call's arguments, for the parameters of a function that stands for it."""
    kwargs = {
        SYNONYMS.get(name, name): item
        for name, item in kwargs.items()
        if name not in ABOUT_MEMORY and not (name == "out" and item is None)
    }
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise RefusedError(f"its call of {kind} is not supported: {error}") from None


def _settle_forms(call: Call, given: inspect.BoundArguments) -> None:
    """So that no reader has to think of these. What is refused may still be decomposed."""
    parameters = given.signature.parameters
    for name, item in given.arguments.items():
        is_constant = isinstance(item, Value) and item.constant is not None and item.rank == 0
        if parameters[name].annotation in (int, Size) and is_constant:
            given.arguments[name] = int(item.constant)
        elif parameters[name].annotation is int and isinstance(item, Value):
            raise RefusedError(f"its {name} is an open size or a tensor, and not a number")
        elif parameters[name].annotation is int and item is None:
            raise RefusedError(f"it is given no {name}")
    x = given.arguments.get("x", given.arguments.get("x1"))
    if isinstance(x, Value) and x.rank == 0 and call.kind != "torch.unsqueeze":
        for name in AXIS_PARAMETERS.intersection(parameters):
            if given.arguments.get(name, parameters[name].default) not in (None, ()):
                raise RefusedError("it works along an axis of a tensor that has none")


def ranks(*names: str, among: str = "123") -> list[str]:
    """Conv1D, Conv2D and Conv3D from `Conv{}D`."""
    return [name.format(rank) for name in names for rank in among]

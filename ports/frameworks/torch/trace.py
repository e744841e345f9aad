"""Recording the calls that a module makes on real tensors, with the module and line of each."""

import functools
import inspect
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import PortsError
from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch import dropping
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.graph.core import Origin

LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
# These tell nothing of a tensor's values.
FACTS: tuple[str, ...] = (
    "is_",
    "dim",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "grad",
    "stride",
)
FACTS += ("data_ptr", "element_size", "get_device", "hash", "repr", "format", "_base", "_version")
ONLY_SHAPED = ("zeros_like", "ones_like", "full_like", "empty_like", "new_")
MAX_CALLS = 200_000


@dataclass(eq=False)
class Ref:
    """A tensor, as it was at one moment."""

    shape: tuple[int, ...]
    dtype: str
    array: np.ndarray | None  # its values, unless they depend on an input or a parameter
    name: str = ""  # of a parameter or a buffer
    stale: bool = False  # changed in place through another view of it


class Length(int):
    """An integer that remembers which tensor's axis it is, or how it was computed from some."""

    recipe: tuple[Any, ...]
    tracer: "Tracer"

    def __deepcopy__(self, memo: Any) -> int:
        return int(self)

    def _compute(self, name: str, sign: str, swap: bool, other: Any) -> Any:
        a, b = (other, self) if swap else (self, other)
        if not isinstance(other, int):
            return NotImplemented
        return self.tracer.length(getattr(operator, name)(int(a), int(b)), sign, a, b)

    def _compare(self, name: str, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        if not sys._getframe(1).f_code.co_filename.startswith(LIBRARIES):
            self.tracer.trace.comparisons.append((self, other, user_place()))
        return getattr(operator, name)(int(self), int(other))

    def __neg__(self) -> int:
        return 0 - self

    def __truediv__(self, other: Any) -> Any:
        """Rounding the quotient may give one number at both sizes that are traced."""
        if isinstance(other, int | float):
            self.tracer.trace.quotients.append((self, user_place()))
        return int(self) / other

    def __bool__(self) -> bool:
        if not sys._getframe(1).f_code.co_filename.startswith(LIBRARIES):
            self.tracer.trace.comparisons.append((self, 0, user_place()))
        return int(self) != 0

    __hash__ = int.__hash__


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}.items():
    setattr(Length, f"__{_name}__", partialmethod(Length._compute, _name, _sign, False))
    setattr(Length, f"__r{_name}__", partialmethod(Length._compute, _name, _sign, True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Length, f"__{_name}__", partialmethod(Length._compare, _name))


@dataclass(eq=False)
class Event:
    name: str
    function: Any
    args: Any  # with a Ref for each tensor
    kwargs: dict[str, Any]
    origin: Origin
    key: tuple[Any, ...]  # the same in another trace, whatever that does elsewhere
    ordinal: tuple[str, int] | None  # as `Source.run` counts the outermost calls
    results: list[Ref] = field(default_factory=list)
    inner: list["Event"] = field(default_factory=list)  # what a function written in Python called
    inner_results: list[Ref] = field(default_factory=list)


@dataclass
class Trace:
    inputs: list[Ref] = field(default_factory=list)
    outputs: Any = None
    events: list[Event] = field(default_factory=list)
    comparisons: list[tuple[Length, int, str]] = field(default_factory=list)
    quotients: list[tuple[Length, str]] = field(default_factory=list)


def call_name(function: Any) -> str:
    """`add` for `torch.add`, `x.add_` and `x + y`; `shape` for `x.shape`."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def user_place() -> str:
    """The file and line of the innermost frame in the model's own code, if it has any."""
    frame: Any = sys._getframe(1)
    while frame.f_code is not Tracer.run.__code__ and frame.f_back:
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class Tracer(torch.overrides.TorchFunctionMode):
    def __init__(
        self, model: nn.Module, training: bool, passing: set[str], follows_values: bool = False
    ) -> None:
        """`passing` collects, in inference, the modules that give back their input untouched."""
        super().__init__()
        self.model, self.training, self.passing = copy_sharing_parameters(model), training, passing
        self.trace, self.follows_values = Trace(), follows_values
        self._events = self.trace.events
        self._known: dict[int, tuple[Any, Ref, int]] = {}
        self._counts: Counter[Any] = Counter()
        self._open = [Origin(type(model).__name__, type(model).__name__, 0, named=False)]
        self._drops: dict[str, Any] = {}
        self._slices: dict[Ref, Any] = {}  # the tensor and the index that each was taken with
        self._inside: Any = None
        self._paused = False

    def run(self, arrays: list[np.ndarray], call: Callable[..., Any]) -> Trace:
        self.model.train(self.training)
        for name, tensor in self.model.named_parameters():
            self._bind(tensor, data=True).name = name
        for name, buffer in self.model.named_buffers():
            self._bind(buffer, data=False).name = name
        for number, (name, module) in enumerate(self.model.named_modules()):
            if (
                number
                and type(module) is not nn.Sequential
                and ".parametrizations" not in f".{name}"
            ):
                module.register_forward_pre_hook(
                    functools.partial(self._enter, name, number), prepend=True
                )
                module.register_forward_hook(self._leave)
        tensors = [torch.tensor(array) for array in arrays]
        self.trace.inputs = [self._bind(tensor, data=True) for tensor in tensors]
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(len(arrays[0]))  # so that what is random differs between traces
            with self:
                outputs = call(self.model, tensors)
        self.trace.outputs = mapped(self._ref, outputs)
        return self.trace

    def length(self, number: int, *recipe: Any) -> Length:
        made = Length(number)
        made.recipe, made.tracer = recipe, self
        return made

    def _enter(self, name: str, number: int, module: nn.Module, args: Any) -> None:
        scopes = self._open[-1].scopes
        attribute = name.removeprefix(f"{scopes[-1].name}.") if scopes else name
        origin = Origin(name, type(module).__name__, number, scopes, False, attribute, user_place())
        children = {*module._modules} - {"parametrizations"}
        if children and not isinstance(module, nn.MultiheadAttention):
            origin = Origin(name, origin.kind, number, (*scopes, origin), False, "_", origin.place)
        self._open.append(origin)
        if self.training and module.training and name in self.passing:
            self._paused = True
            self._drops = dropping.measure(module, args)
            self._paused, module.training = False, not self._drops

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        origin = self._open[-1]
        plain = not (module._modules or type(module).__module__.startswith("torch.nn."))
        if plain and args and output is args[0] and isinstance(output, torch.Tensor):
            # It may be stochastic depth, which needs a place in the graph.
            self._paused, drops, self._drops = True, self._drops, {}
            self.passing.add(origin.name)
            event = self._event("dropping", None, (output,), drops, counted=False)
            output = output.view_as(output)
            event.results = [self._bind(output, event.args[0].array is None)]
            self._paused, module.training = False, module.training or bool(drops)
        self._open.pop()
        return output

    def _bind(self, tensor: torch.Tensor, data: bool) -> Ref:
        dtype = str(tensor.dtype).removeprefix("torch.")
        plain = not (data or tensor.is_sparse or dtype == "bfloat16")
        ref = Ref(tuple(tensor.shape), dtype, tensor.detach().numpy().copy() if plain else None)
        self._known[id(tensor)] = weakref.ref(tensor), ref, tensor._version
        return ref

    def _ref(self, item: Any) -> Any:
        if isinstance(item, Length) and item.tracer is not self:
            return int(item)
        if not isinstance(item, torch.Tensor):
            return item
        alive, ref, version = self._known.get(id(item), (lambda: None, None, 0))
        if ref is None or id(alive()) != id(item):
            return self._bind(item, data=False)
        if version != item._version:
            return Ref(ref.shape, ref.dtype, None, stale=True)
        return ref

    def _event(self, name: str, function: Any, args: Any, kwargs: Any, counted: bool) -> Event:
        origin, outermost = self._open[-1], self._events is self.trace.events
        if origin.is_scope:
            origin = Origin(**{**vars(origin), "place": user_place()})
        self._counts.update([(origin.name, name, outermost), "all", *[name] * counted])
        if self._counts["all"] > MAX_CALLS:
            raise PortsError(f"The model makes over {MAX_CALLS:,} calls, the limit.")
        key = origin.name, name, outermost, self._counts[origin.name, name, outermost]
        ordinal = (name, self._counts[name]) if counted else None
        args, kwargs = mapped(self._ref, (args, kwargs))
        event = Event(name, function, args, kwargs, origin, key, ordinal)
        self._events.append(event)
        return event

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = call_name(func), kwargs or {}
        if self._paused or name.startswith(FACTS):
            return func(*args, **kwargs)
        if name in ("shape", "size", "numel", "nelement", "len"):
            return self._measure(name, func(*args, **kwargs), *args, **kwargs)

        outer = self._events
        event = self._event(name, func, args, kwargs, counted=outer is self.trace.events)
        given = [ref for ref in flatten((event.args, event.kwargs)) if isinstance(ref, Ref)]
        data = any(ref.array is None for ref in given) and not name.startswith(ONLY_SHAPED)
        if "dropout" in name and inspect.isfunction(func):
            # A tensor of its own, since the input may be used again without the dropout.
            returned = args[0] if kwargs.get("inplace") else args[0].view_as(args[0])
        elif inspect.isfunction(func) and func is not self._inside:  # `super()` comes back as it
            around, self._inside, self._events = self._inside, func, event.inner
            try:
                with self:
                    returned = torch.overrides.redispatch_function(func, types, args, kwargs)
            finally:
                self._inside, self._events = around, outer
            event.inner_results = [self._ref(tensor) for tensor in tensors_in(returned)]
        else:
            returned = func(*args, **kwargs)
        results = tensors_in(args[0] if name == "setitem" else returned)
        if data and not results and returned is not None and not self.follows_values:
            _refuse_branch(name, self._open[-1])
        event.results = [self._bind(tensor, data) for tensor in results]
        if name == "getitem":
            self._slices[event.results[0]] = args
        elif given and given[0] in self._slices and func.__name__ == f"{name}_":
            self._write_back(returned, *self._slices[given[0]])
        elif name.endswith("_norm"):  # in training these update their statistics
            for tensor in tensors_in((args[1:], kwargs)):
                self._known[id(tensor)] = *self._known[id(tensor)][:2], tensor._version
        return returned

    def _write_back(self, part: torch.Tensor, whole: torch.Tensor, index: Any) -> None:
        """A change in place to `whole[index]` is an assignment to `whole`, if that is a view."""
        alive, ref, version = self._known[id(whole)]
        if whole._version == version + 1:
            self._known[id(whole)] = alive, ref, whole._version
            event = self._event("setitem", None, (whole, index, part), {}, counted=False)
            data = ref.array is None or event.args[2].array is None
            event.results = [self._bind(whole, data)]
            self._slices[event.args[2]] = whole, index

    def _measure(self, name: str, result: Any, tensor: torch.Tensor, dim: Any = None) -> Any:
        ref = self._ref(tensor)
        lengths = [self.length(size, ref, axis) for axis, size in enumerate(tensor.shape)]
        if name in ("numel", "nelement"):
            return functools.reduce(operator.mul, lengths, 1)
        return result if name == "len" else torch.Size(lengths) if dim is None else lengths[dim]


def tensors_in(structure: Any) -> list[torch.Tensor]:
    return [item for item in flatten(structure) if isinstance(item, torch.Tensor)]


def _refuse_branch(name: str, origin: Origin) -> None:
    caller: Any = sys._getframe(2)
    # PyTorch's own modules look at a mask only to choose between kernels that agree.
    if not (caller.f_code.co_filename.startswith(LIBRARIES) and "Transformer" in origin.kind):
        raise PortsError(
            f"{user_place()}: {origin.name} takes a Python value from a tensor ({name}), so what "
            "it does depends on the values in that tensor. A port cannot follow that.",
            "Write the choice with torch.where.",
        )

"""Running one call on tensors without values, and reading the ATen ops that it comes to."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from ports.codegen.names import class_name
from ports.errors import ModelError, our_code, users_code
from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch.decomposition.symbols import UNFOLLOWED, Symbols
from ports.frameworks.torch.decomposition.table import DECOMPOSITIONS, WHOLE
from ports.frameworks.torch.events import Event, Ref
from ports.frameworks.torch.lengths import Length, sample_of
from ports.graph.core import SIZE, Node, Origin, Value
from ports.ops.complex_torch import involves_complex, read_complex
from ports.ops.lengths import require
from ports.ops.registry import AXIS_PARAMETERS, TORCH_READERS, RefusedError
from ports.ops.sizes import lengths_of
from ports.ops.torch_call import TorchCall, parameter

# ATen has these arguments in another order than the functions that the readers know.
OTHER_SIGNATURES = ("batch_norm", "group_norm", "instance_norm", "layer_norm", "embedding")
# Its options change only its gradient, which a decomposition would lose.
NEVER_DECOMPOSED = ("embedding",)
# The arguments that are taken as vectors, where an op along an axis is given a scalar.
ALONG_THE_AXIS = ("self", "input", "index", "indices", "src", "source", "x1", "x2")
NOT_ALONG_AN_AXIS = ("unsqueeze", "permute")
ORDINARY_TYPES = ("float32", "float64", "complex64", "int64", "int32", "uint8", "bool")
MIN_STEPS_OF_A_CLASS = 4

Arguments = tuple[Any, ...]
Options = dict[str, Any]


def decomposed(call: TorchCall, event: Event, twin: Event) -> list[Value]:
    """The results of a call. `twin` is the same call in the second trace."""
    start, mode = len(call.graph.nodes), Decomposer(call)
    function = DECOMPOSITIONS[event.name] if event.name in WHOLE else event.function
    # Without autograd, composite ops reach the mode whole, and so may find a reader.
    with torch.inference_mode(), enable_python_dispatcher(), mode.fakes, _quietly():
        given = (event.args, event.kwargs), (twin.args, twin.kwargs), call.inference
        args, kwargs = mapped(mode.stand_in, *given)
        try:
            with users_code(), mode:
                returned = function(*args, **kwargs)
        except ModelError as error:
            raise RefusedError(str(error)) from None
        tensors = _tensors(args[0] if event.name == "setitem" else returned)
        results = [mode.value_of(tensor) for tensor in tensors]
    conditions = mode.symbols.conditions()
    if mode.changed_inputs - {_memory(tensor) for tensor in tensors}:
        raise RefusedError("it changes an argument in place")
    if [(y.rank, y.dtype) for y in results] != [(y.rank, y.dtype) for y in call.results]:
        raise RefusedError("its decomposition gives other results than it does")
    for condition in conditions:
        require(call.graph, condition)
    _give_a_scope(call.graph.nodes[start:], call.origin, event.name)
    return results


@contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a traceback for an op that fails without values, which we only refuse."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


class Decomposer(TorchDispatchMode):
    def __init__(self, call: TorchCall) -> None:
        super().__init__()
        self.call, self.symbols = call, Symbols(call)
        self.fakes = FakeTensorMode(shape_env=self.symbols.environment, allow_non_fake_inputs=True)
        self.changed_inputs: set[int] = set()  # by their memory
        self._inputs: set[int] = set()
        self._types = {*ORDINARY_TYPES}
        # By identity. The value is None once the tensor was changed through another view of it.
        self._known: dict[int, tuple[torch.Tensor, Value | None]] = {}
        self._open: list[OpOverload] = []

    def stand_in(self, item: Any, twin: Any, read: Any) -> Any:
        """For an argument of the call, given also as in the second trace and as it was read."""
        if isinstance(item, Length) and isinstance(read, Value):
            return self.symbols.symbol(item.formula, read, (item.sample, sample_of(twin)))
        if not isinstance(item, Ref):
            if isinstance(read, Value):
                raise RefusedError("it takes a number that changes from call to call")
            return sample_of(item)
        # A selection may be as long in both traces, and has made-up lengths that differ.
        is_selection = any(size.follows_values for size in item.sizes)
        shapes = read.examples if is_selection and read.examples else (item.shape, twin.shape)
        axes = zip(item.sizes, lengths_of(self.call, read), *shapes, strict=True)
        shape = [
            first if first == second else self.symbols.symbol(formula, size, (first, second))
            for formula, size, first, second in axes
        ]
        tensor = torch.empty(shape, dtype=getattr(torch, item.dtype))
        self._types.add(item.dtype)
        self._inputs.add(_memory(tensor))
        self._known[id(tensor)] = tensor, read
        return tensor

    def value_of(self, tensor: torch.Tensor) -> Value:
        if not isinstance(tensor, FakeTensor):  # as `torch.tensor(0.5)` makes
            with unset_fake_temporarily():
                return Value.of(tensor.numpy())
        _, value = self._known.get(id(tensor), (None, None))
        if value is None:
            raise RefusedError("it changes a tensor in place through another view of it")
        return value

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Arguments = (), kwargs: Options | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or _name(op).startswith("sym_"):  # its device or its sizes
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and _name(op) not in DECOMPOSITIONS:
            raise RefusedError(f"it draws random numbers in {_name(op)}")
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        if self._takes_only_constants(args, kwargs):
            return self._folded(op, args, kwargs)
        if _is_along_a_scalar(op, args, kwargs):
            return self._on_vectors(op, args, kwargs)
        return self._first_way(op, args, kwargs)

    def _first_way(self, op: OpOverload, args: Arguments, kwargs: Options) -> Any:
        refusals = []
        if _name(op) in TORCH_READERS and _name(op) not in OTHER_SIGNATURES:
            try:
                return self._read(op, args, kwargs)
            except RefusedError as refusal:
                refusals.append(refusal)
        for decomposition in _decompositions(op) if op not in self._open else ():
            self._open.append(op)
            try:
                with users_code(), self:
                    return decomposition(*args, **kwargs)
            except ModelError as error:
                refusals.append(RefusedError(str(error)))
            finally:
                self._open.pop()
        raise refusals[0] if refusals else RefusedError(f"it uses {_name(op)}, which has no port")

    def _read(self, op: OpOverload, args: Arguments, kwargs: Options) -> Any:
        with self.symbols.only_for_shapes():
            returned = op(*args, **kwargs)
        likes = [self.symbols.like(tensor) for tensor in _tensors(returned)]
        if all(None not in like.shape and 0 in like.shape for like in likes):
            empty = [Value.of(np.zeros(like.examples[0], like.dtype)) for like in likes]
            return self._bound(returned, empty)
        call = dataclasses.replace(self.call, kind=f"torch.{_name(op)}", results=likes)
        call.inference = mapped(self._as_read, (args, kwargs))
        call.evaluate = lambda x: [_real(op, (Value.of(x), *call.inference[0][1:]), kwargs).numpy()]
        results = _results_of_reader(call, _name(op))
        for result, like in zip(results, likes, strict=False):
            result.examples = result.examples or like.examples
        return self._bound(returned, results)

    def _as_read(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.value_of(item)
        if isinstance(item, torch.SymInt):
            return self.symbols.size(item)
        if isinstance(item, torch.SymFloat | torch.SymBool):
            raise RefusedError(UNFOLLOWED)
        return str(item).removeprefix("torch.") if isinstance(item, torch.dtype) else item

    def _bound(self, returned: Any, values: list[Value]) -> Any:
        for tensor, value in zip(_tensors(returned), values, strict=False):
            if value.constant is None and value.dtype not in self._types:
                raise RefusedError(f"it computes in {value.dtype}")
            self._known[id(tensor)] = tensor, value
        return returned

    def _takes_only_constants(self, args: Arguments, kwargs: Options) -> bool:
        items = flatten((args, kwargs))
        if any(isinstance(item, torch.SymInt | torch.SymFloat) for item in items):
            return False
        return all(self.value_of(tensor).constant is not None for tensor in _tensors(items))

    def _folded(self, op: OpOverload, args: Arguments, kwargs: Options) -> Any:
        def constant(item: Any) -> Any:
            return self.value_of(item) if isinstance(item, torch.Tensor) else item

        def fake(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            value = self.value_of(item)
            if "empty" in _name(op):  # whose values would differ from run to run
                value = Value.of(np.zeros_like(value.constant))
            return self._bound(torch.empty(item.shape, dtype=item.dtype), [value])

        return mapped(fake, _real(op, *mapped(constant, (args, kwargs))))

    def _on_vectors(self, op: OpOverload, args: Arguments, kwargs: Options) -> Any:
        """To an op along an axis, a scalar is a vector of one value."""
        wanted = op(*args, **kwargs)
        with self:
            named = zip(op._schema.arguments, args, strict=False)
            lifted = [x[None] if _is_scalar(about.name, x) else x for about, x in named]
            found = op(*lifted, **kwargs)
            return mapped(lambda y, like: y.reshape(like.shape), found, wanted)

    def _in_place(self, op: OpOverload, args: Arguments, kwargs: Options) -> Any:
        """As the op that makes a new tensor, whose value the changed one takes."""
        rest = {key: item for key, item in kwargs.items() if key != "out"}
        name = _name(op).replace("__i", "__") if "__i" in _name(op) else _name(op).removesuffix("_")
        functional = getattr(torch.ops.aten, name, DECOMPOSITIONS.get(name))
        if functional is None or not ("out" in kwargs or _name(op).endswith("_")):
            raise RefusedError(f"it uses {_name(op)}, which has no port")
        changed = kwargs["out"] if "out" in kwargs else args[0]
        with self:
            value = self.value_of(functional(*args, **rest).to(changed.dtype))
        with self.symbols.only_for_shapes():
            op(*args, **kwargs)  # which may change its shape
        if torch.Tag.inplace_view not in op.tags:
            self.changed_inputs |= self._inputs & {_memory(changed)}
            for key, (tensor, _) in self._known.items():
                if _memory(tensor) == _memory(changed):
                    self._known[key] = tensor, None
        return self._bound(changed, [value])


def _name(op: OpOverload) -> str:
    return op.overloadpacket.__name__


def _tensors(structure: object) -> list[torch.Tensor]:
    return [item for item in flatten(structure) if isinstance(item, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views."""
    return tensor.untyped_storage()._cdata


def _is_scalar(name: str, item: object) -> bool:
    return name in ALONG_THE_AXIS and isinstance(item, torch.Tensor) and item.dim() == 0


def _is_along_a_scalar(op: OpOverload, args: Arguments, kwargs: Options) -> bool:
    names = [about.name for about in op._schema.arguments]
    has_axis = not AXIS_PARAMETERS.isdisjoint(names) and not _name(op).startswith(NOT_ALONG_AN_AXIS)
    pairs = zip(names, args, strict=False)
    return has_axis and any(name != "src" and _is_scalar(name, item) for name, item in pairs)


def _decompositions(op: OpOverload) -> Iterator[Callable[..., Any]]:
    """Ours first. Then the kernel that autograd itself goes through, and so has its gradient."""
    if op.namespace == "prims":
        yield op.impl_aten  # type: ignore[attr-defined]
    elif _name(op) in DECOMPOSITIONS:
        yield DECOMPOSITIONS[_name(op)]
    elif _name(op) not in NEVER_DECOMPOSED:
        if op._can_decompose():
            yield op.decompose
        if op in decomposition_table:
            yield decomposition_table[op]


def _results_of_reader(call: TorchCall, name: str) -> list[Value]:
    """Its refusal is an outcome, and any other failure is a defect of ours."""
    args, kwargs = call.inference
    with our_code(), unset_fake_temporarily():
        try:
            if involves_complex(call, *args, **kwargs):
                return read_complex(call, *args, **kwargs)
            return TORCH_READERS[name](call, *args, **kwargs)
        except RefusedError as refusal:
            reason = str(refusal)
    raise RefusedError(reason)


def _real(op: OpOverload, args: Arguments, kwargs: Options) -> Any:
    """The op's results, where its tensors are constants."""

    def tensor(item: Any) -> Any:
        return torch.tensor(item.constant) if isinstance(item, Value) else item

    with unset_fake_temporarily():
        args, kwargs = mapped(tensor, (args, kwargs))
        return op(*args, **kwargs)


def _give_a_scope(nodes: list[Node], origin: Origin, name: str) -> None:
    """Several steps become a class that is named after the op. A weight stays with its module."""
    steps = [node for node in nodes if node.outputs[0].dtype != SIZE]
    takes_weights = any(parameter(value) for node in nodes for value in node.inputs)
    if len(steps) < MIN_STEPS_OF_A_CLASS or takes_weights:
        return
    name = name.strip("_")
    number = hash((origin.layer, name))
    kind, path = class_name(name, "Step"), f"{origin.name}.{name}"
    scope = Origin(path, kind, number, origin.scopes, named=False, attribute=name)
    inside = dataclasses.replace(
        origin, layer=number, scopes=(*origin.scopes, scope), attribute="_"
    )
    for node in nodes:
        node.origin = inside

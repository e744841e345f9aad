"""Recording the calls that a module makes on real tensors, with the module and line of each."""

import dataclasses
import functools
import inspect
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from ports.errors import PortsError, our_code, users_code
from ports.frameworks.interception import intercepted
from ports.frameworks.names import CallNames
from ports.frameworks.structures import mapped
from ports.frameworks.torch import dropping, sampling, selections
from ports.frameworks.torch.buffers import buffer_places, sharing_memory
from ports.frameworks.torch.calls import call_name, call_plainly, tensors_in
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.decomposition.table import WHOLE
from ports.frameworks.torch.events import Decision, Event, Ref, Trace, fingerprint, walk
from ports.frameworks.torch.guards import LIBRARIES, Guards, caller
from ports.frameworks.torch.items import Item, tensor_of
from ports.frameworks.torch.lengths import Length, Quotient, Shadows, Symbol, ask_for_shadow
from ports.frameworks.torch.names import has_own_forward
from ports.frameworks.torch.shapes.probing import Probes
from ports.frameworks.torch.shapes.rules import Context, Sizes
from ports.graph.core import Origin
from ports.graph.formulas import BATCH, UNKNOWN, Formula
from ports.graph.signature import Condition, Signature

# These tell nothing of a tensor's values.
FACTS: tuple[str, ...] = (
    "is_",
    "dim",
    "ndim",
    "dtype",
    "device",
    "layout",
    "requires_grad",
    "grad_",
)
FACTS += ("data_ptr", "element_size", "get_device", "hash", "repr", "format", "_base", "_version")
MEASURES = ("shape", "size", "numel", "nelement", "len", "stride")
ONLY_SHAPED = ("zeros_like", "ones_like", "full_like", "empty_like", "new_")
MAX_CALLS = 200_000
SET_DATA = vars(torch._C.TensorBase)["data"].__set__


class Diverged(BaseException):
    """A run has left the steps of the trace that it was expected to repeat."""


@dataclass
class Memory:
    """What the traces of one model learn from each other."""

    passing: set[str] = field(default_factory=set)  # modules that give back their input untouched
    shadows: Shadows = field(default_factory=list)
    probes: Probes = field(default_factory=dict)
    gave_symbols: bool = False
    state: list[str] = field(default_factory=list)  # the buffers that hold data of earlier calls
    seed: int = 0  # is added to the batch size
    # What Python is told of whether a tensor is true, by the call's key. None: it may not ask.
    answers: dict[Hashable, bool] | None = None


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
        self, model: nn.Module, training: bool, memory: Memory, guards: Guards, follows_values: bool
    ) -> None:
        super().__init__()
        self.model, self.training, self.memory = copy_sharing_parameters(model), training, memory
        self.trace, self.guards, self.follows_values = Trace(guards), guards, follows_values
        guards.on_comparison = self._compared
        guards.on_count = None if memory.answers is None else self._answer_of_count
        self._expected: Trace | None = None
        self._events = self.trace.events
        self._known: dict[int, tuple[Any, Ref, int]] = {}
        self._counts: Counter[Hashable] = Counter()
        self._open = [Origin(type(model).__name__, type(model).__name__, 0, named=False)]
        self._drawn: set[Ref] = set()  # whose values depend on nothing but random numbers
        self._drops: dict[str, Any] = {}
        self._slices: dict[Ref, Any] = {}  # the tensor and the index that each was taken with
        self._buffers: dict[int, torch.Tensor] = {}  # as the call finds them, by identity
        self._questions: dict[Ref, Hashable] = {}  # the key of the first `bool` of each
        self._inside: Any = None
        self._paused = False
        self._gave_items = self._is_aside = self._has_drawn = False
        self._keeps_names = False
        self._watched: list[CallNames | None] = []  # one for each open call

    def run(
        self,
        arrays: list[np.ndarray],
        call: Callable[..., Any],
        signature: Signature | None = None,
        expected: Trace | None = None,
        keeps_names: bool = False,
    ) -> Trace:
        """Without a `signature`, every size is fixed."""
        self._expected, self._keeps_names = expected, keeps_names
        with users_code():
            self.model.train(self.training)
        for name, tensor in self.model.named_parameters():
            self._bind(tensor, data=tensor.numel() > 0).name = name
        shared = sharing_memory(self.model, self.memory.state)
        before = self._bind_buffers(parts=bool(shared))
        versions = [buffer._version for buffer in self._buffers.values()]
        for number, (name, module) in enumerate(self.model.named_modules()):
            if (
                number
                and type(module) is not nn.Sequential
                and ".parametrizations" not in f".{name}"
            ):
                module.register_forward_pre_hook(
                    functools.partial(self._enter, name, number), prepend=True, with_kwargs=True
                )
                module.register_forward_hook(self._leave)
        self.model.register_forward_pre_hook(
            functools.partial(self._watch, self._open[0]), with_kwargs=True
        )
        tensors = [torch.tensor(array) for array in arrays]
        self.trace.inputs = [self._bind(tensor, data=True) for tensor in tensors]
        for ref, described in zip(
            self.trace.inputs, signature.inputs if signature else (), strict=False
        ):
            ref.sizes = tuple(Formula.of(size or 0) for size in described.shape)
            if signature and signature.batch and described.shape[0] == BATCH:
                ref.sizes = (Formula.of(signature.batch), *ref.sizes[1:])
        with torch.no_grad(), torch.random.fork_rng(devices=[]), sampling.unvalidated():
            # So that what is random differs between traces.
            torch.manual_seed(sampling.OUR_SEEDS + len(arrays[0]) + self.memory.seed)
            with intercepted(torch.set_rng_state, self._set_generator), self, users_code():
                outputs = call(self.model, tensors)
        self._stop_watching()
        self.trace.outputs = mapped(self._ref, outputs)
        after = dict(self.model.named_buffers(remove_duplicate=False))
        if versions != [buffer._version for buffer in self._buffers.values()]:
            _refuse_sharing(shared or sharing_memory(self.model, self.memory.state))
        for name, ref in before.items():
            kept = self.trace.state if name in self.memory.state else self.trace.other_buffers
            kept[name] = ref, self._ref(after.get(name))
        if expected and self.trace.ending != expected.ending:
            raise Diverged
        return self.trace

    def _set_generator(self, set_state: Callable[..., None], state: torch.Tensor) -> None:
        if self._has_drawn:
            raise PortsError(
                f"{user_place()}: {self._open[-1].name} sets the random generator back, so that "
                "draws repeat. A port cannot follow that.",
                "Draw once, and use that tensor in both places.",
            )
        set_state(state)

    def _bind_buffers(self, parts: bool) -> dict[str, Ref]:
        """With `parts`, state gets tensors of its own, as `h = c = torch.zeros(4)` needs."""
        found = {}
        for name, (module, attribute) in buffer_places(self.model).items():
            buffer = module._buffers[attribute]
            assert buffer is not None
            if name in self.memory.state:
                module._buffers[attribute] = buffer = buffer.clone() if parts else buffer
                self._bind(buffer, data=True)
            elif id(buffer) not in self._buffers:
                self._bind(buffer, data=False).name = name
            self._buffers[id(buffer)], found[name] = buffer, self._ref(buffer)
        return found

    def _on_data_of_buffer(self, func: Any, name: str, buffer: torch.Tensor, *new: Any) -> Any:
        """`.data` is an alias whose changes cannot be followed, so the buffer stands for it."""
        if self._events is self.trace.events:
            self._counts[name] += 1
        if not new:
            return buffer
        ref = self._ref(new[0])
        func(buffer, new[0].clone())
        self._known[id(buffer)] = weakref.ref(buffer), ref, buffer._version
        return None

    @our_code()
    def _enter(self, name: str, number: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._look()
        scopes = self._open[-1].scopes
        attribute = name.removeprefix(f"{scopes[-1].name}.") if scopes else name
        origin = Origin(name, type(module).__name__, number, scopes, False, attribute, user_place())
        self._watch(origin, module, args, kwargs)
        children = {*module._modules} - {"parametrizations"}
        is_leaf = not children or isinstance(module, nn.MultiheadAttention)
        if has_own_forward(module) or not is_leaf:
            inside = (*scopes, origin)
            origin = dataclasses.replace(origin, scopes=inside, attribute="_", is_leaf=is_leaf)
        self._open.append(origin)
        if self.training and module.training and name in self.memory.passing:
            self._paused = True
            self._drops = dropping.measure(module, args)
            self._paused, module.training = False, not self._drops

    @our_code()
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._stop_watching()
        origin = self._open[-1]
        plain = not (module._modules or type(module).__module__.startswith("torch.nn."))
        if plain and args and output is args[0] and isinstance(output, torch.Tensor):
            # It may be stochastic depth, which needs a place in the graph.
            self._paused, drops, self._drops = True, self._drops, {}
            self.memory.passing.add(origin.name)
            if origin.is_scope:
                self._open[-1] = origin.scopes[-1]  # it is a layer, with no code to port
            event = self._event("dropping", None, (output,), drops, counted=False)
            output = output.view_as(output)
            event.results = [self._bind(output, event.args[0].array is None, event.args[0])]
            self._paused, module.training = False, module.training or bool(drops)
        self._open.pop()
        return output

    @our_code()
    def _watch(
        self, origin: Origin, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        names = None
        if self._keeps_names and has_own_forward(module):
            names = CallNames(module.forward, args, kwargs, self._identify)
            self.trace.names[origin] = names
        self._watched.append(names)

    def _look(self) -> None:
        if self._watched and (names := self._watched[-1]):
            names.look()

    def _stop_watching(self) -> None:
        if self._watched and (names := self._watched.pop()):
            names.finish()

    def _identify(self, item: object) -> Ref | Length | None:
        if type(item) is Length:
            return item
        known = self._known.get(id(item))
        return known[1] if known and known[0]() is item else None

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        ref = self._identify(tensor)
        is_data = isinstance(ref, Ref) and ref.array is None and not ref.name
        return is_data and ref not in self.trace.inputs and tensor.is_floating_point()

    def _bind(self, tensor: torch.Tensor, data: bool, like: Ref | None = None) -> Ref:
        if tensor.is_inference():  # which keeps no count of its changes in place
            raise PortsError(
                f"{user_place()}: {self._open[-1].name} uses a tensor of torch.inference_mode(), "
                "whose changes cannot be followed.",
                "Use torch.no_grad() in its place.",
            )
        dtype = str(tensor.dtype).removeprefix("torch.")
        plain = not (data or tensor.is_sparse or dtype == "bfloat16")
        array, shape = tensor.numpy(force=True).copy() if plain else None, tuple(tensor.shape)
        sizes = like.sizes if like else tuple(map(Formula.of, shape))
        self._counts["tensors"] += 1
        ref = Ref(shape, sizes, dtype, array, self._counts["tensors"])
        ref.follows_sizes = bool(like and like.follows_sizes)
        self._known[id(tensor)] = weakref.ref(tensor), ref, tensor._version
        return ref

    def _ref(self, item: Any) -> Any:
        if isinstance(item, Symbol) and item.guards is not self.guards:
            return item.sample  # kept from an earlier run
        if isinstance(item, Quotient):
            return item.numerator if item.denominator == 1 else item.fixed()
        if not isinstance(item, torch.Tensor):
            return item
        alive, ref, version = self._known.get(id(item), (lambda: None, None, 0))
        if ref is None or id(alive()) != id(item):
            return self._bind(item, data=False)
        if version != item._version:
            return Ref(ref.shape, ref.sizes, ref.dtype, None, ref.number, stale=True)
        return ref

    def _event(self, name: str, function: Any, args: Any, kwargs: Any, counted: bool) -> Event:
        origin, outermost = self._open[-1], self._events is self.trace.events
        if outermost:
            self._look()
        if origin.is_between_layers:
            origin = dataclasses.replace(origin, place=user_place())
        self._counts.update([(origin.name, name, outermost), "all"])
        if counted:
            self._counts[name] += 1
        if self._counts["all"] > MAX_CALLS:
            raise PortsError(f"The model makes over {MAX_CALLS:,} calls, the limit.")
        key = origin.name, name, outermost, self._counts[origin.name, name, outermost]
        ordinal = (name, self._counts[name]) if counted else None
        args, kwargs = mapped(self._ref, (args, kwargs))
        event = Event(name, function, args, kwargs, origin, key, ordinal)
        if outermost and self._expected:
            steps = self._expected.events[len(self._events) :][:1]
            if [*map(fingerprint, steps)] != [fingerprint(event)]:
                raise Diverged
        self._events.append(event)
        return event

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = call_name(func), kwargs or {}
        if self._gave_items:
            args, kwargs = mapped(tensor_of, (args, kwargs))
        if self._paused or name.startswith(FACTS) or name == "grad":
            return call_plainly(func, args, kwargs)
        if args and id(args[0]) in self._buffers and (name == "data" or func == SET_DATA):
            return self._on_data_of_buffer(func, name, *args)
        if name == "data" and self._is_computed(args[0]):
            name, func = "detach", torch.Tensor.detach  # whose changes in place can be seen
        if name in MEASURES:
            return self._measure(name, func(*args, **kwargs), *args, **kwargs)
        if sampling.is_sampler(func) and not sampling.draws_anew(kwargs):
            name = f"{name} with a seed or a generator of its own"
        elif sampling.is_sampler(func) or (self.training and "dropout" in name):
            self._has_drawn = True

        with our_code():
            counted = self._events is self.trace.events and not self._is_aside
            given = selections.with_lengths(name, args, kwargs, self.guards, self._ref)
            event = self._event(name, func, *given, counted)
        try:
            returned = self._call(event, types, args, kwargs)
        except Exception:
            # Should the model catch this, it has branched on a size without comparing it.
            if event.takes_lengths or any(_is_open(ref.sizes) for ref in event.refs):
                self.guards.require(Condition(UNKNOWN, "==", user_place()))
            raise
        return self._finish(event, args, kwargs, returned)

    def _call(self, event: Event, types: object, args: Any, kwargs: Any) -> Any:
        function = event.function
        spelling = sampling.spelled_out(function, args, kwargs)
        is_open = inspect.isfunction(function) and function is not self._inside  # by `super()`
        if not (spelling or is_open):
            return call_plainly(function, args, kwargs)
        if event.name in WHOLE:
            return call_plainly(function, args, kwargs)
        if "dropout" in event.name:
            # A tensor of its own, since the input may be used again without the dropout.
            return args[0] if kwargs.get("inplace") else args[0].view_as(args[0])
        around = self._inside, self._events
        self._inside, self._events = function, event.inner
        try:
            with self:
                if spelling:
                    returned = spelling()
                else:
                    returned = torch.overrides.redispatch_function(function, types, args, kwargs)
        finally:
            self._inside, self._events = around
        event.inner_results = [self._ref(tensor) for tensor in tensors_in(returned)]
        return returned

    @our_code()
    def _finish(self, event: Event, args: Any, kwargs: Any, returned: Any) -> Any:
        name, given = event.name, event.refs
        takes_values = not name.startswith(ONLY_SHAPED)
        data = "dropout" in name or (takes_values and any(ref.array is None for ref in given))
        draws = any(each.name in sampling.STANDARD for each in walk([event]))
        from_inputs = takes_values and any(r.array is None and r not in self._drawn for r in given)
        data, by_chance = data or draws, (data or draws) and not from_inputs
        sized = event.takes_lengths or (takes_values and any(ref.follows_sizes for ref in given))
        results = tensors_in(args[0] if name == "setitem" else returned)
        if not results and returned is not None:
            if by_chance and self.training:  # which is reported, since the port does not draw it
                return returned
            if data and name in ("bool", "item") and caller() and self.memory.answers is not None:
                if isinstance(returned, bool):
                    return self._answer(event, returned, self.memory.answers)
                return self._item(args[0])
            if data and not self.follows_values:
                _refuse_branch(name, self._open[-1])
            return self._python_value(returned) if sized and not data else returned

        event.results = [self._bind(tensor, data) for tensor in results]
        self._drawn.update(event.results if by_chance else ())
        context = Context(name, self.guards, [ref.shape for ref in event.results], user_place)
        found = selections.sizes_after(event, args, context, self.memory.probes)
        for ref, sizes in zip(event.results, found, strict=True):
            ref.sizes, ref.follows_sizes = sizes, sized or _is_open(sizes)
            if 0 in ref.shape and not _is_open(sizes):  # it has no values that could differ
                ref.array, ref.follows_sizes = np.zeros(ref.shape, ref.dtype), False
            self.trace.formulas.update(size for size in sizes if size.constant is None)
        if name == "getitem":
            self._slices[event.results[0]] = args
        elif given and given[0] in self._slices and _is_in_place(event):
            self._write_back(results[0], *self._slices[given[0]])
        elif name.endswith("_norm"):  # in training these update their statistics
            for tensor in tensors_in((args[1:], kwargs)):
                self._known[id(tensor)] = *self._known[id(tensor)][:2], tensor._version
        return returned

    def _item(self, tensor: torch.Tensor) -> Item:
        self._gave_items = True
        with self, self._aside():
            number = tensor.detach().sum()  # which has no axes, and is no view
        return Item(number, self._aside, lambda: _refuse_python_value("item", self._open[-1]))

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self._is_aside = True
        try:
            yield
        finally:
            self._is_aside = False

    def _answer(self, event: Event, truth: bool, answers: dict[Hashable, bool]) -> bool:
        key = self._questions.setdefault(event.args[0], event.key)  # it may ask twice
        if self.training and key not in answers:  # training is read along a path of inference
            _refuse_python_value(event.name, event.origin)
        outcome = answers.setdefault(key, truth)
        decision = Decision(key, outcome, event.args, event.origin, user_place(), event)
        self.trace.decisions.append(decision)
        return outcome

    def _answer_of_count(
        self, condition: Condition, holds: bool, operands: tuple[object, ...]
    ) -> bool:
        """For `if len(chosen):`, which branches on values as `if mask.any():` does."""
        answers, events = self.memory.answers, self.trace.events
        assert answers is not None
        asked = {decision.key: decision.outcome for decision in self.trace.decisions}
        if condition.negated() in asked:
            return not asked[condition.negated()]
        if self.training and condition not in answers:
            _refuse_python_value("a count", self._open[-1])
        outcome = answers.setdefault(condition, holds)
        decision = Decision(condition, outcome, operands, self._open[-1], user_place(), events[-1])
        self.trace.decisions.append(decision)
        return outcome

    def _compared(self, condition: Condition, outcome: bool, operands: tuple[object, ...]) -> None:
        key, events = frozenset((condition, condition.negated())), self.trace.events
        after = events[-1] if events else None
        decision = Decision(
            key, outcome, operands, self._open[-1], condition.place, after, condition
        )
        self.trace.decisions.append(decision)

    def _python_value(self, value: Any) -> Any:
        """For what Python takes from a tensor that was computed from open sizes."""
        if not caller():
            return value
        if isinstance(value, bool):
            return self.guards.decide(Condition(self.guards.unknown(value), "!="))
        self.guards.fix(self.guards.unknown(0))
        return value

    def _write_back(self, part: torch.Tensor, whole: torch.Tensor, index: Any) -> None:
        """A change in place to `whole[index]` is an assignment to `whole`, if that is a view."""
        alive, ref, version = self._known[id(whole)]
        if whole._version == version + 1:
            self._known[id(whole)] = alive, ref, whole._version
            event = self._event("setitem", None, (whole, index, part), {}, counted=False)
            data = ref.array is None or event.args[2].array is None
            event.results = [self._bind(whole, data, ref)]
            event.results[0].follows_sizes |= event.args[2].follows_sizes
            self._slices[event.args[2]] = whole, index

    @our_code()
    def _measure(self, name: str, result: Any, tensor: torch.Tensor, dim: int | None = None) -> Any:
        ref = self._ref(tensor)
        if name in ("len", "stride"):  # these can give only numbers
            for size in ref.sizes[:1] if name == "len" else ref.sizes[1:]:
                if size.constant is None:
                    ask_for_shadow("len", self.guards)
                    self.guards.fix(size)
            return result
        if not _is_open(ref.sizes):
            return result
        self.memory.gave_symbols = self.memory.gave_symbols or bool(caller())
        lengths: list[Any] = [
            Length(self.guards, size, ref, axis) if size.constant is None else size.constant
            for axis, size in enumerate(ref.sizes)
        ]
        if name in ("numel", "nelement"):
            return math.prod(lengths)
        return torch.Size(lengths) if dim is None else lengths[dim]


def _is_in_place(event: Event) -> bool:
    return event.name == "setitem" or event.function.__name__ == f"{event.name}_"


def _is_open(sizes: Sizes) -> bool:
    return any(size.constant is None for size in sizes)


def _refuse_branch(name: str, origin: Origin) -> None:
    # PyTorch's own modules look at a mask only to choose between kernels that agree.
    if caller() or "Transformer" not in origin.kind:
        _refuse_python_value(name, origin)


def _refuse_python_value(name: str, origin: Origin) -> NoReturn:
    raise PortsError(
        f"{user_place()}: {origin.name} takes a Python value from a tensor ({name}), so what "
        "it does depends on the values in that tensor. A port cannot follow that.",
        "A port can follow `if tensor:`, and arithmetic and comparisons with `tensor.item()`, "
        "in a model that keeps no state. For anything else, give that module a port with "
        "ports.register.",
    )


def _refuse_sharing(names: tuple[str, str] | None) -> None:
    """A change in place would reach both in some call, which no trace shows."""
    if names:
        raise PortsError(
            f"{' and '.join(names)} share memory, in a model that changes its state in place. "
            "A port cannot follow that.",
            "Give each a tensor of its own, with `clone()`.",
        )

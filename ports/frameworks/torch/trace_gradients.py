"""Tracing what a module says about gradients: its `autograd.Function`s, hooks and `no_grad` blocks.

No trace computes a gradient. A backward function is traced on a made-up one.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from ports.errors import ModelError, PortsError, users_code
from ports.frameworks.interception import intercepted
from ports.frameworks.slots import AssignedGlobals, ClassAttributes
from ports.frameworks.torch.autograd_functions import Forward, forwards_intercepted
from ports.frameworks.torch.calls import call_name
from ports.frameworks.torch.events import Backward, Event, Hook, Ref, Trace
from ports.frameworks.torch.guards import caller
from ports.frameworks.torch.trace import Tracer
from ports.graph.core import Origin

GRADIENT_MODES = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled)


class Context(FunctionCtx):
    """As in training, where every tensor needs its gradient."""

    def __init__(self, args: tuple[object, ...]) -> None:
        self.to_save, self.non_differentiable = (), ()
        self.needs_input_grad = tuple(map(_is_float, args))

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


class GradientTracer(Tracer):
    def run(self, *args: Any, **kwargs: Any) -> Trace:
        self._modes = [True]  # whether gradients would be on, in each block that is open
        # Inside a Function, the mode around it: its own blocks make no difference.
        self._around_function: bool | None = None
        self.trace.trace_hook = self._trace_hook
        with ExitStack() as stack:
            stack.enter_context(forwards_intercepted(self._on_forward, self._is_followed))
            for mode in GRADIENT_MODES:
                stack.enter_context(intercepted(mode.__enter__, self._enter_mode))
                stack.enter_context(intercepted(mode.__exit__, self._leave_mode))
            return super().run(*args, **kwargs)

    def _enter_mode(self, enter: Callable[..., None], mode: Any) -> None:
        enter(mode)
        is_on = getattr(mode, "mode", isinstance(mode, torch.enable_grad))
        self._modes.append(is_on if self._is_listening() else self._modes[-1])

    def _leave_mode(self, leave: Callable[..., None], *args: Any) -> None:
        self._modes.pop()
        leave(*args)

    def _is_listening(self) -> bool:
        return self in torch.overrides._get_current_function_mode_stack() and not self._paused

    def _event(self, *args: Any, **kwargs: Any) -> Event:
        event = super()._event(*args, **kwargs)
        around = self._around_function
        event.has_gradient = self._modes[-1] if around is None else around
        return event

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.training and not self._paused and self._modes[-1] and caller():
            name = call_name(func)
            if name == "requires_grad" and func.__name__ == "__get__":
                return func(*args) or self._is_computed(args[0])
            if name == "register_hook" and self._is_computed(args[0]):
                return self._keep_hook(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def _keep_hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
        ref = self._ref(tensor)
        for event in self.trace.events:
            if ref in event.results:
                self.trace.hooks.append(Hook(event.key, event.results.index(ref), hook))
        return torch.zeros((), requires_grad=True).register_hook(hook)  # a handle to remove

    @contextmanager
    def _uncounted(self) -> Iterator[list[Event]]:
        """For calls that the forward pass does not make. They are kept apart, and not counted."""
        around, self._events = self._events, []
        try:
            yield self._events
        finally:
            self._events = around

    @contextmanager
    def _one_path(self) -> Iterator[None]:
        """A backward function may not ask about a tensor's values."""
        answers, self.memory.answers = self.memory.answers, None
        try:
            yield
        finally:
            self.memory.answers = answers

    def _is_followed(self) -> bool:
        is_outermost = self._events is self.trace.events and self._around_function is None
        return is_outermost and self._is_listening()

    def _on_forward(self, kind: Any, forward: Forward, args: tuple[object, ...]) -> Any:
        context, inputs = Context(args), [*map(self._identify, args)]
        self._around_function = self._modes[-1]
        try:
            returned = forward(context, *args)
            if kind.__module__.startswith("torch."):  # as for a checkpoint, with the true gradient
                return returned
            return self._with_backward(kind, context, inputs, returned)
        finally:
            self._around_function = None

    def _with_backward(self, kind: Any, context: Context, inputs: list[Any], returned: Any) -> Any:
        outputs = returned if isinstance(returned, tuple) else (returned,)
        without = {id(tensor) for tensor in context.non_differentiable}
        places = [p for p, y in enumerate(outputs) if _is_float(y) and id(y) not in without]
        if len(places) != 1 or not self._modes[-1]:
            if places and self._modes[-1] and self._events:
                self._events[-1].has_unread_backward = True
            return returned
        with self._uncounted() as events:
            result = outputs[places[0]].clone()  # which may be an input, with its own gradient
        self._events += events

        def backward(upstream: torch.Tensor) -> Any:
            given = [torch.zeros_like(y) if torch.is_tensor(y) else None for y in outputs]
            given[places[0]] = upstream
            shared = ClassAttributes(kind), AssignedGlobals(kind.backward)
            before = [*map(_numbers, shared)]
            gradients = kind.backward(context, *given)
            if [*map(_numbers, shared)] != before:
                raise ValueError("it counts its calls, and may follow a schedule")
            return gradients

        if traced := self._backward(self._ref(result), inputs, backward):
            events[-1].backwards.append(traced)
        events[-1].has_unread_backward = not traced
        results = [result if place in places else y for place, y in enumerate(outputs)]
        return tuple(results) if isinstance(returned, tuple) else result

    def _trace_hook(self, origin: Origin, ref: Ref, hook: Callable[..., Any]) -> Backward | None:
        """After the run. The hook was made in another, whose tensors this one knows nothing of."""

        def backward(upstream: torch.Tensor) -> Any:
            if (gradient := hook(upstream)) is None:
                raise ValueError("it only looks at the gradient")
            return gradient

        self._open.append(origin)
        with torch.no_grad(), self:
            traced = self._backward(ref, [ref], backward)
        self._open.pop()
        if not traced:
            return None
        own = {traced.upstream, *(result for event in traced.events for result in event.results)}
        used = {*traced.gradients, *(given for event in traced.events for given in event.refs)}
        return traced if used <= own else None

    def _backward(
        self, result: Ref, inputs: list[Any], function: Callable[[torch.Tensor], Any]
    ) -> Backward | None:
        """None if it cannot be followed."""
        self._paused = True
        upstream = torch.ones(result.shape, dtype=getattr(torch, result.dtype))
        given, self._paused = self._bind(upstream, data=True, like=result), False
        with suppress(ModelError, PortsError), self._uncounted() as events, self._one_path():
            with users_code():
                returned = function(upstream)
            backward = Backward(result, given, events)
            gradients = returned if isinstance(returned, tuple | list) else (returned,)
            for ref, gradient in zip(inputs, gradients, strict=False):
                if isinstance(ref, Ref) and ref.array is None and _is_float(gradient):
                    backward.inputs.append(ref)
                    backward.gradients.append(self._ref(gradient))
            pairs = zip(backward.inputs, backward.gradients, strict=True)
            return backward if all(x.shape == gradient.shape for x, gradient in pairs) else None
        return None


def _numbers(names: Mapping[str, object]) -> dict[str, object]:
    return {name: item for name, item in names.items() if type(item) in (int, float)}


def _is_float(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point()


def add_hooks(training: Trace, trace: Trace) -> None:
    """Give a trace of inference the hooks that its tensors got in training."""
    events = {event.key: event for event in trace.events} if training.hooks else {}
    # Of a tensor's hooks the first runs first, so the port applies it last.
    for hook in reversed(training.hooks):
        event = events.get(hook.key)
        if not (event and trace.trace_hook and hook.place < len(event.results)):
            continue
        if backward := trace.trace_hook(event.origin, event.results[hook.place], hook.function):
            event.backwards.append(backward)
        else:
            event.has_unread_backward = True

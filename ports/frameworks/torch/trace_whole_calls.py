"""Tracing the calls whose insides are not read: registered ones, and those on packed sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ports.errors import PortsError, our_code
from ports.frameworks.torch.calls import call_name
from ports.frameworks.torch.events import Trace
from ports.frameworks.torch.guards import caller
from ports.frameworks.torch.packing import Listed, packing_intercepted, padded_of
from ports.frameworks.torch.registered import registered_intercepted
from ports.frameworks.torch.steady import RECURRENT
from ports.frameworks.torch.trace_gradients import GradientTracer
from ports.ops.custom import REGISTERED, Registration
from ports.ops.registered import WholeCall


class WholeCallTracer(GradientTracer):
    """A real run does not count the calls inside these either: see `Listener.over_whole_calls`."""

    def run(self, *args: Any, **kwargs: Any) -> Trace:
        self._in_registered = False
        with (
            packing_intercepted(self._on_packing),
            registered_intercepted(self.model, self._on_registered),
        ):
            try:
                return super().run(*args, **kwargs)
            except PortsError as error:
                error.origin = self._open[-1]
                raise

    def _on_packing(
        self, stand_in: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_listening():
            return original(*args, **kwargs)
        with self._uncounted() as events:
            returned = stand_in(*args, **kwargs)
        for event in events:
            if event.name in RECURRENT:
                event.kwargs["mask"] = self._ref(padded_of(args[1]).mask)
        self._events += events
        return returned

    def _is_for_packing(self, tensor: torch.Tensor) -> bool:
        """Whether it may be the lengths, in a function that goes on to pack by them."""
        frame = None if self._paused else caller()
        if not frame or "pack_padded_sequence" not in frame.f_code.co_names:
            return False
        ref = self._ref(tensor)
        return len(ref.shape) == 1 and "int" in ref.dtype and ref.array is None

    def _enter(self, *args: Any) -> None:
        if not self._in_registered:
            super()._enter(*args)

    def _leave(self, *args: Any) -> Any:
        return None if self._in_registered else super()._leave(*args)

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if call_name(func) in ("tolist", "numpy") and self._is_for_packing(args[0]):
            return Listed(args[0])
        registration = REGISTERED.get(call_name(func))
        if self._paused or not (registration and registration.source is func):
            return super().__torch_function__(func, types, args, kwargs)
        if self._events is self.trace.events:
            self._counts[call_name(func)] += 1
        return self._as_one_event(registration, None, func, args, kwargs or {})

    def _on_registered(
        self,
        registration: Registration,
        module: nn.Module | None,
        run: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._is_listening():
            return run(*args, **kwargs)
        origin = self._open[-1]
        if module is not None and origin.layer and origin.is_scope:
            self._open[-1] = origin.scopes[-1]  # it is a layer, with no code to port
        return self._as_one_event(registration, module, run, args, kwargs)

    def _as_one_event(
        self,
        registration: Registration,
        module: nn.Module | None,
        run: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        def function(whole: WholeCall, args: Any, kwargs: Any, weights: Any) -> Any:
            return run(*args, **kwargs)

        self._paused = self._in_registered = True
        try:
            whole, weights = WholeCall(registration.port, run), {}
            if module is not None:
                whole.settings, weights = registration.settings(module), _weights(module)
            with our_code():
                event = self._event(
                    "registered", function, (whole, args, kwargs, weights), {}, False
                )
            returned = super().__torch_function__(run, (), args, kwargs)  # with plain sizes
            return self._finish(event, args, kwargs, returned)
        finally:
            self._paused = self._in_registered = False


def _weights(module: nn.Module) -> dict[str, Any]:
    """In the order of a Keras layer's own: first those that train."""
    tensors = module.state_dict(keep_vars=True).items()
    floats = [(name, tensor) for name, tensor in tensors if tensor.is_floating_point()]
    return dict(sorted(floats, key=lambda pair: not pair[1].requires_grad))

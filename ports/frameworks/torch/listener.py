"""Standing between a running PyTorch model and each function that it calls."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import our_code
from ports.frameworks.rounding import Rounding, rounds, saturates
from ports.frameworks.source import OnLayer
from ports.frameworks.structures import flatten
from ports.frameworks.torch.calls import call_name, tensors_in
from ports.frameworks.torch.packing import packing_intercepted
from ports.frameworks.torch.registered import registered_intercepted
from ports.frameworks.torch.ties import call_settled

IN_PLACE = re.compile(r".*[^_]_|__i(add|sub|mul|truediv|div|pow)__")
UNFILLED = ("empty", "empty_like", "new_empty")


class Listener(torch.overrides.TorchFunctionMode):
    """A layer's key is its function, and which call of that it is. Fused paths are off."""

    def __init__(self, on_layer: OnLayer | None, rounding: Rounding | None) -> None:
        super().__init__()
        self.on_layer, self.rounding, self.counts = on_layer, rounding, Counter[str]()

    @contextmanager
    def over_whole_calls(self, model: nn.Module) -> Iterator[None]:
        """The tracer does not look into these, so the calls that they make get no keys."""
        with (
            packing_intercepted(lambda stand_in, *a, **k: self._uncounted(*a, **k)),
            registered_intercepted(
                model, lambda port, module, /, *a, **k: self._uncounted(*a, **k)
            ),
        ):
            yield

    def _uncounted(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        around = self.on_layer, self.counts
        self.on_layer, self.counts = None, Counter()
        try:
            return run(*args, **kwargs)
        finally:
            self.on_layer, self.counts = around

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = call_name(func), kwargs or {}
        self.counts[name] += 1
        if self.rounding and rounds(name):
            with our_code():
                args = _rounded(self.rounding, func, args, kwargs)
        returned = call_settled(func, args, kwargs)
        with our_code():
            results = [_plain(tensor) for tensor in tensors_in(returned)]
            if name in UNFILLED:  # whose values are zeros in a port
                results[0].zero_()
            if self.rounding and saturates(name):
                for result in filter(_is_float32, results):
                    _overwrite(result, self.rounding.after(result.numpy()))
            if self.on_layer and results:
                given = self.on_layer((name, self.counts[name]), results)
                for result, array in zip(results, given or (), strict=False):
                    if array is not None:
                        _overwrite(result, array)
        return returned


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """One that NumPy can read. PyTorch only marks a conjugate as such, and its imaginary part."""
    return tensor.detach().resolve_conj().resolve_neg()


def _is_float32(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype == torch.float32 and not item.is_sparse


def _rounded(rounding: Rounding, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments, with other last bits in the data."""
    has_weights = any(isinstance(item, nn.Parameter) for item in flatten((args, kwargs)))
    in_place = kwargs.get("inplace") or IN_PLACE.fullmatch(func.__name__)
    changed = list(args)
    for place, item in enumerate(args):
        if _is_float32(item) and not isinstance(item, nn.Parameter):
            array = rounding.before(call_name(func), item.numpy(force=True), has_weights)
            if call_name(func) == "binary_cross_entropy" and place < 2:
                array = np.asarray(array.clip(0, 1))  # it raises on anything but probabilities
            if not (in_place and place == 0):
                changed[place] = torch.empty_like(item)
            _overwrite(changed[place], array)
    return changed


def _overwrite(tensor: torch.Tensor, array: np.ndarray) -> None:
    """In place, so that views of it follow. An expanded tensor follows the one that it repeats."""
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if not repeats:
        np.copyto(tensor.detach().numpy(), array)

"""Rehearsing a PyTorch model: the source, or in the worker its written port."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.errors import explained, users_code
from ports.frameworks import rehearsal
from ports.frameworks.loaded import LoadedPort
from ports.frameworks.rehearsal import Arrays, Cotangents, Journal, Pass, Tensors
from ports.frameworks.rounding import Rounding
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.journal import journalled
from ports.frameworks.torch.listener import Listener
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.slots import as_argument, as_array, state_of, without_text
from ports.frameworks.torch.steady import Steady, steady
from ports.graph.text import is_text


class Rehearsal(rehearsal.Rehearsal):
    def __init__(
        self, model: nn.Module, invoke: Callable[[nn.Module, list[torch.Tensor]], object]
    ) -> None:
        self.model, self.invoke = copy_sharing_parameters(model), invoke
        with explained(f"{type(model).__name__}.eval() fails"):
            self.model.eval()  # once, since a model may reset its state there
        self.root = type(model).__name__
        self.state = state_of({name or self.root: m for name, m in self.model.named_modules()})
        self.buffers = dict(self.model.named_buffers(remove_duplicate=False))
        self.tensors = dict(self.model.named_parameters(remove_duplicate=False)) | self.buffers

    def call(self, arrays: Arrays, training: bool, journal: Journal | None = None) -> Arrays:
        # With gradients, a journal can tell where the model itself turns them off.
        with torch.set_grad_enabled(training and journal is not None):
            return [*map(_copied, self._forward(_leaves(arrays), training, journal))]

    def _forward(
        self, inputs: list[Any], training: bool, journal: Journal | None
    ) -> list[torch.Tensor]:
        for buffer in self.buffers.values():
            if buffer.grad_fn:  # an earlier call, which is undone, updated it in place
                buffer.detach_()
        tensors = [x.copy() if is_text(x) else x.clone() for x in inputs]  # it may change them
        listening = journalled(self.model, journal) if journal else nullcontext()
        mode = steady(self.model, keeping=True) if training else Steady(None, keeping=True)
        with mode, listening, users_code():
            return tensors_in(without_text(self.invoke(self.model, tensors)))

    def _buffers_now(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A call may have put other tensors under their names."""
        return self.model.named_buffers(remove_duplicate=False)

    def held(self) -> Tensors:
        return {name: _copied(buffer) for name, buffer in self._buffers_now()}

    def _hold(self, values: Tensors) -> None:
        for name, array in values.items():
            path, _, attribute = name.rpartition(".")
            self.model.get_submodule(path)._buffers[attribute] = torch.tensor(array)

    def _own_resets(self, names: tuple[str, ...] | None) -> Iterator[Callable[[], object]]:
        for name in ("",) if names is None else names:
            parts = name.split(".")
            around = (self.model.get_submodule(".".join(parts[:n])) for n in range(len(parts)))
            yield from itertools.islice(filter(None, map(rehearsal.reset_method, around)), 1)

    def _rounding(self, rounding: Rounding) -> Listener:
        return Listener(None, rounding)

    def _differentiate(self, arrays: Arrays, cotangents: Cotangents, found: Pass) -> None:
        inputs = _leaves(arrays)
        outputs = self._forward(inputs, True, None)
        found.outputs = [*map(_copied, outputs)]
        found.statistics = self.held()
        found.attached = [name for name, buffer in self._buffers_now() if buffer.grad_fn]
        if not (seeds := rehearsal.seeds(outputs, cotangents)):
            return
        try:
            self._backpropagate([(y, given) for y, given in seeds if y.requires_grad])
            found.gradients = _gradients(dict(self.model.named_parameters(remove_duplicate=False)))
            found.input_gradients = _gradients(dict(enumerate(inputs)))
        finally:
            self.model.zero_grad()

    def _backpropagate(self, seeds: list[tuple[torch.Tensor, np.ndarray]]) -> None:
        """Steady too, since a checkpointed block runs anew. A plain call would turn that off."""
        if not seeds:
            return
        with steady(self.model, keeping=True), users_code():
            # As scalars, since `backward` imports all of sympy when it is handed gradients.
            losses = [(y.to_dense() * torch.tensor(given)).sum() for y, given in seeds]
            backward = torch.autograd.backward
            torch.overrides.redispatch_function(backward, (torch.Tensor,), (losses,), {})


def _leaves(arrays: Arrays) -> list[Any]:
    # Contiguous, since PyTorch can crash going back through a narrow convolution otherwise.
    arguments = [as_argument(x.copy("C")) for x in arrays]
    return [x if is_text(x) else x.requires_grad_(x.is_floating_point()) for x in arguments]


def _copied(tensor: torch.Tensor) -> np.ndarray:
    return as_array(tensor.to_dense()).copy()


def _gradients(tensors: dict[Any, torch.Tensor]) -> dict[Any, np.ndarray]:
    return {
        key: as_array(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense())
        for key, tensor in tensors.items()
        if not is_text(tensor) and tensor.requires_grad
    }


def _is_custom(module: nn.Module) -> bool:
    is_stock = type(module).__module__.startswith("torch.nn.modules.")
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    has_functions = any(
        callable(item) and not getattr(item, "__module__", "").startswith("torch")
        for item in vars(module).values()
    )
    return bool(has_hooks) or has_functions or not is_stock


def has_own_code(source: Source) -> bool:
    return any(map(_is_custom, source.model.modules()))


def of_source(source: Source) -> Rehearsal:
    return Rehearsal(source.model, source.call)


def of_port(port: LoadedPort) -> Rehearsal:
    return Rehearsal(port.model, lambda model, xs: model(*xs))

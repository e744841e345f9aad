"""A model of `transformers`, or one with such a body, called as its users call it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ports.frameworks.rounding import Rounding
from ports.frameworks.source import InputSpecs, OnLayer
from ports.frameworks.torch import run
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.huggingface import caching, is_pretrained, pretrained_parts
from ports.frameworks.torch.huggingface.stand_ins import standing_in
from ports.graph.decoding import Decoding

CPU_ATTENTION = ("eager", "sdpa")


class Source(run.Source):
    def __init__(self, model: nn.Module, given: InputSpecs) -> None:
        super().__init__(model, given)
        self.decoding: Decoding | None = None
        self._is_traced = False
        for part in pretrained_parts(self.model):  # of our copy
            part.config.use_cache = False  # a cache is no output, and `generate` has its own
            if part.config._attn_implementation not in CPU_ATTENTION:
                part.set_attn_implementation("sdpa" if part._supports_sdpa else "eager")

    def _is_called_with_a_dict(self) -> bool:
        return is_pretrained(self.original)

    @contextmanager
    def as_traced(self) -> Iterator[None]:
        before, self._is_traced = self._is_traced, True
        try:
            with standing_in(self.model):
                yield
        finally:
            self._is_traced = before

    def find_decoding(self) -> Decoding | None:
        names = self.input_naming.names
        return caching.decoding_of(self.model, names) if self.takes_a_dict else None

    def generated(self, inputs: dict[str, np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        assert self.decoding
        model = copy_sharing_parameters(self.model).eval()
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        return caching.generated(model, tensors, self.decoding, count)

    def call(self, model: nn.Module, tensors: list[torch.Tensor]) -> Any:
        with torch._C.DisableTorchFunction():  # this is no step of the model's
            for value, tensor in zip(self.inputs, tensors, strict=True):
                like = tensor if value.length_of is None else tensors[value.length_of]
                if value.length_of is not None and tensor.shape[1] != like.shape[1]:
                    raise ValueError(f"{value.name} has another length than the input it goes with")
        if self.decoding and self._is_traced:
            inputs = dict(zip(self.input_naming.names, tensors, strict=True))
            outputs = model(**caching.with_cache(model, inputs))
        else:
            outputs = super().call(model, tensors)
        if not (self.takes_a_dict and isinstance(outputs, dict)):
            return outputs
        return dict(_named_tensors(outputs))

    def run(
        self,
        arrays: list[np.ndarray],
        on_layer: OnLayer | None = None,
        rounding: Rounding | None = None,
    ) -> list[np.ndarray]:
        """Its layers are known by the calls of a trace, and its outputs are the library's own."""
        if on_layer:
            with self.as_traced():
                super().run(arrays, on_layer, rounding)
        return super().run(arrays, None, rounding)


def _named_tensors(item: object, name: str = "") -> list[tuple[str, torch.Tensor]]:
    """`hidden_states` becomes `hidden_states_0` and so on, since a port's outputs are flat."""
    if isinstance(item, dict | list | tuple):
        parts = item.items() if isinstance(item, dict) else enumerate(item)
        prefix = f"{name}_" if name else ""
        return [pair for key, part in parts for pair in _named_tensors(part, f"{prefix}{key}")]
    return [(name, item)] if isinstance(item, torch.Tensor) else []

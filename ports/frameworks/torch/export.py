"""Any PyTorch model as ONNX, through `torch.onnx`."""

import io
import operator
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from ports.errors import PortsError
from ports.frameworks.onnx import Exporter, Names
from ports.frameworks.onnx_checks import with_checks
from ports.frameworks.torch import export_ops
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.guards import DISPATCH, LIBRARIES
from ports.frameworks.torch.run import Source
from ports.graph.core import Graph, Value
from ports.graph.signature import FIX_THE_SIZE


class Flat(nn.Module):
    """Tensors in, and a tuple of tensors out."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.model, self.call = copy_sharing_parameters(source.model), source.call
        self.as_traced = source.as_traced

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with self.as_traced(), export_ops.ExactOps():
            return tuple(tensors_in(self.call(self.model, list(tensors))))


@contextmanager
def _constants_taken() -> Iterator[list[str]]:
    """The lines of the model at which the tracer took a tensor or a size for a constant."""
    taken: list[str] = []

    def note(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object
    ) -> None:
        if filename == export_ops.__file__:  # `ExactOps` only passed the call on
            stack = traceback.extract_stack()[::-1]
            outer = stack[[frame.filename for frame in stack].index(filename) :]
            caller = next(frame for frame in outer if not frame.filename.startswith(DISPATCH))
            filename, lineno = caller.filename, caller.lineno or 0
        if category is torch.jit.TracerWarning and not filename.startswith(LIBRARIES):
            taken.append(f"{filename}:{lineno}: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        yield taken


def _axis_name(name: str, value: Value, axis: int) -> str:
    if axis:
        return f"{name}_{axis}"
    return f"rows_{value.rows_of}" if value.rows_of else "batch"


def exporters(
    source: Source, graph: Graph, names: Names, example: list[np.ndarray], opset: int
) -> Iterator[Exporter]:
    """The tracing exporter is far quicker, and keeps an RNN's length open. Dynamo reads more."""
    signature = graph.signature
    if signature.unfollowed and not signature.only_computes:
        raise PortsError(signature.unfollowed, FIX_THE_SIZE)
    if not signature.admits([array.shape for array in example]):
        example = [*map(np.resize, example, signature.traced_at)]
    model, tensors = Flat(source).eval(), tuple(map(torch.tensor, example))
    axes = [
        {axis: _axis_name(name, value, axis) for axis, n in enumerate(value.shape) if not n}
        for name, value in zip(names.inputs, source.inputs, strict=True)
    ]
    options: dict[str, Any] = {"input_names": names.inputs, "output_names": names.outputs}
    options |= {"opset_version": opset, "verbose": False}

    def by_tracing() -> onnx.ModelProto:
        file: Any = io.BytesIO()
        with _constants_taken() as taken:
            open_axes = dict(zip(names.inputs, axes, strict=True))
            try:
                torch.onnx.export(
                    model, tensors, file, dynamo=False, dynamic_axes=open_axes, **options
                )
            except Exception:
                if not taken:  # which says more, and has the user's line
                    raise
        if taken:
            raise ValueError(taken[0])
        return with_checks(onnx.load_from_string(file.getvalue()), signature, names)

    def by_dynamo() -> onnx.ModelProto:
        table: dict[Any, Any] = {operator.floordiv: export_ops.floor_divide_sizes}
        program = torch.onnx.export(
            model, tensors, dynamic_shapes=(tuple(axes),), custom_translation_table=table, **options
        )
        assert program is not None
        return with_checks(program.model_proto, signature, names)

    yield by_tracing
    if not signature.unfollowed:  # dynamo would assume what it needs of such a size, and not say
        yield by_dynamo

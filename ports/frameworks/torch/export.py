"""Any PyTorch model as ONNX, through `torch.onnx`."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from ports.errors import PortsError
from ports.frameworks.onnx import Exporter, Names
from ports.frameworks.onnx_checks import with_checks
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.guards import LIBRARIES
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.trace import tensors_in
from ports.graph.core import Graph
from ports.graph.signature import FIX_THE_SIZE


class Flat(nn.Module):
    """Tensors in, and a tuple of tensors out."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.model, self.call = copy_sharing_parameters(source.model), source.call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensors_in(self.call(self.model, list(tensors))))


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
        {axis: f"{name}_{axis}" if axis else "batch" for axis, n in enumerate(value.shape) if not n}
        for name, value in zip(names.inputs, source.inputs, strict=True)
    ]
    options: dict[str, Any] = {"input_names": names.inputs, "output_names": names.outputs}
    options |= {"opset_version": opset, "verbose": False}

    def by_tracing() -> onnx.ModelProto:
        file: Any = io.BytesIO()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            open_axes = dict(zip(names.inputs, axes, strict=True))
            torch.onnx.export(model, tensors, file, dynamo=False, dynamic_axes=open_axes, **options)
        for warning in caught:  # it took a tensor or a size for a constant
            if warning.category is torch.jit.TracerWarning and not warning.filename.startswith(
                LIBRARIES
            ):
                raise ValueError(f"{warning.filename}:{warning.lineno}: {warning.message}")
        return with_checks(onnx.load_from_string(file.getvalue()), signature, names)

    def by_dynamo() -> onnx.ModelProto:
        program = torch.onnx.export(model, tensors, dynamic_shapes=(tuple(axes),), **options)
        assert program is not None
        return with_checks(program.model_proto, signature, names)

    yield by_tracing
    if not signature.unfollowed:  # dynamo would assume what it needs of such a size, and not say
        yield by_dynamo

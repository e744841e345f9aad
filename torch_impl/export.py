"""ONNX, through `torch.onnx`."""

import copy

import onnx
import torch
from torch import nn


def to_onnx(model: nn.Module, image_shape: tuple[int, ...], opset: int = 18) -> onnx.ModelProto:
    """`model` for any batch size, from "images" of (channels, height, width) to "logits"."""
    model = copy.deepcopy(model).cpu().eval()  # in training mode, dropout would be exported live
    example = torch.zeros(2, *image_shape)  # an example of size 1 would fix the batch at 1
    program = torch.onnx.export(
        model,
        (example,),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        opset_version=opset,
        verbose=False,
    )
    assert program is not None
    return program.model_proto

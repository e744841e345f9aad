"""Checking a Keras port against PyTorch without the converter's help."""

import keras
import numpy as np
import torch
from torch import nn

from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_torch.porting import convert, noise


class Net(nn.Module):
    """`function(net, *inputs)` as a module that has these parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomize(model, seed=0):
    """No zero biases, unit scales or unit variances, behind which a mistake could hide."""
    random = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var") or (name.endswith("weight") and tensor.dim() == 1):
            tensor.uniform_(0.5, 1.5, generator=random)
        elif name.endswith("running_mean") or name in dict(model.named_parameters()):
            tensor.normal_(
                0, max(tensor[0].numel(), 4) ** -0.5 if tensor.dim() else 1, generator=random
            )
    return model


def keras_inputs(ported, arrays):
    pairs = zip(arrays, ported.report.inputs, strict=True)
    given = [np.transpose(array, np.argsort(end.axes)) for array, end in pairs]
    return given if given[1:] else given[0]


def leaves(outputs):
    return list(outputs.values()) if isinstance(outputs, dict) else keras.tree.flatten(outputs)


def assert_agrees(model, ported, *arrays):
    expected = leaves(model.eval()(*map(torch.tensor, arrays)))
    outputs = leaves(ported.model(keras_inputs(ported, arrays)))
    for ours, theirs, end in zip(outputs, expected, ported.report.outputs, strict=True):
        assert_close(np.transpose(ours, end.axes), theirs.detach(), tolerances.OUTPUTS, end.name)


def trainable(model):
    if isinstance(model, nn.Module):
        return sum(p.numel() for p in model.parameters() if p.requires_grad)
    return sum(np.prod(weight.shape) for weight in model.trainable_weights)


def check(model, *shapes, arrays=None, **options):
    """Port a module for inputs of these shapes, and compare on inputs that were not verified."""
    specs = [",".join(str(size or "?") for size in shape) for shape in shapes]
    if arrays:
        specs = [f"{spec}:{array.dtype}" for spec, array in zip(specs, arrays, strict=True)]
    ported = convert(randomize(model), input_shape=specs, **options)
    arrays = arrays or [
        noise(4, *(size or 14 + 2 * axis for axis, size in enumerate(shape)), seed=seed)
        for seed, shape in enumerate(shapes)
    ]
    assert_agrees(model, ported, *arrays)
    causes = {finding.cause for finding in ported.report.findings}
    if not causes & {"merged_biases", "unused_weights"}:
        assert trainable(ported.model) == trainable(model)
    return ported

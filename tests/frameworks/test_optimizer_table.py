"""The table of optimizers says what the real classes do."""

import inspect

import keras
import pytest
import torch

from keras_ref.compat import optimizers as keras_compat
from ports.graph.optimizers import SPECS

IN_BOTH = [kind for kind, spec in SPECS.items() if spec.torch_classes]


@pytest.mark.parametrize("kind", IN_BOTH)
def test_a_setting_that_ports_leave_out_has_that_default_in_every_class(kind):
    spec = SPECS[kind]
    in_torch = getattr(torch.optim, spec.torch_classes[0])([torch.zeros(1)]).defaults
    defaults = spec.from_torch(in_torch)
    in_compat = inspect.signature(getattr(keras_compat, f"Torch{kind}")).parameters
    in_keras = inspect.signature(getattr(keras.optimizers, kind)).parameters
    assert list(defaults) == [setting.name for setting in spec.settings]
    for setting in spec.settings:
        if setting.default is not None:
            assert defaults[setting.name] == in_compat[setting.name].default == setting.default
            assert setting.name not in in_keras or in_keras[setting.name].default == setting.default


@pytest.mark.parametrize("kind", IN_BOTH)
def test_the_slots_are_all_that_pytorch_keeps(kind):
    spec, weight = SPECS[kind], torch.ones(3, requires_grad=True)
    needed = {slot.needs.torch_name: True for slot in spec.slots if slot.needs}
    optimizer = getattr(torch.optim, spec.torch_classes[0])([weight], **needed)
    weight.sum().backward()
    optimizer.step()
    kept = {name for name, tensor in optimizer.state[weight].items() if tensor.dim()}
    assert kept == {slot.name for slot in spec.slots}

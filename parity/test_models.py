"""The twins are the same function."""

import keras
import numpy as np
import pytest
import torch

import keras_ref.models
import torch_impl.models
from parity.pairs import VARIANTS, assert_layers_agree, config_of, noise, twins
from ports.runs import randomness

# Worked out by hand from each model's description, for ten classes.
PARAMETERS = {"mnist_cnn": 21_840, "simple_cnn": 206_922, "lenet": 62_006, "cifar_cnn": 62_006}
OUTPUT_SHAPES = {
    "mnist_cnn": {"conv1": (24, 24, 10), "conv2": (8, 8, 20), "flatten": (320,), "fc1": (50,)},
    "simple_cnn": {"conv1": (28, 28, 16), "conv2": (14, 14, 32), "flatten": (1568,), "fc1": (128,)},
    "lenet": {"conv1": (28, 28, 6), "conv2": (10, 10, 16), "flatten": (400,), "fc2": (84,)},
    "cifar_cnn": {"conv1": (28, 28, 6), "conv2": (10, 10, 16), "flatten": (400,), "fc2": (84,)},
}


def test_shapes_and_parameter_counts(model):
    keras_model, torch_model = keras_ref.models.MODELS[model](), torch_impl.models.MODELS[model]()
    assert keras_model.count_params() == PARAMETERS[model]
    assert sum(p.numel() for p in torch_model.parameters()) == PARAMETERS[model]

    shapes = {}
    for name, module in torch_model.named_children():
        module.register_forward_hook(lambda _, __, y, name=name: shapes.update({name: y.shape}))
    height, width, channels = config_of(model).preprocessing.shape
    assert torch_model(torch.zeros(2, channels, height, width)).shape == (2, 10)
    for name, expected in OUTPUT_SHAPES[model].items():
        assert keras_model.get_layer(name).output.shape[1:] == expected
        assert (*shapes[name][2:], shapes[name][1]) == expected


def test_recipes_build_the_models_defaults(model):
    assert twins(model)[0].model.count_params() == PARAMETERS[model]


def test_dropout_rates(model):
    keras_side, torch_side = twins(model)
    layers, modules = keras_side.model.layers, torch_side.model.named_children()
    expected = {"dropout1": 0.5, "dropout2": 0.5} if model == "mnist_cnn" else {}
    assert {x.name: x.rate for x in layers if isinstance(x, keras.layers.Dropout)} == expected
    assert {name: x.p for name, x in modules if isinstance(x, torch.nn.Dropout)} == expected


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("direction", ["to_torch", "to_keras"])
def test_carried_weights_agree_at_each_layer(model, variant, direction):
    keras_side, torch_side = twins(model, classes=7, **VARIANTS[variant])
    random = np.random.default_rng(2)
    # Fill the source through its own framework, so that only one direction is under test.
    if direction == "to_torch":
        shapes = [weight.shape for weight in keras_side.model.weights]
        keras_side.model.set_weights([random.normal(0, 0.1, shape) for shape in shapes])
        torch_side.set_weights(keras_side.weights())
    else:
        for parameter in torch_side.model.parameters():
            parameter.data.copy_(torch.from_numpy(random.normal(0, 0.1, parameter.shape)))
        keras_side.set_weights(torch_side.weights())
    inputs = keras_side.setup.preprocessing.scale(noise(keras_side, 5).pixels)
    assert_layers_agree(keras_side.model, torch_side.model, inputs)


def test_initial_weights_are_drawn_alike(model):
    """Each twin built alone, and the weights that a run gives both, have one distribution."""
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    config = config_of(model, filters_1=64, filters_2=64)
    keras_side, torch_side = twins(model, classes=64, filters_1=64, filters_2=64)
    keras_side.model = keras_ref.models.MODELS[model](**keras_side.setup.settings)
    torch_side.model = torch_impl.models.MODELS[model](**torch_side.setup.settings)
    shared = randomness.initial_weights(torch_side.weights(), config.recipe.follows, seed=0)
    for own in (keras_side.weights(), torch_side.weights()):
        for name, value in shared.items():
            # The largest of n uniform draws falls short of the bound by about 1/n.
            assert np.abs(own[name]).max() == pytest.approx(np.abs(value).max(), rel=8 / value.size)
            assert own[name].std() == pytest.approx(value.std(), rel=3 / value.size**0.5)

"""Building twins, and the checks that both the true ports and the faulty ones are put through."""

import keras
import numpy as np
import tensorflow as tf
import torch
import torch.nn.functional as F

from ports import tolerances
from ports.frameworks.keras.train import mapped_weights
from ports.frameworks.trainer import Images, make_trainer
from ports.runs import randomness
from ports.runs.config import resolve
from ports.runs.data import SAMPLE

# Odd and even sizes and kernels, and pools that drop a row.
VARIANTS = {
    "default": {},
    "odd": {"image_size": 27, "kernel_size_1": 4, "kernel_size_2": 3, "filters_1": 5},
    "even": {"image_size": 22, "kernel_size_1": 3, "kernel_size_2": 2, "filters_2": 7},
}


def assert_close(actual, expected, tolerance, what=""):
    error = tolerances.relative_error(actual, expected)
    assert error <= tolerance, f"{what} differs by {error:.1e} of its scale"


def config_of(model, **settings):
    return resolve({"framework": "torch", "model": model, "device": "cpu", **settings})


def twins(model, classes=10, **settings):
    """(Keras, PyTorch) trainers with equal weights, whose biases are not zero."""
    setup = config_of(model, **settings).setup(classes)
    pair = make_trainer("keras", setup), make_trainer("torch", setup)
    weights = randomness.initial_weights(pair[1].weights(), "torch", seed=1)
    for trainer in pair:
        trainer.set_weights({name: 2 * value for name, value in weights.items()})
    return pair


def without_dropout(keras_side, torch_side):
    """Dropout's masks are the one thing in which the twins may differ."""
    for layer in keras_side.model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = torch_side.model.get_submodule(layer.name).p = 0.0


def noise(trainer, count, seed=0):
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 256, (count, *trainer.setup.preprocessing.shape), dtype=np.uint8)
    return Images(pixels, random.integers(0, trainer.setup.settings["num_classes"], count))


def digits(count):
    with np.load(SAMPLE) as sample:
        chosen = np.random.default_rng(0).permutation(4000)[:count]
        return Images(sample["x_train"][chosen, ..., None], sample["y_train"][chosen].astype(int))


def channels_first(images):
    return torch.from_numpy(np.asarray(images)).permute(0, 3, 1, 2)


def channels_last(images):
    return images.permute(0, 2, 3, 1).numpy()


def assert_layers_agree(keras_model, torch_model, inputs):
    """Compare what enters each named layer, and the logits. Keras fuses activations into layers."""
    entering = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda _, args, name=name: entering.update({name: args[0]})
        )
        for name, module in torch_model.named_children()
    ]
    with torch.no_grad():
        logits = torch_model.eval()(channels_first(inputs))
    for hook in hooks:
        hook.remove()

    assert list(entering) == [layer.name for layer in keras_model.layers]
    value, flattened = inputs, None
    for layer in keras_model.layers:
        theirs = entering[layer.name]
        if flattened is not None:  # the same features, in another order
            theirs, flattened = channels_last(theirs.view(flattened)).reshape(len(inputs), -1), None
        elif theirs.ndim == 4:
            flattened = theirs.shape if isinstance(layer, keras.layers.Flatten) else None
            theirs = channels_last(theirs)
        assert_close(theirs, value, tolerances.PAIR_OUTPUTS, f"the input of {layer.name}")
        value = layer(value)
    assert_close(logits, value, tolerances.PAIR_OUTPUTS, "the output")


def assert_gradients_agree(keras_side, torch_side, images):
    inputs = keras_side.setup.preprocessing.scale(images.pixels)
    names, variables, mappings = zip(*mapped_weights(keras_side.model), strict=True)
    with tf.GradientTape() as tape:
        expected = keras_side.model.loss(images.labels, keras_side.model(inputs))
    gradients = tape.gradient(expected, variables)

    model = torch_side.model.eval()
    model.zero_grad()
    loss = F.cross_entropy(model(channels_first(inputs)), torch.from_numpy(images.labels))
    loss.backward()
    assert_close(loss.item(), expected, tolerances.PAIR_OUTPUTS, "the loss")
    for name, gradient, mapping in zip(names, gradients, mappings, strict=True):
        theirs, ours = model.get_parameter(name).grad, mapping.to_torch(gradient.numpy())
        assert_close(theirs, ours, tolerances.GRADIENTS, f"the gradient of {name}")


def assert_updates_agree(keras_side, torch_side, gradient_scale, steps=8):
    """Give both optimizers the same gradients. From zero, a weight is the sum of its updates."""
    random = np.random.default_rng(0)
    zeros = {name: np.zeros_like(value) for name, value in torch_side.weights().items()}
    keras_side.set_weights(zeros)
    torch_side.set_weights(zeros)
    for _ in range(steps):
        pairs = []
        for name, variable, mapping in mapped_weights(keras_side.model):
            gradient = random.normal(0, gradient_scale, variable.shape).astype(np.float32)
            pairs.append((tf.constant(gradient), variable))
            parameter = torch_side.model.get_parameter(name)
            parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(torch.from_numpy(mapping.to_torch(gradient)))
        keras_side.model.optimizer.apply_gradients(pairs)
        torch_side.optimizer.step()
    theirs = torch_side.weights()
    for name, ours in keras_side.weights().items():
        assert_close(theirs[name], ours, tolerances.UPDATES, f"the update of {name}")

"""The training loop: `model.fit`."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import keras
import tensorflow as tf

from keras_ref.compat.optimizers import TorchAdam

Batches: TypeAlias = tf.data.Dataset | keras.utils.PyDataset

STEPS_PER_EXECUTION = 50  # for models this small, a return to Python costs a good part of a step


def compile_model(
    model: keras.Model, name: str, lr: float, steps_per_execution: int = STEPS_PER_EXECUTION
) -> None:
    model.compile(
        optimizer={"adam": TorchAdam, "sgd": keras.optimizers.SGD}[name](lr),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),  # the default is False
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
        steps_per_execution=steps_per_execution,
    )
    model.optimizer.build(model.trainable_variables)  # so that a checkpoint can fill its state


def reseed(model: keras.Model, seed: int) -> None:
    """What `torch.manual_seed` does. Each dropout layer has its own stream, which no file saves."""
    keras.utils.set_random_seed(seed)
    for index, layer in enumerate(model.layers):
        if isinstance(layer, keras.layers.Dropout):
            layer.seed_generator.state.assign([seed + index, 0])


def train_epoch(
    model: keras.Model,
    batches: Batches,
    on_batch: Callable[[int, float], None] = lambda done, loss: None,
) -> tuple[float, float]:
    """One pass over `batches`. Gives loss and accuracy, averaged per sample."""
    report = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: on_batch(batch + 1, float(logs["loss"]))
    )
    history = model.fit(batches, shuffle=False, verbose=0, callbacks=[report]).history
    return history["loss"][0], history["accuracy"][0]


def evaluate(model: keras.Model, batches: Batches) -> tuple[float, float]:
    """Loss and accuracy per sample, with dropout off."""
    loss, accuracy = model.evaluate(batches, verbose=0)
    return loss, accuracy


def save_checkpoint(model: keras.Model, path: Path) -> None:
    model.save(path)


def load_checkpoint(model: keras.Model, path: Path) -> None:
    model.load_weights(path)  # fills the optimizer too, and builds nothing that the file names

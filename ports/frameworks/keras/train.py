"""Hands a run's arrays and settings to `keras_ref`."""

import contextlib
import io
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf

from keras_ref import data, export, train
from keras_ref.models import MODELS
from ports.frameworks.trainer import DeviceError, Images, OnBatch, Setup, Weights
from ports.graph import mapping

# A sweep traces a new model for each trial, which TensorFlow takes for a mistake.
tf.get_logger().addFilter(lambda record: "tf.function retracing" not in record.getMessage())


def choose_device(wanted: str) -> str:
    if wanted != "cpu" and tf.config.list_physical_devices("GPU"):
        # TF32 keeps 3 digits, and the twins would part.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        return "cuda"
    if wanted == "cuda":
        raise DeviceError("--device cuda: TensorFlow finds no GPU. Use --device cpu or auto.")
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    return "cpu"


def mapped_weights(model: keras.Model) -> Iterator[tuple[str, keras.Variable, mapping.Mapping]]:
    """Each weight of a reference model, with its twin's name and the way to its twin's layout."""
    flattened = None
    for layer in model.layers:
        if isinstance(layer, keras.layers.Flatten):
            flattened = layer.input.shape[1:]
        elif isinstance(layer, keras.layers.Conv2D | keras.layers.Dense):
            if flattened:
                steps, flattened = mapping.kernel_after_flatten(flattened, layer.units), None
            else:
                steps = mapping.kernel(layer.kernel.ndim)
            yield f"{layer.name}.weight", layer.kernel, steps
            yield f"{layer.name}.bias", layer.bias, mapping.Mapping()


class Trainer:
    channels_first = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.device = choose_device(setup.device)
        self.versions = {"keras": keras.__version__, "tensorflow": tf.__version__}
        self.versions["tf2onnx"] = version("tf2onnx")
        self.model = MODELS[setup.model](**setup.settings)
        # Progress, and Ctrl-C, are seen only between executions.
        steps = min(setup.log_interval, train.STEPS_PER_EXECUTION)
        train.compile_model(self.model, setup.optimizer, setup.lr, steps)

    def weights(self) -> Weights:
        return {name: way.to_torch(v.numpy()) for name, v, way in mapped_weights(self.model)}

    def set_weights(self, weights: Weights) -> None:
        for name, variable, way in mapped_weights(self.model):
            variable.assign(way.to_keras(weights[name]))

    def cached_batches(
        self, images: Images, order: np.ndarray, size: int, augmentation: np.ndarray | None = None
    ) -> tf.data.Dataset:
        mean, std = self.setup.preprocessing.mean, self.setup.preprocessing.std
        return data.cached_batches(
            images.pixels, images.labels, order, size, mean, std, augmentation
        )

    def stock_batches(self, source: Path | Images, size: int) -> keras.utils.PyDataset:
        steps = self.setup.preprocessing
        transform = data.stock_transform(steps.mean, steps.std, self.setup.augmentation)
        if isinstance(source, Images):
            return data.array_batches(transform, source.pixels, source.labels, size)
        with contextlib.redirect_stdout(
            io.StringIO()
        ):  # "Found 144 images belonging to 4 classes."
            return data.folder_batches(
                transform, source, size, steps.size, steps.channels, steps.resize
            )

    def reseed(self, seed: int) -> None:
        train.reseed(self.model, seed)

    def train_epoch(self, batches: train.Batches, on_batch: OnBatch) -> tuple[float, float]:
        return train.train_epoch(self.model, batches, on_batch)

    def evaluate(self, batches: train.Batches) -> tuple[float, float]:
        return train.evaluate(self.model, batches)

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        return self.model(inputs, training=False).numpy()

    def save(self, path: Path) -> None:
        train.save_checkpoint(self.model, path)

    def restore(self, path: Path) -> None:
        train.load_checkpoint(self.model, path)
        self.model.optimizer.learning_rate = self.setup.lr

    def to_onnx(self, opset: int) -> onnx.ModelProto:
        return export.to_onnx(self.model, self.setup.preprocessing.shape, opset)

"""Batches of (images, labels), two ways: the stock pipeline, and a fast one on decoded images."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow.keras.preprocessing.image import ImageDataGenerator


def stock_transform(
    mean: float, std: float, ranges: tuple[float, float] | None
) -> ImageDataGenerator:
    """Scale to 0-1, normalise, and augment within `ranges` of (shear, zoom)."""
    shear_range, zoom_range = ranges or (0, 0)
    return ImageDataGenerator(
        preprocessing_function=lambda image: image - 255 * mean,  # runs before `rescale`
        rescale=1 / (255 * std),
        shear_range=shear_range,
        zoom_range=zoom_range,
        horizontal_flip=bool(ranges),
    )


def folder_batches(
    transform: ImageDataGenerator,
    folder: Path,
    batch_size: int,
    size: int,
    channels: int,
    resize: str,
) -> keras.utils.PyDataset:
    """The stock pipeline on class folders: every epoch decodes every file again."""
    return transform.flow_from_directory(
        folder,
        target_size=(size, size),
        color_mode="grayscale" if channels == 1 else "rgb",
        interpolation=resize,
        class_mode="sparse",  # the default is one-hot
        batch_size=batch_size,
    )


def array_batches(
    transform: ImageDataGenerator, images: np.ndarray, labels: np.ndarray, batch_size: int
) -> keras.utils.PyDataset:
    """The stock pipeline on uint8 images of (count, height, width, channels)."""
    return transform.flow(images, labels, batch_size)


def shear_zoom_flip(images: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
    """`ImageDataGenerator`'s transform, on a whole batch of square images.

    Each image has a row of (shear in degrees, zoom x, zoom y, flip).
    """
    shear, zoom_x, zoom_y, flip = tf.unstack(parameters, num=4, axis=1)
    shear *= np.pi / 180
    # From output to input coordinates, about the centre of the image.
    xx, xy, yy = zoom_x * (1 - 2 * flip), -tf.sin(shear) * zoom_y, tf.cos(shear) * zoom_y
    centre, zero = (images.shape[1] - 1) / 2, tf.zeros_like(shear)
    transform = [xx, xy, centre * (1 - xx - xy), zero, yy, centre * (1 - yy), zero, zero]
    return keras.ops.image.affine_transform(images, tf.stack(transform, 1), fill_mode="nearest")


def cached_batches(
    images: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    batch_size: int,
    mean: float,
    std: float,
    augmentation: np.ndarray | None = None,
) -> tf.data.Dataset:
    """The fast pipeline: take uint8 images in `order`, and scale and augment whole batches.

    `augmentation` has a row of `shear_zoom_flip` parameters for each image.
    """
    arrays = [images, labels] if augmentation is None else [images, labels, augmentation]
    starts = range(0, len(order), batch_size)

    # A generator, since `from_tensor_slices` would copy images that may not fit in memory.
    def take() -> Iterator[tuple[np.ndarray, ...]]:
        for start in starts:
            yield tuple(array[order[start : start + batch_size]] for array in arrays)

    @tf.autograph.experimental.do_not_convert
    def prepare(
        batch: tf.Tensor, labels: tf.Tensor, parameters: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        batch = tf.cast(batch, tf.float32) * (1 / (255 * std)) - mean / std
        return batch if parameters is None else shear_zoom_flip(batch, parameters), labels

    signature = tuple(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in arrays)
    dataset = tf.data.Dataset.from_generator(take, output_signature=signature)
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(len(starts)))
    options = tf.data.Options()
    options.autotune.enabled = False  # there is nothing to tune, and its thread takes time
    return dataset.map(prepare).prefetch(2).with_options(options)

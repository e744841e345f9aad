"""Both cached pipelines give what the frameworks' own stock pipelines give."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorflow.keras.preprocessing.image import ImageDataGenerator
from torchvision import datasets, transforms

import keras_ref.data
import torch_impl.compat.augmentation
from parity.pairs import assert_close, channels_first, channels_last, noise, twins
from ports import tolerances
from ports.frameworks.trainer import Images
from ports.runs import randomness
from ports.runs.data.decoding import decode, stage
from ports.runs.data.image_folder import read_image_folder


def whole(batches):
    """One pass as channels-last arrays."""
    if isinstance(batches, keras.utils.PyDataset):
        batches = [batches[index] for index in range(len(batches))]
    pairs = [(channels_last(x) if torch.is_tensor(x) else x, y) for x, y in batches]
    return tuple(np.concatenate(part) for part in zip(*pairs, strict=True))


def cached(trainer, images, augmentation=None):
    return whole(trainer.cached_batches(images, np.arange(len(images.labels)), 4, augmentation))


def test_cached_pipelines_match_the_stock_ones(model, photos):
    pair = twins(model)
    steps = pair[0].setup.preprocessing
    size, grey = (steps.size, steps.size), steps.channels == 1

    flow = ImageDataGenerator(rescale=1 / 255).flow_from_directory(
        photos,
        size,
        color_mode="grayscale" if grey else "rgb",
        class_mode="sparse",
        shuffle=False,
        interpolation=steps.resize,
    )
    rescaled, labels = whole(flow)
    expected = (rescaled - steps.mean) / steps.std

    stock = [
        *([transforms.Grayscale()] if grey else []),
        transforms.Resize(size, transforms.InterpolationMode(steps.resize)),
        transforms.ToTensor(),
        transforms.Normalize(steps.mean, steps.std),
    ]
    image_folder = datasets.ImageFolder(photos, transforms.Compose(stock))
    data = read_image_folder(photos, 0, print)
    assert data.class_names == image_folder.classes == list(flow.class_indices)

    images = Images(decode(data.unsplit.images, steps), data.unsplit.labels)
    rescaling = keras.layers.Rescaling(1 / (255 * steps.std), -steps.mean / steps.std)
    results = {
        "ImageFolder": whole(torch.utils.data.DataLoader(image_folder)),
        "Rescaling": (rescaling(images.pixels), labels),
        "predict's scaling": (steps.scale(images.pixels), labels),
        "cached Keras": cached(pair[0], images),
        "cached PyTorch": cached(pair[1], images),
    }
    for name, (inputs, targets) in results.items():
        assert_close(inputs, expected, tolerances.PIXELS, name)
        assert targets.tolist() == labels.tolist()


@pytest.mark.parametrize("model", ["mnist_cnn", "simple_cnn", "cifar_cnn"])
@pytest.mark.parametrize("source", ["folder", "arrays"])
def test_stock_loaders_serve_the_same_images(model, source, photos, tmp_path):
    """Also from files that they would skip or misread if they were left alone with the folder."""
    random = np.random.default_rng(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    colours = Image.fromarray(random.integers(0, 256, (40, 30, 4), dtype=np.uint8))
    colours.save(tmp_path / "alpha.png")
    colours.convert("RGB").save(tmp_path / "turned.jpg", exif=exif)
    colours.convert("RGB").save(tmp_path / "picture.webp")
    Image.fromarray(random.integers(0, 2**16, (40, 30), dtype=np.uint16)).save(tmp_path / "16.png")
    files = sorted(tmp_path.iterdir()) + sorted(photos.glob("ant/*"))

    pair = twins(model)
    images = Images(decode(files, pair[0].setup.preprocessing), np.arange(len(files)))
    (tmp_path / "staged").mkdir()
    stage(files, images.labels, tmp_path / "staged")
    for trainer in pair:
        batches = trainer.stock_batches(images if source == "arrays" else tmp_path / "staged", 4)
        inputs, labels = whole(batches)
        assert_close(inputs[labels.argsort()], cached(trainer, images)[0], tolerances.PIXELS)


def generator_transform(images, rows):
    keys = ("shear", "zx", "zy", "flip_horizontal")
    parameters = (dict(zip(keys, row.tolist(), strict=True)) for row in rows)
    return np.stack(list(map(ImageDataGenerator().apply_transform, images, parameters)))


@given(size=st.integers(2, 33), shear=st.sampled_from([0.2, 25]), seed=st.integers(0, 99))
def test_augmentation_matches_image_data_generator(size, shear, seed):
    images = np.random.default_rng(seed).random((6, size, size, 3), np.float32)
    rows = randomness.augmentation(6, (shear, 0.3), seed, epoch=1)
    expected = generator_transform(images, rows)
    ours = keras_ref.data.shear_zoom_flip(tf.constant(images), tf.constant(rows))
    theirs = torch_impl.compat.augmentation.shear_zoom_flip(
        channels_first(images), torch.from_numpy(rows)
    )
    assert_close(ours, expected, tolerances.AUGMENTED_PIXELS, "Keras")
    assert_close(channels_last(theirs), expected, tolerances.AUGMENTED_PIXELS, "PyTorch")


def test_shuffled_batches_keep_each_images_label_and_augmentation():
    pair = twins("lenet")
    images, order = noise(pair[0], 11), randomness.batch_order(11, seed=0, epoch=1)
    rows = randomness.augmentation(11, pair[0].setup.augmentation, seed=0, epoch=1)
    expected = generator_transform(images.pixels / np.float32(255), rows)[order]
    for trainer in pair:
        inputs, labels = whole(trainer.cached_batches(images, order, 4, rows))
        assert_close(inputs, expected, tolerances.AUGMENTED_PIXELS)
        assert labels.tolist() == images.labels[order].tolist()


def test_augmentation_is_drawn_as_image_data_generator_draws_it(monkeypatch):
    ranges, count = twins("lenet")[0].setup.augmentation, 2000
    generator = ImageDataGenerator(shear_range=0.2, zoom_range=0.2, horizontal_flip=True)

    def drawn_by(generator):
        draws = (generator.get_random_transform((32, 32, 3), seed) for seed in range(count))
        return [[draw[key] for key in ("shear", "zx", "zy", "flip_horizontal")] for draw in draws]

    module = torch_impl.compat.augmentation
    monkeypatch.setattr(module, "shear_zoom_flip", lambda images, parameters: parameters)
    torch.manual_seed(0)
    expected = np.array(drawn_by(generator))
    for rows in (
        randomness.augmentation(count, ranges, seed=0, epoch=1),
        np.array(drawn_by(keras_ref.data.stock_transform(0, 1, ranges))),
        np.stack([module.RandomShearZoomFlip(*ranges)(torch.zeros(1)) for _ in range(count)]),
    ):
        quantiles = [np.quantile(x, [0, 0.25, 0.75, 1], axis=0) for x in (rows, expected)]
        np.testing.assert_allclose(*quantiles, atol=0.02)
        np.testing.assert_allclose(np.corrcoef(rows.T), np.eye(4), atol=0.1)

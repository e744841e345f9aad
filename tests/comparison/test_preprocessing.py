"""Stock image pipelines, with planted differences."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import io
from torchvision import transforms as T

from ports import PortsError, cli
from ports.comparison import preprocessing
from ports.comparison.preprocessing import compare_preprocessing

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")

SIZE = (32, 32)
IMAGENET = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
NEAREST = T.Resize(SIZE, T.InterpolationMode.NEAREST)
BILINEAR, PLAIN = T.Resize(SIZE), T.Resize(SIZE, antialias=False)
TENSOR = T.ToTensor()
apps = keras.applications


def vision(*steps):
    return T.Compose([Image.open, lambda image: image.convert("RGB"), *steps])


def load_img(then=lambda x: x / 255, **options):
    options = {"target_size": SIZE, **options}
    return lambda path: then(keras.utils.img_to_array(keras.utils.load_img(path, **options)))


def tf_io(dct="INTEGER_ACCURATE", resize=tf.image.resize, size=(SIZE,), **options):
    def load(path):
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3, dct_method=dct)
        return resize(tf.cast(image, tf.float32), *size, **options)[None] / 255

    return load


def decoded(path):
    return PLAIN(io.decode_image(path, io.ImageReadMode.RGB) / 255)


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(1))


EQUAL = {
    "nearest": (load_img(), vision(NEAREST, TENSOR)),
    "pil image": (load_img(np.asarray), vision(NEAREST)),
    "densenet": (load_img(apps.densenet.preprocess_input), vision(NEAREST, TENSOR, IMAGENET)),
    "tensors": (tf_io(), decoded),
    "antialiased": (tf_io(antialias=True), vision(TENSOR, BILINEAR)),
    "grey": (load_img(color_mode="grayscale"), vision(T.Grayscale(), NEAREST, TENSOR)),
}
DIFFERENT = [
    ("pixel_scale", load_img(np.asarray), vision(NEAREST, TENSOR)),
    ("pixel_scale", load_img(lambda x: x / 256), vision(NEAREST, TENSOR)),
    ("normalization", load_img(), vision(NEAREST, TENSOR, IMAGENET)),
    ("normalization", load_img(tf.image.per_image_standardization), vision(NEAREST, TENSOR)),
    (
        "channel_order",
        load_img(apps.densenet.preprocess_input),
        vision(NEAREST, TENSOR, lambda x: x.flip(0), IMAGENET),
    ),
    ("shape", load_img(target_size=(40, 48)), vision(NEAREST, TENSOR)),
    ("shape", load_img(interpolation="bilinear"), vision(T.Resize(32), TENSOR)),
    ("resize_mode", load_img(), vision(BILINEAR, TENSOR)),
    ("resize_mode", load_img(interpolation="bicubic"), vision(BILINEAR, TENSOR)),
    ("resize_mode", tf_io(method="nearest"), vision(TENSOR, NEAREST)),
    ("resize_mode", tf_io(antialias=True), vision(BILINEAR, TENSOR)),
    ("antialias", tf_io(), vision(BILINEAR, TENSOR)),
    ("crop", load_img(interpolation="bilinear"), vision(T.Resize(36), T.CenterCrop(32), TENSOR)),
    ("crop", load_img(keep_aspect_ratio=True), vision(NEAREST, TENSOR)),
    ("crop", tf_io(resize=tf.image.resize_with_pad, size=SIZE), decoded),
    ("jpeg_decoder", tf_io(dct=""), decoded),
    ("exif_rotation", load_img(), vision(ImageOps.exif_transpose, NEAREST, TENSOR)),
    ("greyscale", load_img(color_mode="grayscale"), vision(NEAREST, TENSOR)),
    ("greyscale", load_img(color_mode="grayscale"), vision(NEAREST, TENSOR, T.Grayscale())),
    ("greyscale", load_img(), lambda path: TENSOR(NEAREST(Image.open(path)))),
    ("random", load_img(), vision(NEAREST, T.RandomHorizontalFlip(), TENSOR)),
    ("unknown", load_img(), vision(NEAREST, ImageOps.mirror, TENSOR)),
    ("unknown", load_img(), vision(NEAREST, TENSOR, torch.sqrt)),
    ("unknown", load_img(), vision(NEAREST, TENSOR, lambda x: x * torch.nan)),
    ("pixel_scale unknown", load_img(np.asarray), vision(blur, NEAREST, TENSOR)),
    ("pixel_scale", vision(blur, NEAREST), vision(blur, NEAREST, TENSOR)),
    (
        "crop resize_mode channel_order pixel_scale normalization",
        load_img(apps.resnet50.preprocess_input),
        vision(T.Resize(36), T.CenterCrop(32), TENSOR, IMAGENET),
    ),
    (
        "jpeg_decoder exif_rotation antialias normalization",
        tf_io(dct=""),
        vision(ImageOps.exif_transpose, BILINEAR, TENSOR, IMAGENET),
    ),
]


def causes(report):
    return [finding.cause for finding in report.findings if finding.cause != "layout"]


@pytest.mark.parametrize("name", EQUAL)
def test_equal_pipelines_raise_nothing(name, photos):
    report = compare_preprocessing(*EQUAL[name], photos)
    assert report.ok
    assert not causes(report)


@pytest.mark.parametrize(("planted", "a", "b"), DIFFERENT, ids=[case[0] for case in DIFFERENT])
def test_each_difference_is_named(planted, a, b, photos):
    torch.manual_seed(0)
    report = compare_preprocessing(a, b, photos / "ant")
    assert not report.ok
    assert causes(report) == planted.split()
    json.loads(report.to_json(), parse_constant=pytest.fail)


def test_layout_fails_only_where_height_and_width_are_swapped(photos):
    usual = compare_preprocessing(*EQUAL["nearest"], photos)
    swapped = compare_preprocessing(load_img(), load_img(lambda x: x.T / 255), photos)
    assert (usual.ok, [finding.cause for finding in usual.findings]) == (True, ["layout"])
    assert (swapped.ok, causes(swapped)) == (False, [])


def test_nearest_ties_are_a_resize_mode(photos, tmp_path):
    Image.open(photos / "ant/1.png").resize((320, 240)).save(tmp_path / "ties.png")
    exact = vision(TENSOR, T.Resize((224, 224), T.InterpolationMode.NEAREST_EXACT))
    report = compare_preprocessing(load_img(target_size=(224, 224)), exact, tmp_path)
    assert causes(report) == ["resize_mode"]


def test_probes_show_what_the_images_cannot(photos):
    report = compare_preprocessing(tf_io(dct=""), decoded, photos / "ant/1.png")
    assert report.error < report.tolerance
    assert causes(report) == ["jpeg_decoder"]


def test_a_function_that_refuses_probes_is_still_compared(photos):
    def jpeg_only(path):
        return PLAIN(io.decode_jpeg(io.read_file(path)) / 255)

    same, other = (
        compare_preprocessing(a, jpeg_only, photos / "ant/0.jpg") for a in (decoded, load_img())
    )
    assert same.ok
    assert "EXIF" in same.not_compared[-1]
    assert causes(other) == ["unknown"]


def test_a_large_folder_is_sampled(photos, monkeypatch):
    monkeypatch.setattr(preprocessing, "MAX_IMAGES", 4)
    assert "11 of the 15 images" in compare_preprocessing(decoded, decoded, photos).not_compared


@pytest.mark.parametrize("bad", ["a.py", "os:sep", "os:lacking", lambda _: None, str, int])
def test_bad_functions_are_refused(bad, photos):
    with pytest.raises(PortsError):
        compare_preprocessing(decoded, bad, photos)


def test_the_command(photos, tmp_path, monkeypatch):
    def status(*arguments):
        monkeypatch.setattr(sys, "argv", ["ports", "compare-preprocessing", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code

    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.py").write_text(
        "from PIL import Image, ImageOps\n"
        "a = lambda path: Image.open(path).convert('RGB')\n"
        "b = lambda path: ImageOps.mirror(a(path))\n"
    )
    assert status("f.py:a", "f.py:a", photos) == 0
    assert status("f.py:a", "f.py:b", photos, "--json", "r.json", "--html", "r.html") == 1
    assert "unknown" in (tmp_path / "r.html").read_text()
    assert status("f.py:a", "f.py:b", photos, "--json", "r.json") == 2
    assert status("f.py:a", "f.py:b", "missing") == 2
    assert status("f.py:a", "f.py:b", "f.py") == 2

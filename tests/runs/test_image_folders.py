import numpy as np
import pytest
from PIL import Image

from ports import PortsError
from ports.frameworks.trainer import Preprocessing
from ports.runs.data import decoding
from ports.runs.data.image_folder import read_image_folder
from ports.runs.data.pictures import open_picture

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 4, 3), dtype=np.uint8)


@pytest.fixture
def read(tmp_path):
    def read(*names, seed=0):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return read_image_folder(tmp_path, seed, print)

    return read


def names(split):
    return [path.name for path in split.images]


def test_only_visible_images_count(read, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "b").mkdir()
    (tmp_path / "b/loop").symlink_to(tmp_path / "b")
    data = read(
        *("a/1.JPG", "a/deep/2.png", "b/3.webp", "b/4.jpeg", "a/notes.txt", "a/._1.JPG", "top.png"),
        *(".ipynb_checkpoints/5.png", "a/.ipynb_checkpoints/6.png", "__MACOSX/a/7.png"),
    )
    assert data.class_names == ["a", "b"]
    assert names(data.unsplit) == ["1.JPG", "2.png", "3.webp", "4.jpeg"]
    assert data.unsplit.labels.tolist() == [0, 0, 1, 1]


def test_the_split_is_by_class_and_seed(read):
    data = read(*(f"a/a{i}.png" for i in range(20)), *(f"b/b{i}.png" for i in range(5)), "c/c.png")
    assert np.bincount(data.train.labels).tolist() == [16, 4, 1]
    assert np.bincount(data.held_out.labels).tolist() == [4, 1]
    assert sorted(data.train.images + data.held_out.images) == sorted(data.unsplit.images)
    assert names(read().held_out) == names(data.held_out) != names(read(seed=1).held_out)


@pytest.mark.parametrize("held_out", ["val", "validation", "test", "Valid"])
def test_given_splits(read, held_out):
    data = read("train/a/1.png", "train/b/2.png", f"{held_out}/b/3.png")
    assert (names(data.train), names(data.held_out)) == (["1.png", "2.png"], ["3.png"])
    assert data.held_out.labels.tolist() == [1]


def test_val_is_preferred_to_test(read):
    data = read("train/a/1.png", "train/b/2.png", "test/a/3.png", "val/a/4.png")
    assert names(data.held_out) == ["4.png"]


def test_an_unlabelled_test_folder_is_left_out(read):
    data = read("train/a/1.png", "train/a/2.png", "train/b/3.png", "test/4.png")
    assert names(data.unsplit) == ["1.png", "2.png", "3.png"]


def test_train_can_be_a_class(read):
    assert read("bus/1.png", "bus/2.png", "train/3.png").class_names == ["bus", "train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.png", "2.png"], "it has none"),
        (["a/1.png", "a/2.png"], "it has a"),
        (["a/1.png", "b/2.png"], "none can be held out"),
        (["train/1.png", "test/2.png"], "no train/ folder with a folder for each class"),
        (["train/a/1.png", "train/b/2.png", "val/c/3.png"], "lacks:\n  c"),
        (["train/a/1.png", "train/b/2.png", "dev/a/3.png"], "may be classes or splits"),
    ],
)
def test_unusable_layouts(read, files, message):
    with pytest.raises(PortsError, match=message):
        read(*files)


def shown(image, path, **options):
    image.save(path, **options)
    return np.asarray(open_picture(path))


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(COLOURS, turns))
    assert np.array_equal(shown(stored, tmp_path / f"x.{suffix}", exif=exif), COLOURS)


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
def test_16_bit_grey_is_scaled(tmp_path, suffix):
    image = Image.fromarray(np.array([[0, 30000, 65535]], np.uint16))
    assert shown(image, tmp_path / f"x.{suffix}").tolist() == [[0, 117, 255]]


def test_transparency_shows_white(tmp_path):
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 128]]], np.uint8))
    assert shown(rgba, tmp_path / "a.png").tolist() == [[[255] * 3, [0] * 3, [255, 127, 127]]]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    assert shown(palette, tmp_path / "p.png", transparency=1).tolist() == [
        [[10, 20, 30], [255] * 3]
    ]


def test_cmyk(tmp_path):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert shown(red, tmp_path / "x.jpg")[0, 0].tolist() == [255, 0, 0]


def test_many_images_are_kept_on_disk(digit_folder, monkeypatch):
    files, steps = sorted(digit_folder.glob("*/*")), Preprocessing(20, 3, "nearest", 0, 1)
    in_memory = decoding.decode(files, steps)
    monkeypatch.setattr(decoding, "MAX_BYTES_IN_MEMORY", 1000)
    mapped = decoding.decode(files, steps)
    assert isinstance(mapped.base, np.memmap)
    assert np.array_equal(mapped, in_memory)

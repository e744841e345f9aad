"""The sample, `.npz` files, and MNIST's and CIFAR-10's own files."""

import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from ports import PortsError
from ports.runs.data import canonical, load_data

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 2, 1, 0])


def load(data, data_dir=None):
    return load_data(str(data), data_dir, 0, print)


@pytest.fixture
def npz(tmp_path):
    def npz(x=PIXELS, y=LABELS, **others):
        arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y, **others}
        np.savez(tmp_path / "d.npz", **{k: v for k, v in arrays.items() if v is not None})
        return load(tmp_path / "d.npz")

    return npz


def test_the_sample_is_split_by_class():
    data = load("sample")
    assert np.bincount(data.train.labels).tolist() == [400] * 10
    assert np.bincount(data.held_out.labels).tolist() == [100] * 10


@pytest.mark.parametrize(
    "x",
    [PIXELS, PIXELS / 255, PIXELS.astype("f4"), PIXELS.astype(int), PIXELS.transpose(0, 3, 1, 2)],
)
def test_pixels_as_people_save_them(npz, x):
    assert np.array_equal(npz(x=x).train.images, PIXELS)


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (LABELS[:, None], ["0", "1", "2"]),
        (np.eye(3)[LABELS], ["0", "1", "2"]),
        (LABELS * 4.0 + 2, ["2", "6", "10"]),
        (np.array(["a", "b", "c"])[LABELS], ["a", "b", "c"]),
    ],
)
def test_labels_as_people_save_them(npz, y, names):
    data = npz(y=y)
    assert (data.held_out.labels.tolist(), data.class_names) == (LABELS.tolist(), names)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x": PIXELS / 127.5 - 1}, "unnormalised"),
        ({"x": PIXELS * np.nan}, "from nan"),
        ({"x_test": PIXELS / 255}, "one of x_train and x_test"),
        ({"x": PIXELS.reshape(6, -1)}, r"shape \(6, 105\)"),
        ({"x_test": PIXELS[:0]}, "holds no pixels"),
        ({"y_train": LABELS[:5]}, "6 images and y_train has 5"),
        ({"y": LABELS / 2}, "one whole number"),
        ({"y": LABELS * 0}, "needs 2 to"),
        ({"y_test": LABELS + 1}, r"y_train lacks: \[3\]"),
        ({"y": LABELS.astype(object)}, "allow_pickle"),
    ],
)
def test_unusable_arrays(npz, arrays, message):
    with pytest.raises(PortsError, match=message):
        npz(**arrays)


@pytest.fixture
def mnist(tmp_path):
    (tmp_path / "mnist").mkdir()
    for name, array in zip(canonical.MNIST_FILES, [PIXELS[..., 0], LABELS] * 2, strict=True):
        header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (tmp_path / "mnist" / name).write_bytes(
            gzip.compress(header + array.astype("u1").tobytes())
        )
    return tmp_path / "mnist"


def test_mnist_packed_or_not(mnist):
    packed = mnist / "t10k-images-idx3-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    data = load("mnist", mnist)
    assert np.array_equal(data.train.images, PIXELS[..., :1])
    assert np.array_equal(data.held_out.images, PIXELS[..., :1])
    assert data.train.labels.tolist() == LABELS.tolist()


def test_damaged_mnist(mnist):
    path = mnist / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(PortsError, match=r"train-images.* is damaged"):
        load("mnist", mnist)


def test_a_download_is_checked_and_happens_once(mnist, monkeypatch, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mnist)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("PORTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(canonical, "MNIST_URL", f"http://127.0.0.1:{server.server_port}/")
    try:
        with pytest.raises(PortsError, match="does not match the known hash"):
            load("mnist")
        assert not list(tmp_path.glob("cache/mnist/*"))
        sums = {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in mnist.iterdir()
        }
        monkeypatch.setattr(canonical, "MNIST_FILES", {n: sums[n] for n in canonical.MNIST_FILES})
        first = load("mnist")
    finally:
        server.shutdown()
        server.server_close()
    assert load("mnist").fingerprint == first.fingerprint == load("mnist", mnist).fingerprint


@pytest.mark.parametrize("packed", [False, True])
def test_cifar10(tmp_path, packed):
    images = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for label, (name, image) in enumerate(zip(canonical.CIFAR10_BATCHES, images, strict=True)):
        batch = {b"data": image.transpose(2, 0, 1).reshape(1, -1), b"labels": [label]}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))
    if packed:
        with tarfile.open(tmp_path / canonical.CIFAR10_ARCHIVE, "w:gz") as archive:
            archive.add(folder, folder.name)
    data = load("cifar10", tmp_path)
    assert np.array_equal(data.train.images, images[:5])
    assert data.class_names[data.held_out.labels[0]] == "dog"


def test_a_cifar10_pickle_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for name in canonical.CIFAR10_BATCHES:
        (tmp_path / name).write_bytes(pickle.dumps(Planted()))
    with pytest.raises(PortsError, match="asks to run"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()

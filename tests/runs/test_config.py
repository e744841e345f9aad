from pathlib import Path

import pytest

from ports import PortsError
from ports.runs.config import refuse_unknown_keys, resolve
from ports.runs.yaml_file import read_mapping


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(text, encoding)
        values = read_mapping(tmp_path / "c.yaml")
        refuse_unknown_keys(values)
        return resolve({"framework": "torch", **values})

    return read


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("mnist_cnn", ("adam", 1e-3, 100, 10, 0, "bilinear")),
        ("simple_cnn", ("adam", 1e-3, 64, 5, 0.5, "bilinear")),
        ("lenet", ("sgd", 0.01, 32, 10, 0, "nearest")),
        ("cifar_cnn", ("adam", 1e-3, 32, 10, 0.5, "bilinear")),
    ],
)
def test_defaults(read, model, expected):
    c = read(f"model: {model}")
    steps = c.preprocessing
    assert (c.recipe.optimizer, c.lr, c.batch_size, c.epochs, steps.mean, steps.resize) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_people_type_it(read, encoding):
    c = read("---\r\nlr: 1e-2  # é\r\nbatch-size: '50'\r\nepochs: 010\r\nseed:\r\n", encoding)
    assert (c.lr, c.batch_size, c.epochs, c.seed) == (0.01, 50, 10, 0)


def test_the_example_config_is_valid(read):
    example = Path(__file__).parents[2] / "examples/run.yaml"
    assert read(example.read_text()).kernel_size_1 == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "did you mean epochs"),
        ("learning_rate: 1", "did you mean lr"),
        ("epochs: 1\nepochs: 2", "line 2: epochs is set twice"),
        ("epochs:3", "space after the colon"),
        ("a: 1\n\tb: 2", "line 2"),
        ("epochs: yes", "epochs = yes"),
        ("epochs: 0", "greater than or equal to 1"),
        ("lr: 0,001", "lr = 0,001"),
        ("lr: nan", "lr = nan"),
        ("model: vgg", "Unknown model vgg"),
        ("model: [a]", "Unknown model"),
        ("framework: jax", "'torch' or 'keras'"),
        ("kernel_size_2: 12", "kernel_size_2 = 12 is too large"),
        ("image_size: 1024\nfilters_2: 64", "the limit is 2,000,000"),
        pytest.param("lr: " + "[" * 3000, "nested too deeply", id="deep"),
        pytest.param("#" * (5 << 20), "larger than 4 MB", id="large"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(PortsError, match=message):
        read(text)

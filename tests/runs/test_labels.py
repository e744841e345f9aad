from pathlib import Path

import pytest

from ports import PortsError
from ports.runs.labels import read_labels

IMAGES = [Path("a/1.png"), Path("b/1.png"), Path("b/cafe\u0301.png")]


@pytest.fixture
def read(tmp_path):
    def read(text, classes=("cat", "dog"), encoding="utf-8"):
        (tmp_path / "labels.json").write_text(text, encoding)
        labels = read_labels(tmp_path / "labels.json", IMAGES, list(classes))
        return [labels.get(image) for image in IMAGES]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_positions_and_paths(read, encoding):
    text = r'{"./a/1.png": "dog", "b\\1.png": 0, "café.png": 1.0, "other.png": 0}'
    assert read(text, encoding=encoding) == ["dog", "cat", "dog"]


def test_a_number_is_a_name_where_classes_are_numbers(read):
    assert read('{"a/1.png": 2}', classes=["1", "10", "2"]) == ["2", None, None]
    with pytest.raises(PortsError, match="0 is not a class"):
        read('{"a/1.png": 0}', classes=["1", "10", "2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"1.png": 0}', "could be a/1.png or b/1.png"),
        ('{"a/1.png": 0, "a/1.png": 1}', "two different labels"),
        ('{"a/1.png": -1}', "not a class"),
        ('{"a/1.png": true}', "not a class"),
        ('{"x.png": 0}', "names none of the images"),
        ('{"a/1.png": 0,}', "not valid JSON"),
        ("[0, 1]", "one object"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(PortsError, match=message):
        read(text)

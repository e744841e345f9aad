"""Text among a model's inputs and outputs. Its arrays hold `str` objects, which lose no NUL."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.errors import PortsError
from ports.graph.core import Value

TEXT = "string"  # the dtype of a value that holds text
PLAIN_TEXT = " ".join("a" * 32)  # with enough words for a convolution
DIGEST_BYTES = 6  # so that a float64 holds a digest exactly


@dataclass(frozen=True)
class Vocabulary:
    """A lookup's own tokens, in the order of their ids: without those for masks and unknowns."""

    tokens: tuple[Any, ...] = field(repr=False)


def has_text(values: Iterable[Value]) -> bool:
    return any(value.dtype == TEXT for value in values)


def is_text(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OSUT"


def decoded(item: Any) -> Any:
    """Bytes that are no UTF-8 stay apart from any real text."""
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item


def text_array(items: Any) -> np.ndarray:
    array = np.asarray(items, dtype=object)
    return np.array([*map(decoded, array.flat)], dtype=object).reshape(array.shape)


def as_input(array: np.ndarray, value: Value) -> np.ndarray:
    """The user's array in this input's type. A list of texts also suits an input of one column."""
    if is_text(array) != (value.dtype == TEXT):
        taken, given = ("numbers", "text") if is_text(array) else ("text", "numbers")
        raise PortsError(f"{value.name or 'The model'} takes {taken}, and the example has {given}.")
    if value.dtype != TEXT:
        return array.astype(value.dtype, copy=False)
    return array[:, None] if array.ndim == 1 and value.shape[1:] == (1,) else array


def plain_input(shape: Any, dtype: str) -> np.ndarray:
    """Ones, or a sentence in each place."""
    return np.full(shape, PLAIN_TEXT, object) if dtype == TEXT else np.ones(shape, dtype)


def as_numbers(output: np.ndarray) -> np.ndarray:
    """For the judge, which knows only numbers: a digest stands for each string of an output."""
    if not is_text(output):
        return output
    encoded = (item.encode(errors="surrogateescape") for item in text_array(output).flat)
    digests = (hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest() for data in encoded)
    return np.array([*map(int.from_bytes, digests)], np.int64).reshape(output.shape)

"""Keras's `TextVectorization`, and TensorFlow's string functions, which mostly know only ASCII."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from torch_impl.compat.features import Strings, feature_array
from torch_impl.compat.lookups import Lookup


def lower_ascii(text: str) -> str:
    return text.encode().lower().decode()


def lower_unicode(text: str) -> str:
    """It ends at the first NUL, as TensorFlow's does."""
    return text.partition("\0")[0].lower()


def strip_punctuation(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", "", text)


def strip_whitespace(text: str) -> str:
    return text.strip(" \t\n\v\f\r")


def split_words(text: str) -> list[str]:
    return re.findall(r"[^ \t\n\v\f\r]+", text)


def replacing(pattern: str, replacement: str, count: int = 0) -> Callable[[str], str]:
    return partial(re.compile(pattern, re.ASCII).sub, replacement, count=count)


def map_strings(function: Callable[[str], str], texts: Strings) -> np.ndarray:
    return np.frompyfunc(function, 1, 1)(feature_array(texts))


class TextVectorization(Lookup):
    """Keras's `TextVectorization`: a row of ids for each text, padded to the longest.

    With `split=None`, each string of a row is one token.
    """

    def __init__(
        self,
        vocabulary: Sequence[str],
        standardize: Sequence[Callable[[str], str]] = (lower_ascii, strip_punctuation),
        split: Callable[[str], list[str]] | None = split_words,
        ngrams: Sequence[int] = (1,),
        output_sequence_length: int | None = None,
        mask_has_id: bool = True,
    ) -> None:
        super().__init__(vocabulary, mask_token="", mask_has_id=mask_has_id)
        self.standardize, self.split, self.ngrams = standardize, split, ngrams
        self.output_sequence_length = output_sequence_length

    def tokenize(self, row: list[str]) -> list[str]:
        for step in self.standardize:
            row = [step(text) for text in row]
        if self.split and len(row) != 1:
            raise ValueError(f"Expected one text in each row, and got {len(row)}.")
        words = self.split(row[0]) if self.split else row
        if self.ngrams == (1,):
            return words
        return [
            " ".join(words[start : start + width])
            for width in self.ngrams
            for start in range(len(words) - width + 1)
        ]

    def forward(self, texts: Strings | torch.Tensor) -> torch.Tensor:
        array = feature_array(texts)
        rows = [self.tokenize(row) for row in array.reshape(len(array), -1).tolist()]
        length = self.output_sequence_length or max(map(len, rows))
        padded = (row[:length] + [""] * (length - len(row)) for row in rows)
        ids = [self.id_of(token) for row in padded for token in row]
        return self.as_tensor(ids, (len(rows), length))

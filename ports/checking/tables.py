"""Values for an input that is looked up, hashed or put in buckets: ordinary ones, and those that
show where a port treats text or ids otherwise."""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.codegen.tree import Expression, Literal
from ports.graph.core import Op
from ports.graph.text import TEXT
from ports.ops.encoding import Bucketize
from ports.ops.tables import ID_OPS, Hashing, InverseLookup, Lookup
from ports.ops.text import MapStrings, Vectorize

TABLE_OPS = (*ID_OPS, Vectorize, Bucketize)
UNKNOWN_WORDS = ("zq", "unheard", "of", "x9", "[UNK]", "word", "a", "42")
SPACES = (*" \t\n\v\f\r\0\x1c\x1f\x85\xa0\u2003\u2028\u3000", "  ", "\r\n")
NOT_ASCII = (*"ÉéßİΣǅ\u212a\u0301«»¿…\u2019\u2014。日٣😀", "ΟΔΟΣ", "ÜBER")
MARKUP = (
    "<br />",
    "<b>it</b>",
    "http://a.b/c?d=1",
    "@me",
    "#tag",
    "a@b.c",
    "3.14",
    "it's",
    "&amp;",
)
HASHED_LENGTHS = (1, 3, 4, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 200, 300)  # each hash's cases
INTEGERS = (
    0,
    1,
    -1,
    -2,
    -7,
    1000003,
    2**24 + 1,
    2**31 - 1,
    -(2**31),
    2**53 + 1,
    2**63 - 1,
    -(2**63),
)
MAX_WORDS = 512  # that sentences grow to, for a model that rejects shorter ones
LONG = 40  # words more than a model is known to need or keep
PACKED_WORDS = 16  # in one that goes through the vocabulary


@dataclass
class Column:
    """What the tables that one input reaches say of its values."""

    dtype: str
    known: list[Any] = field(default_factory=list)  # the vocabularies' tokens
    masks: list[Any] = field(default_factory=list)
    only: set[Any] | None = None  # where a lookup raises on any other value
    boundaries: list[float] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)  # the strings in the user's functions
    is_split: bool = False  # into words, so it holds sentences
    lengths: list[int] = field(default_factory=list)  # at which those are cut off
    words: int = 2  # that an ordinary sentence has at least
    has_ids: bool = False  # its numbers are looked up or hashed

    @classmethod
    def of(cls, dtype: str, ops: list[Op]) -> "Column | None":
        if dtype == "bool":
            return None
        column = cls(dtype)
        for op in ops:
            column._add(op)
        if column.only is not None:
            column.known = [token for token in column.known if token in column.only]
        column.known = column._fitting(dict.fromkeys(column.known))
        is_column = dtype == TEXT or column.has_ids or column.boundaries
        return column if is_column else None

    def _add(self, op: Op) -> None:
        self.has_ids |= isinstance(op, ID_OPS)
        match op:
            case Lookup():
                self.known += op.vocabulary.tokens
                self.masks.append(op.mask_token)
                if not op.num_oov_indices:
                    tokens = {*op.vocabulary.tokens, op.mask_token}
                    self.only = tokens if self.only is None else self.only & tokens
            case InverseLookup():
                self.known += range(len(op.vocabulary.tokens) + op.num_oov_indices + 2)
            case Vectorize():
                self.known += op.vocabulary.tokens
                self.patterns += _strings_in(*op.tokenizer.standardize, op.tokenizer.split)
                self.is_split |= op.tokenizer.split is not None
                self.lengths += [op.length] if op.length else []
            case MapStrings():
                self.patterns += _strings_in(op.function)
            case Hashing():
                self.masks.append(op.mask_value)
            case Bucketize():
                self.boundaries += filter(np.isfinite, op.boundaries)

    def _fitting(self, values: Any) -> list[Any]:
        """Those that the input's type holds."""
        if self.dtype == TEXT:
            return [v for v in values if isinstance(v, str) and not re.search("[\ud800-\udfff]", v)]
        numbers = [value for value in values if isinstance(value, int | float)]
        if self.dtype.startswith("float"):
            largest = min(2.0**62, float(np.finfo(self.dtype).max))
            return [number for number in numbers if abs(number) <= largest]
        ends = np.iinfo(self.dtype)
        return [int(number) for number in numbers if ends.min <= number <= ends.max]

    def draw(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        """Ordinary values: mostly known ones, and from any bucket."""
        count = int(np.prod(shape))
        if self.is_split:
            lengths = random.integers(self.words, 3 * self.words + 1, count)
            return self._array([self._sentence(length, random) for length in lengths], shape)
        if self.dtype == TEXT or self.known:
            return self._array(self._tokens(count, random), shape)
        if self.boundaries:
            edges = np.unique(self.boundaries)
            margin = np.ptp(edges) / len(edges) or 1.0
            edges = np.array([edges[0] - margin, *edges, edges[-1] + margin])
            places = random.uniform(0, len(edges) - 1, shape)
            return np.interp(places, np.arange(len(edges)), edges).astype(self.dtype)
        return random.integers(0, 100, shape).astype(self.dtype)

    def lengthen(self) -> bool:
        """Draw longer sentences from now on. False where they cannot grow."""
        can_grow = self.is_split and self.words < MAX_WORDS
        if can_grow:
            self.words *= 4
        return can_grow

    def _array(self, values: list[Any], shape: tuple[int, ...]) -> np.ndarray:
        return np.array(values, object if self.dtype == TEXT else self.dtype).reshape(shape)

    def _tokens(self, count: int, random: np.random.Generator) -> list[Any]:
        tokens = self.known or UNKNOWN_WORDS
        return [tokens[place] for place in random.integers(len(tokens), size=count)]

    def _sentence(self, length: int, random: np.random.Generator) -> str:
        return " ".join(self._tokens(length, random))

    def every_token(self) -> np.ndarray:
        """Values that between them hold the whole of each vocabulary."""
        if not self.is_split:
            return self._array(self.known, (-1,))
        count = min([max(PACKED_WORDS, self.words), *self.lengths])
        starts = range(0, len(self.known), count)
        return self._array([" ".join(self.known[n : n + count]) for n in starts], (-1,))

    def filled(self, about: str, array: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """With the values that `about` names in the place of the array's own, if it has any."""
        values = dict(self.revealing(random)).get(about)
        if not values:
            return array
        order = np.resize(random.permutation(len(values)), array.size)
        return self._array([values[place] for place in order], array.shape)

    def revealing(self, random: np.random.Generator) -> Iterator[tuple[str, list[Any]]]:
        """Groups of values, each with words that complete "on inputs ..."."""
        groups = {"that are masked": self.masks}
        groups |= self._texts(random) if self.dtype == TEXT else self._numbers(random)
        for about, values in groups.items():
            if taken := [v for v in self._fitting(values) if self.only is None or v in self.only]:
                yield about, taken

    def _texts(self, random: np.random.Generator) -> dict[str, list[Any]]:
        tokens, letters = self._tokens(len(HASHED_LENGTHS), random), [*string.ascii_letters]
        long = self._sentence(max([self.words, *self.lengths]) + LONG, random)
        from_patterns = [re.sub(r"\\(\W)", r"\1", pattern) for pattern in self.patterns]
        return {
            "outside the vocabulary": [*UNKNOWN_WORDS, *(f"{token}q" for token in tokens[:4])],
            "in upper case": [change(t) for t in tokens for change in (str.upper, str.title)],
            "with punctuation": self._marked([*string.punctuation], random),
            "with odd whitespace": self._marked(SPACES, random),
            "that are not ASCII": self._marked(NOT_ASCII, random),
            "with markup": self._marked([*MARKUP, *from_patterns], random),
            "that are blank": ["", "", " ", "?!", tokens[0]],
            "of many lengths": ["".join(random.choice(letters, n)) for n in HASHED_LENGTHS],
            "of many words": [long] if self.is_split else [],
        }

    def _marked(self, marks: Any, random: np.random.Generator) -> list[str]:
        """Each text has an eighth of the marks: after a token, between two, and by itself."""
        texts = []
        for first in range(8):
            parts = []
            for mark in marks[first::8]:
                a, b, c = self._tokens(3, random)
                parts.append(f"{a}{mark} {b}{mark}{c} {mark}" if self.is_split else f"{a}{mark}")
            texts += [" ".join(parts)] if self.is_split else parts
        return texts

    def _numbers(self, random: np.random.Generator) -> dict[str, list[Any]]:
        edges = np.array(self.boundaries, np.float32)
        # TensorFlow takes a number below the smallest normal one for zero.
        least = np.finfo(np.float32).smallest_normal if self.dtype.startswith("float") else 1
        steps = np.maximum(np.abs(np.spacing(edges)), least)
        below, above = edges - steps, edges + steps
        groups: dict[str, list[Any]] = {
            "on the buckets' boundaries": edges.tolist(),
            "beside the buckets' boundaries": [*below.tolist(), *above.tolist()],
        }
        if self.has_ids:
            tokens = self._tokens(4, random) if self.known else [3]
            groups["outside the vocabulary"] = [t + step for t in tokens for step in (-1, 0.5, 1)]
            groups["of large and negative integers"] = [*INTEGERS]
        return groups


def _strings_in(*functions: Expression | None) -> list[str]:
    nodes = (node for function in functions if function for node in function.walk())
    return [n.value for n in nodes if isinstance(n, Literal) and isinstance(n.value, str)]

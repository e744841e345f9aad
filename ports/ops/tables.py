"""Keras's layers that give ids to text and to the values of a table's columns: by a vocabulary, or
by a hash. `frameworks/keras/tables.py` adds what they have learnt to their options."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.codegen.emitter import Emitter
from ports.codegen.program import Member
from ports.codegen.tree import omit_if_default
from ports.codegen.vocabularies import LookupMember
from ports.graph.core import Op, Value
from ports.graph.text import TEXT, Vocabulary, decoded
from ports.ops.elementwise import converted
from ports.ops.encoding import encoded, refuse_sparse, takes_dense
from ports.ops.registry import Call, RefusedError, reads

# These show in the vocabulary, or in the width of the result.
LEARNT = ("max_tokens", "pad_to_max_tokens", "vocabulary_size", "encoding", "has_input_vocabulary")

Token = str | int


@dataclass(frozen=True)
class Hashing(Op):
    num_bins: int
    salt: tuple[int, ...] | None = None
    mask_value: str | float | None = None

    keeps_open_axes = True

    def module(self) -> Member:
        sizes, mask_value = {"num_bins": self.num_bins}, omit_if_default(self.mask_value, None)
        if self.salt:
            return Member.module("SaltedHashing", sizes, salt=self.salt, mask_value=mask_value)
        return Member.module("Hashing", sizes, mask_value=mask_value)

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(emitter.apply(self.module(), emitter.get(emitter.x)))


@dataclass(frozen=True)
class HashedCrossing(Op):
    num_bins: int

    def to_torch(self, emitter: Emitter) -> None:
        module = Member.module("HashedCrossing", {"num_bins": self.num_bins})
        emitter.give(emitter.apply(module, *map(emitter.get, emitter.inputs)))


@dataclass(frozen=True)
class Lookup(Op):
    vocabulary: Vocabulary
    num_oov_indices: int
    mask_token: Token | None
    mask_has_id: bool  # as it has not in an encoding
    oov_hashing: Hashing | None

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        hashing = self.oov_hashing and self.oov_hashing.module().construction
        module = LookupMember.of(
            "Lookup",
            self.vocabulary,
            num_oov_indices=omit_if_default(self.num_oov_indices, 1),
            mask_token=omit_if_default(self.mask_token, None),
            mask_has_id=omit_if_default(self.mask_has_id, True),
            oov_hashing=omit_if_default(hashing, None),
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x)))


@dataclass(frozen=True)
class InverseLookup(Op):
    vocabulary: Vocabulary
    num_oov_indices: int
    mask_token: Token | None
    oov_token: Token

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        module = LookupMember.of(
            "InverseLookup",
            self.vocabulary,
            oov_token=self.oov_token,
            num_oov_indices=omit_if_default(self.num_oov_indices, 1),
            mask_token=omit_if_default(self.mask_token, None),
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x)))


ID_OPS = (Lookup, InverseLookup, Hashing, HashedCrossing)


def refuse_empty(vocabulary: Vocabulary) -> None:
    if not vocabulary.tokens:
        raise RefusedError("it has no vocabulary; call its adapt or set_vocabulary first")


def _plain(token: Any) -> Any:
    return decoded(token.item() if isinstance(token, np.generic) else token)


def _key(salt: list[int] | None) -> tuple[int, ...] | None:
    return tuple(map(int, salt)) if salt else None


def _column(value: Value) -> Value:
    if value.constant is not None:
        raise RefusedError("it is called on a constant")
    if value.dtype == "bool":
        raise RefusedError("it is called on booleans")
    return value


@reads("StringLookup", "IntegerLookup", ignored=(*LEARNT, "vocabulary_dtype"), when=takes_dense)
def lookup(
    call: Call,
    *,
    vocabulary: Vocabulary,
    idf_weights: np.ndarray | None,
    num_oov_indices: int,
    mask_token: Token | None,
    oov_token: Token,
    invert: bool,
    output_mode: str,
    sparse: bool,
    oov_method: str = "floormod",
    salt: list[int] | None = None,
) -> Value:
    refuse_sparse(sparse)
    refuse_empty(vocabulary)
    x, mask_token = _column(call.x), _plain(mask_token)
    x = x if x.dtype == TEXT or x.dtype.startswith("int") else converted(call, x, "int64")
    if invert:
        inverse = InverseLookup(vocabulary, num_oov_indices, mask_token, _plain(oov_token))
        return call.add(inverse, x)
    is_hashed = num_oov_indices > 1 and (x.dtype == TEXT or oov_method == "farmhash")
    hashing = Hashing(num_oov_indices, _key(salt)) if is_hashed else None
    mask_has_id = mask_token is None or output_mode == "int"
    op = Lookup(vocabulary, num_oov_indices, mask_token, mask_has_id, hashing)
    return encoded(call, call.add(op, x, shape=x.shape, dtype="int64"), output_mode, idf_weights)


@reads("Hashing", when=takes_dense)
def hashing(
    call: Call,
    *,
    num_bins: int,
    salt: list[int] | None,
    mask_value: str | float | None,
    output_mode: str = "int",
    sparse: bool = False,
) -> Value:
    refuse_sparse(sparse)
    x, mask_value = _column(call.x), _plain(mask_value) if num_bins > 1 else None
    if mask_value is not None and x.dtype != TEXT:  # as the input's type holds it
        mask_value = np.array(mask_value, x.dtype).item()
    ids = call.add(Hashing(num_bins, _key(salt), mask_value), x, shape=x.shape, dtype="int64")
    return encoded(call, ids, output_mode)


@reads("HashedCrossing")
def hashed_crossing(call: Call, *, num_bins: int, output_mode: str, sparse: bool) -> Value:
    refuse_sparse(sparse)
    columns = [*map(_column, call.x)]
    ids = call.add(HashedCrossing(num_bins), *columns, shape=columns[0].shape, dtype="int64")
    return encoded(call, ids, output_mode)

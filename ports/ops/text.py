"""`TextVectorization`, and TensorFlow's ops on strings.

A step that turns one string into another is held as the code of a Python function that does so.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.tree import Expression, Name, omit_if_default
from ports.codegen.vocabularies import LookupMember
from ports.graph.core import Op, Value
from ports.graph.text import TEXT, Vocabulary, decoded
from ports.ops.encoding import encoded, refuse_sparse, takes_dense
from ports.ops.indexing import Index, along
from ports.ops.regex import python_pattern, python_replacement
from ports.ops.registry import READERS, Call, RefusedError, reads
from ports.ops.tables import LEARNT, refuse_empty

LOWER, STRIP_PUNCTUATION = Name("lower_ascii"), Name("strip_punctuation")
SPLIT_WORDS = Name("split_words")
STANDARDIZATIONS: dict[str | None, tuple[Expression, ...]] = {
    None: (),
    "lower": (LOWER,),
    "strip_punctuation": (STRIP_PUNCTUATION,),
    "lower_and_strip_punctuation": (LOWER, STRIP_PUNCTUATION),
}
SPLITS = {None: None, "whitespace": SPLIT_WORDS, "character": Name("list")}
JOINING = ("tf.StringJoin", "tf.Add")
REWRITING = ("tf.StringLower", "tf.StringStrip", "tf.StaticRegexReplace", *JOINING)
TAKING_TEXT = ("TextVectorization", "StringLookup", "Hashing", "HashedCrossing")
INDEXING = ("tf.ExpandDims", "tf.Squeeze", "tf.StridedSlice")


@dataclass(frozen=True)
class Tokenizer:
    """What a `TextVectorization` does before it looks tokens up, or why that has no port."""

    standardize: tuple[Expression, ...] = ()
    split: Expression | None = None
    refusal: str = ""


@dataclass(frozen=True)
class Vectorize(Op):
    """A row of ids for each row of text."""

    vocabulary: Vocabulary
    tokenizer: Tokenizer
    ngrams: tuple[int, ...]
    length: int | None
    mask_has_id: bool

    def to_torch(self, emitter: Emitter) -> None:
        usual = STANDARDIZATIONS["lower_and_strip_punctuation"]
        module = LookupMember.of(
            "TextVectorization",
            self.vocabulary,
            standardize=omit_if_default(self.tokenizer.standardize, usual),
            split=omit_if_default(self.tokenizer.split, SPLIT_WORDS),
            ngrams=omit_if_default(self.ngrams, (1,)),
            output_sequence_length=omit_if_default(self.length, None),
            mask_has_id=omit_if_default(self.mask_has_id, True),
        )
        emitter.give(emitter.apply(module, emitter.get(emitter.x)))


@dataclass(frozen=True)
class MapStrings(Op):
    function: Expression

    keeps_open_axes = True

    def to_torch(self, emitter: Emitter) -> None:
        emitter.give(tree.call("map_strings", self.function, emitter.get(emitter.x)))


@dataclass(frozen=True)
class TextArray(Op):
    """Text as an array, since a port may be given a list. -1 in `shape` is the open axis."""

    shape: tuple[int, ...] | None = None

    def to_torch(self, emitter: Emitter) -> None:
        array = tree.call("feature_array", emitter.get(emitter.x))
        emitter.give(array.method("reshape", *self.shape) if self.shape else array)


@reads("TextVectorization", ignored=(*LEARNT, "standardize", "split"), when=takes_dense)
def text_vectorization(
    call: Call,
    *,
    vocabulary: Vocabulary,
    idf_weights: np.ndarray | None,
    tokenizer: Tokenizer,
    ngrams: int | tuple[int, ...] | None,
    output_mode: str | None,
    output_sequence_length: int | None,
    sparse: bool,
    ragged: bool,
) -> Value:
    refuse_sparse(sparse, ragged)
    refuse_empty(vocabulary)
    if tokenizer.refusal:
        raise RefusedError(tokenizer.refusal)
    if output_mode is None:
        raise RefusedError("it has no output_mode, and so gives tokens")
    if call.x.rank > 2:
        raise RefusedError("its input has over two axes")
    if tokenizer.split and output_mode == "one_hot":
        raise RefusedError("with one_hot it gives a ragged tensor")
    widths = tuple(range(1, ngrams + 1) if isinstance(ngrams, int) else ngrams or (1,))
    is_one_row = call.x.rank == 1 and not tokenizer.split
    if is_one_row and (widths != (1,) or output_sequence_length):
        raise RefusedError("without a split, it takes the whole batch for one row of tokens")

    length = None
    if is_one_row:
        length = 1
    elif output_mode == "int":
        length = call.result.shape[1]
    elif not tokenizer.split and call.x.shape[1]:
        length = sum(max(call.x.shape[1] - width + 1, 0) for width in widths)
    op = Vectorize(vocabulary, tokenizer, widths, output_sequence_length, output_mode == "int")
    ids = call.add(op, call.x, shape=(call.x.shape[0], length), dtype="int64")
    return encoded(call, along(call, ids, 1, 0) if is_one_row else ids, output_mode, idf_weights)


def splitting_at(separator: str) -> Expression:
    return tree.call("partial", Name("str.split"), sep=separator) if separator else SPLIT_WORDS


def rewriting(kind: str, options: dict[str, object], operands: list[str | None]) -> Expression:
    """The function for an op on one string. `operands` are its constants, and None for that."""
    if kind not in REWRITING or operands.count(None) != 1:
        raise RefusedError(f"it uses TensorFlow's {kind[3:]} on text, which has no port")
    if kind == "tf.StringLower":
        return Name("lower_unicode") if options["encoding"] else LOWER
    if kind == "tf.StringStrip":
        return Name("strip_whitespace")
    if kind in JOINING:
        parts = ("{}" if text is None else _without_fields(text) for text in operands)
        form = _without_fields(str(options.get("separator", ""))).join(parts)
        return tree.expression(form).attribute("format")
    pattern, rewrite = str(options["pattern"]), str(options["rewrite"])
    count = omit_if_default(0 if options["replace_global"] else 1, 0)
    return tree.call("replacing", python_pattern(pattern), python_replacement(rewrite), count=count)


def _without_fields(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def refuse_unexpected(call: Call) -> None:
    """For a layer that is read whole."""
    if call.kind not in TAKING_TEXT and getattr(call.x, "dtype", "") == TEXT:
        raise RefusedError("it is called on text")


def on_text(call: Call) -> list[Value]:
    """For every TensorFlow op that takes or gives text. No other reader expects any."""
    texts = [value for value in call.inputs if value.constant is None and value.dtype == TEXT]
    if call.kind in ("tf.Identity", "tf.EnsureShape"):
        return [call.x]
    if texts and call.kind in INDEXING:
        return _indexed(call)
    if texts and call.kind == "tf.Reshape" and call.result.shape.count(None) == 1:
        return [call.add(TextArray(tuple(size or -1 for size in call.result.shape)), call.x)]
    operands = [_single_string(value) for value in call.inputs]
    # With no text to rewrite, the op is refused by its name.
    function = rewriting(call.kind, call.options, operands if texts else [])
    return [call.add(MapStrings(function), *texts)]


def _single_string(value: Value) -> str | None:
    return None if value.constant is None or value.rank else decoded(value.constant.item())


def _indexed(call: Call) -> list[Value]:
    """An array takes the indices that a tensor does."""
    array = call.add(TextArray(), call.x, shape=call.x.shape, dtype=TEXT)
    arguments, start = call.arguments | {next(iter(call.arguments)): array}, len(call.graph.nodes)
    results = READERS[call.kind](dataclasses.replace(call, arguments=arguments))
    if not all(isinstance(node.op, Index) for node in call.graph.nodes[start:]):
        raise RefusedError("it slices text backwards")
    return results

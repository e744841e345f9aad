"""Text and table layers. Keras is the oracle, on inputs that the conversion does not see."""

import json
import re
import runpy
import string

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers

import ports
from ports.checking import worker
from ports.codegen import helpers
from ports.errors import MismatchError, PortsError
from ports.ops.regex import python_pattern, python_replacement
from ports.ops.registry import RefusedError
from tests.conversion.to_torch.porting import VERSIONS, convert, randomize, this_process
from torch_impl.compat.fingerprints import farm_hash, sip_hash

CORPUS = ["A great film, loved it!", "terrible and boring", "not bad at all", "Él über café ΟΔΟΣ"]
TEXTS = [
    "LOVED the film!!",
    "not \v great,\xa0film",
    "",
    "ÉL Él it's<br />not\tbad",
    "a\0 film, at all",
]
COLOURS = ["red", "green", "two\nlines", "nul\0in", "grün", "'); exit() #"]


def text(*rows):
    return np.array(rows, dtype=object)


def assert_same(model, port, inputs):
    """`inputs` is a dict, or one array."""
    named = inputs if isinstance(inputs, dict) else {"": inputs}
    given = {k: x.tolist() if x.dtype == object else torch.tensor(x) for k, x in named.items()}
    actual = port(**given) if named is inputs else port(given[""])
    expected = model(tf.nest.map_structure(tf.constant, inputs))
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        if theirs.dtype == tf.string:
            assert np.vectorize(str.encode, "O")(ours).tolist() == theirs.numpy().tolist()
        else:
            assert ours.detach().numpy().dtype == theirs.numpy().dtype
            np.testing.assert_allclose(ours.detach(), theirs, 1e-5, 1e-6, strict=True)


def adapted(k, **options):
    layer = k.layers.TextVectorization(**options)
    if k is keras:
        layer.adapt(CORPUS)
    else:  # whose `adapt` takes a second
        words = [*dict.fromkeys(" ".join(CORPUS).lower().split())]
        idf_weights = (
            np.arange(len(words)) + 1.0 if options.get("output_mode") == "tf_idf" else None
        )
        layer.set_vocabulary(words, idf_weights)
    return layer


def cleaned(x):
    x = tf.strings.regex_replace(tf.strings.lower(x, "utf-8"), "<br />", " ")
    x = tf.strings.regex_replace(x, r"[,!]\s*", r" \0 ")
    return tf.strings.join(["{start}", tf.strings.strip(x), "[end]"], separator=" ") + "."


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_each_way_to_vectorize(k):
    x = k.Input((1,), dtype="string")
    one_hot = "one_hot" if k is keras else "int"
    options = [
        {},
        {"standardize": "lower", "output_sequence_length": 3},
        {"standardize": None, "split": "character", "ngrams": (3, 1)},
        {"standardize": "strip_punctuation", "split": None, "output_mode": one_hot},
        {"ngrams": 2, "output_mode": "count"},
        {"output_mode": "multi_hot", "max_tokens": 30, "pad_to_max_tokens": True},
        {"output_mode": "tf_idf"},
        {"standardize": cleaned, "output_sequence_length": 9},
        {"split": lambda x: tf.strings.split(x, " ")},
    ]
    model = k.Model(x, [adapted(k, **each)(x) for each in options])
    ported = convert(model)
    assert_same(model, ported.model, text(*TEXTS)[:, None])
    ported.assert_lints()


def columns(k):
    types = {"age": "float32", "code": "int64", "colour": "string", "id": "int32"}
    inputs = {name: k.Input((1,), dtype=dtype, name=name) for name, dtype in types.items()}
    age, code, colour, small = inputs.values()
    codes, new = [30, -7, 2**40], k.layers
    ids = new.StringLookup(vocabulary=COLOURS, num_oov_indices=3, mask_token="")(colour)
    outputs = [
        ids,
        new.StringLookup(vocabulary=COLOURS, mask_token="", invert=True)(ids),
        new.StringLookup(vocabulary=COLOURS, mask_token="", output_mode="one_hot")(colour),
        new.IntegerLookup(vocabulary=codes, num_oov_indices=3, mask_token=0)(code),
        new.IntegerLookup(vocabulary=codes, mask_token=0, output_mode="count")(code),
        new.IntegerLookup(vocabulary=codes, invert=True)(small),
        new.IntegerLookup(vocabulary=[12, 40])(age),
        new.Discretization([0.0, 0.1, 40.0, 59.5])(age),
        new.Discretization([-7.5, 30.0], output_mode="one_hot")(code),
        new.CategoryEncoding(10, "count")(ids, count_weights=age),
        new.Hashing(1000, mask_value="red")(colour),
        new.Hashing(7, salt=[3, 5], output_mode="multi_hot")(colour),
        new.Hashing(1000, mask_value=0)(code),
        new.HashedCrossing(1000)((colour, code)),
    ]
    if k is keras:
        options = {"num_oov_indices": 5, "oov_method": "farmhash", "salt": 9}
        outputs += [new.IntegerLookup(vocabulary=codes, **options)(code), new.Hashing(99)(age)]
    return k.Model(inputs, outputs)


ROWS = {
    "age": np.array([[12.5], [40], [0.1], [-3], [59.49]], "float32"),
    "code": np.array([[2**40], [-8], [0], [30], [-(2**62)]]),
    "colour": text(["nul\0in"], ["red"], ["Red"], [""], ["two\nlines"]),
    "id": np.array([[1], [-1], [0], [3], [77]], "int32"),
}


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_each_table_layer(k):
    model = columns(k)
    ported = convert(model)
    assert_same(model, ported.model, ROWS)
    assert COLOURS in json.loads((ported.folder / "vocabularies.json").read_bytes()).values()
    ported.assert_lints()


def test_hashes_are_tensorflows_at_every_length():
    random, bins = np.random.default_rng(0), 2**63 - 1
    strings = [random.bytes(length) for length in range(300)]
    fast = tf.strings.to_hash_bucket_fast(strings, bins)
    strong = tf.strings.to_hash_bucket_strong(strings, bins, [-3, 2**62])
    assert [farm_hash(data) % bins for data in strings] == fast.numpy().tolist()
    assert [sip_hash(data, (-3, 2**62)) % bins for data in strings] == strong.numpy().tolist()


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"[{re.escape(string.punctuation)}]", r"[^ a-z.?!,¿]", r"\s+", r"\S\b", r"[\s-.]", "$"),
        *(
            r"[[:punct:][:digit:]]",
            r"\w$",
            r"<.*?>",
            r"a{,2}",
            r"[]a&&[]",
            r"(?:ab|a)+\W",
            r"[^\d]{2}",
        ),
    ],
)
def test_a_pattern_matches_what_tensorflows_does(pattern):
    texts = [string.printable, "¿é٣ a{,2} <b>aab</b>\xa0x\n", "a\vb\n", ""]
    expected = tf.strings.regex_replace(texts, pattern, r"\\<\0>").numpy().tolist()
    compiled = re.compile(python_pattern(pattern), re.ASCII)
    assert [compiled.sub(python_replacement(r"\\<\0>"), x).encode() for x in texts] == expected


@pytest.mark.parametrize("pattern", ["x*", r"\b", r"\pL", "(?i)k", r"[\S]", "(a|)+b", r"\Qa\E"])
def test_a_pattern_with_another_meaning_in_python_is_refused(pattern):
    with pytest.raises(RefusedError, match="has no port"):
        python_pattern(pattern)


def classifier(**options):
    steps = [adapted(keras, **options), layers.Embedding(20, 4, mask_zero=True)]
    steps += [layers.GlobalMaxPooling1D(), layers.Dense(1, "sigmoid")]
    return randomize(keras.Sequential([keras.Input((), dtype="string"), *steps]))


def test_a_saved_classifier_trains_and_its_folder_can_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "process", this_process)
    model, out = classifier(output_sequence_length=5), tmp_path / "port"
    model.compile("sgd", "binary_crossentropy")
    model.save(tmp_path / "model.keras")
    (tmp_path / "lines.txt").write_text("\n".join(CORPUS), encoding="utf-8")
    report = ports.convert(
        tmp_path / "model.keras", to="torch", out=out, example=tmp_path / "lines.txt"
    )
    assert report.training and report.gradient_error is not None

    port, training = runpy.run_path(out / "model.py")["load"](), runpy.run_path(out / "training.py")
    targets = np.array([[1], [0], [1], [0], [1]], "float32")
    model.train_on_batch(tf.constant(TEXTS), targets)
    training["fit"](port, [(TEXTS, torch.tensor(targets))])
    assert_same(model, port, text(*TEXTS))

    plain = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    ports.convert(plain, to="torch", out=out, force=True)
    assert not (out / "vocabularies.json").exists()


def test_text_is_compared_and_not_exported(tmp_path):
    model = classifier()
    ported = convert(model, example=TEXTS)
    assert ports.compare(model, ported.folder).ok
    ported.model.get_submodule(model.layers[0].name).standardize = (str.lower,)
    assert not ports.compare(model, ported.model).ok
    for either in (model, ported.folder):
        with pytest.raises(PortsError, match="takes or gives text"):
            ports.export_onnx(either, tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="Expected text"):
        ported.model(["fine", None])


def test_one_wrong_id_in_a_large_vocabulary_is_found():
    lookup = layers.StringLookup(vocabulary=[f"word{n}" for n in range(3000)], name="lookup")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup])
    port = convert(model).model
    port.lookup.ids["word1717"] += 1
    assert not ports.compare(model, port).ok


def test_buckets_are_exported(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Discretization([-1.0, 0.1, 40.0])])
    assert ports.export_onnx(model, tmp_path / "model.onnx").ok


def test_a_feature_space_with_a_closed_vocabulary():
    space = keras.utils.FeatureSpace
    features = {
        "type": space.string_categorical(num_oov_indices=0),
        "code": space.integer_hashed(5),
        "age": space.float_discretized(3),
    }
    rows = {"code": ROWS["id"], "age": ROWS["age"], "type": text(*"abcab")[:, None]}
    space = space(features, crosses=[("type", "age")], crossing_dim=4)
    space.adapt(tf.data.Dataset.from_tensors(rows), verbose=0)
    model = keras.Model(space.get_inputs(), layers.Dense(2)(space.get_encoded_features()))
    model.compile("sgd", "mse")
    ported = convert(randomize(model))
    assert_same(model, ported.model, rows)

    inputs = {name: x if name == "type" else torch.tensor(x) for name, x in rows.items()}
    fit = runpy.run_path(ported.folder / "training.py")["fit"]
    expected = model.test_on_batch(rows, np.ones((5, 2), "float32"))
    history = fit(ported.model, [(inputs, torch.ones(5, 2))])
    assert history["loss"] == pytest.approx([expected], 1e-5)
    with pytest.raises(ValueError, match="not in the vocabulary"):
        ported.model(**inputs | {"type": [["z"]] * 5})


def test_sentences_grow_until_a_convolution_takes_them():
    steps = [adapted(keras), layers.Embedding(20, 2), layers.Conv1D(2, 25)]
    model = randomize(keras.Sequential([keras.Input((), dtype="string"), *steps]))
    ported = convert(model)
    assert ported.report.checked_rows > 100
    assert_same(model, ported.model, text(" ".join(CORPUS * 2), "bad"))


def test_string_ops_in_a_subclassed_model():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.colours = layers.StringLookup(vocabulary=COLOURS)
            self.words, self.dense = adapted(keras, output_mode="multi_hot"), layers.Dense(2)

        def call(self, pair):
            return self.colours(tf.strings.lower(pair[:, 0])), self.dense(self.words(pair[:, 1:]))

    model, rows = Pair(), text(["RED", "not bad"], ["grün", "A film"], ["GRÜN", ""])
    assert_same(model, convert(model, example=rows[:1]).model, rows)


def test_what_has_no_port_is_refused_by_name():
    def shortened(x):
        return tf.strings.substr(x, 0, 5)

    x = keras.Input((1,), dtype="string")
    outputs = [
        adapted(keras, standardize=shortened)(x),
        adapted(keras, ragged=True)(x),
        layers.Lambda(tf.strings.length, output_shape=(1,))(x),
        layers.Flatten()(x),
    ]
    with pytest.raises(PortsError) as caught:
        convert(keras.Model(x, outputs))
    for words in ("function shortened, it uses TensorFlow's Substr", "ragged", "StringLength"):
        assert words in str(caught.value)
    with pytest.raises(PortsError, match="takes text, and the example has numbers"):
        convert(classifier(), example=np.ones(3))


def test_a_value_on_a_boundary_must_be_in_the_bucket_above(monkeypatch):
    bucketize = torch.bucketize
    monkeypatch.setattr(torch, "bucketize", lambda x, edges, right: bucketize(x, edges))
    with pytest.raises(MismatchError, match="on the buckets' boundaries"):
        convert(keras.Sequential([keras.Input((1,)), layers.Discretization([0.3, 0.7])]))


def vectorizing():
    return adapted(keras, output_sequence_length=7), "string"


FAULTS = [
    (vectorizing, "text.encode().lower().decode()", "text.lower()"),
    (vectorizing, r'r"[^ \t\n\v\f\r]+"', r'r"\S+"'),
    (vectorizing, "[!-/:-@", "[!-&(-/:-@"),
    (vectorizing, "row[:length]", "row[-length:]"),
    (lambda: (layers.Hashing(99), "string"), "range(0, last, 64)", "range(0, last + 1, 64)"),
    (lambda: (layers.Hashing(99), "int64"), "int(value)", "int(float(value))"),
    (lambda: (layers.Hashing(99, "-"), "string"), "value == self.mask_value", "False"),
    (
        lambda: (layers.IntegerLookup(vocabulary=[5], num_oov_indices=3), "int64"),
        "value % self",
        "abs(value) % self",
    ),
]


@pytest.mark.parametrize(("make", "right", "wrong"), FAULTS, ids=[row[2] for row in FAULTS])
def test_a_planted_fault_is_caught(make, right, wrong, monkeypatch):
    definitions = helpers.compat("torch_impl")
    (name,) = (name for name, each in definitions.items() if right in each.source)
    faulty = helpers.Definition(definitions[name].source.replace(right, wrong))
    monkeypatch.setitem(definitions, name, faulty)
    layer, dtype = make()
    x = keras.Input((1,), dtype=dtype)
    with pytest.raises(MismatchError, match="differs"):
        convert(keras.Model(x, layer(x)))

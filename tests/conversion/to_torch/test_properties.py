"""Random layer options and random graphs, against Keras itself."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.conversion.to_torch.porting import VERSIONS, check, noise
from tests.properties import examples

one = st.sampled_from


@st.composite
def windows(draw, ranks=(1, 2, 3)):
    """(rank, options, input shape), with odd, even and open sizes."""
    rank = draw(one(ranks))

    def per_axis(*values):
        return draw(st.tuples(*[one(values)] * rank))

    options = {
        "strides": per_axis(1, 2, 3),
        "padding": draw(one(["same", "same", "valid"])),
        "data_format": draw(one(["channels_last", "channels_last", "channels_first"])),
    }
    spatial = per_axis(9, 10, 11, None) if rank < 3 else per_axis(9, 10)
    shape = (*spatial, 4) if options["data_format"] == "channels_last" else (4, *spatial)
    return rank, per_axis(1, 2, 3, 4), options, shape


def runs_in(k, options):
    """Keras 2 takes the channels first on a CPU only through oneDNN, which is off."""
    return k is VERSIONS["keras3"] or options["data_format"] == "channels_last"


@given(st.data(), one(["Conv", "DepthwiseConv", "SeparableConv"]), st.booleans())
def test_convolutions(k, data, kind, bias):
    rank, size, options, shape = data.draw(windows((1, 2, 3) if kind == "Conv" else (1, 2)))
    assume(runs_in(k, options))
    if kind == "Conv":
        options |= {"filters": 6, "groups": data.draw(one([1, 1, 2]))}
        if rank == 1 and options["data_format"] == "channels_last" and data.draw(st.booleans()):
            options["padding"] = "causal"
    else:
        options |= {"depth_multiplier": data.draw(one([1, 2])), "strides": options["strides"][0]}
        options |= {"filters": 5} if kind == "SeparableConv" else {}
    if data.draw(st.booleans()):
        options |= {"strides": 1, "dilation_rate": 2}
    layer = getattr(k.layers, f"{kind}{rank}D")(kernel_size=size, use_bias=bias, **options)
    check(k, layer, shape)


@given(windows(), st.data())
def test_transposed_convolutions(k, window, data):
    rank, size, options, shape = window
    if data.draw(st.booleans()):
        options["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in options["strides"]]
    layer = getattr(k.layers, f"Conv{rank}DTranspose")(3, size, **options)
    try:
        layer(noise(1, *(size or 9 for size in shape)))
    except Exception:  # TensorFlow rejects some output paddings
        assume(False)
    check(k, layer, shape)


@given(windows(), one(["MaxPooling", "AveragePooling"]))
def test_pools(k, window, kind):
    rank, size, options, shape = window
    assume(runs_in(k, options))
    # There TensorFlow's 3-D pools shift their windows and give no gradient, and the check fails.
    skips = any(np.greater(options["strides"], size))
    assume(not (rank == 3 and options["padding"] == "same" and skips))
    layer = getattr(k.layers, f"{kind}{rank}D")(size, **options)
    check(k, lambda x: layer(x - 3), shape)  # negative, so that padding with zeros would show


@examples(20)
@given(st.data(), one(["SimpleRNN", "LSTM", "GRU"]), st.booleans(), st.booleans())
def test_recurrent_layers(k, data, kind, masked, started):
    flags = "return_sequences", "return_state", "go_backwards", "use_bias"
    options = {flag: data.draw(st.booleans(), label=flag) for flag in flags}
    options["activation"] = data.draw(one(["tanh", "tanh", "relu"]))
    if kind != "SimpleRNN":
        options["recurrent_activation"] = data.draw(one(["sigmoid", "sigmoid", "hard_sigmoid"]))
    if kind == "GRU":
        options["reset_after"] = data.draw(st.booleans())
    layer, states = getattr(k.layers, kind)(3, **options), 2 if kind == "LSTM" else 1
    if (merge := data.draw(one(["", "", "concat", "concat", "ave", None]))) != "" and not options[
        "go_backwards"
    ]:
        layer, states = k.layers.Bidirectional(layer, merge_mode=merge), 2 * states

    def function(x):
        start = [k.layers.Dense(3)(x[:, 1]) for _ in range(states)] if started else None
        return layer(k.layers.Masking()(x) if masked else x, initial_state=start)

    x = noise(4, 6, 2)
    x[0, :2] = x[1, 4:] = x[2, 3] = 0
    check(k, function, (None, 2), arrays=[x])


@examples(15)
@given(st.data(), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_attention(k, data, masked, causal, scores, cross):
    dropout = data.draw(one([0.0, 0.2]))
    if multi_head := data.draw(one([True, True, False])):
        sizes = data.draw(one([{"key_dim": 3}, {"key_dim": 3}, {"key_dim": 2, "value_dim": 5}]))
        layer = k.layers.MultiHeadAttention(
            2, **sizes, dropout=dropout, use_bias=data.draw(st.booleans())
        )
    else:
        layer = data.draw(
            one(
                [
                    lambda: k.layers.Attention(dropout=dropout),
                    lambda: k.layers.Attention(use_scale=True, score_mode="concat"),
                    lambda: k.layers.AdditiveAttention(),
                ]
            )
        )()

    def function(a, b):
        query, value = (k.layers.Embedding(9, 6, mask_zero=masked)(ids) for ids in (a, b))
        tensors = [query, value if cross else query]
        options = {"use_causal_mask": causal, "return_attention_scores": scores}
        return [layer(*(tensors if multi_head else [tensors]), **options), value]

    ids = np.random.default_rng(0).integers(0, 9, (2, 4, 5), np.int32)
    ids[:, 0, :2] = ids[:, 1, 3:] = 0
    check(k, function, (None,), (None,), arrays=list(ids))


def _steps(layers):
    """Each keeps the shape (6, 6, 4), so any can follow any, and each has its own layout needs."""
    return [
        lambda x, _: layers.Conv2D(4, 3, padding="same", activation="tanh")(x),
        lambda x, _: layers.Dense(4)(x),
        lambda x, _: layers.BatchNormalization()(x),
        lambda x, _: layers.BatchNormalization(axis=1)(x),
        lambda x, _: layers.LayerNormalization(axis=2)(x),
        lambda x, _: layers.ReLU()(x),
        lambda x, _: layers.Softmax(axis=1)(x),
        lambda x, _: layers.Permute((2, 1, 3))(x),
        lambda x, _: layers.Reshape((6, 6, 4))(layers.Permute((3, 1, 2))(x)),
        lambda x, _: layers.UpSampling2D()(layers.MaxPooling2D()(x)),
        lambda x, _: layers.Conv2D(4, 3)(layers.ZeroPadding2D()(x)),
        lambda x, _: layers.Reshape((6, 6, 4))(layers.Dense(144)(layers.Flatten()(x))),
        lambda x, y: layers.Add()([x, y]),
        lambda x, y: layers.Multiply()([x, layers.GlobalAveragePooling2D()(y)]),
        lambda x, y: layers.Concatenate()([x, y])[..., 2:6],
        lambda x, y: layers.Cropping2D(((2, 4), (0, 0)))(layers.Concatenate(axis=1)([x, y])),
    ]


@given(
    st.lists(
        st.tuples(st.integers(0, 15), st.integers(1, 3), st.integers(1, 4)), min_size=2, max_size=6
    ),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_graphs(k, recipe, repeats, nested, keep_layout):
    """A random block, repeated so that it folds, either flat or as nested models."""
    steps = _steps(k.layers)

    def block(x):
        values = [x] * 4
        for step, first, second in recipe:
            values.append(steps[step](values[-first], values[-second]))
        return layers_sum([values[-1], values[-2], x])

    def layers_sum(values):
        return k.layers.Add()(values)

    def function(x):
        outputs = []
        for _ in range(repeats):
            inner = k.Input((6, 6, 4))
            outputs.append(x := k.Model(inner, block(inner))(x) if nested else block(x))
        return [outputs[0], k.layers.Dense(3)(k.layers.Flatten()(x))]

    check(k, function, (6, 6, 4), keep_layout=keep_layout).assert_lints()

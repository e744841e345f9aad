"""The layers of `keras.layers`, and samples of them.

The list is every public subclass of `Layer` in the installed Keras, once, under its own name. A
layer counts only if its port also trains as it does, so that its report has no finding.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from benchmarks.coverage import Outcome
from benchmarks.keras_lists import NO_SAMPLE, Calling, outcome_for

EXCLUDED = {
    "Layer": "it is an abstract base",
    "Wrapper": "it is an abstract base",
    "FlaxLayer": "it holds a model of another framework, and no computation of Keras's",
    "JaxLayer": "it holds a model of another framework, and no computation of Keras's",
    "TorchModuleWrapper": "it holds a model of another framework, and no computation of Keras's",
    "TFSMLayer": "it holds a SavedModel, and no computation of Keras's",
}


def names() -> list[str]:
    classes = [item for item in vars(layers).values() if inspect.isclass(item)]
    found = {item.__name__ for item in classes if issubclass(item, keras.Layer)}
    return sorted(found - EXCLUDED.keys())


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str = "float32"
    name: str | None = None


VECTOR, SEQUENCE, IMAGE, VOLUME = Input((5,)), Input((7, 4)), Input((7, 6, 4)), Input((5, 4, 6, 2))
PIXELS, SOUND = Input((12, 10, 3), name="pixels"), Input((96,))
IDS, TEXT = Input((4,), "int32"), Input((1,), "string")
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}


@dataclass(frozen=True)
class Sample:
    """`apply` gets the layer's class and the inputs."""

    inputs: tuple[Input, ...]
    apply: Callable[..., Any]


def on(x: Input, *args: Any, **kwargs: Any) -> Sample:
    """The layer with these arguments, on one input."""
    return Sample((x,), lambda kind, x: kind(*args, **kwargs)(x))


def on_a_pair(x: Input, *args: Any, **kwargs: Any) -> Sample:
    return Sample((x, x), lambda kind, x, y: kind(*args, **kwargs)([x, y]))


def attending(*args: Any, causal: bool = False, **kwargs: Any) -> Sample:
    return Sample(
        (SEQUENCE, SEQUENCE),
        lambda kind, x, y: kind(*args, **kwargs)(x, y, use_causal_mask=causal),
    )


def wrapping(x: Input, make_inner: Callable[[], Any], **kwargs: Any) -> Sample:
    return Sample((x,), lambda kind, x: kind(make_inner(), **kwargs)(x))


def there_and_back(kind: type, ids: Any) -> Any:
    embedding = kind(6, 3)
    return embedding(keras.ops.tanh(embedding(ids)), reverse=True)


def with_boxes(kind: type, image: Any, boxes: Any) -> Any:
    given = {"images": image, "bounding_boxes": {"boxes": boxes, "labels": boxes[..., 0]}}
    return keras.tree.flatten(kind(9, bounding_box_format="xyxy")(given))


def for_each_rank(rank: int) -> dict[str, list[Sample]]:
    x = BY_RANK[rank]
    windows = [on(x, 2), on(x, 3, 2, "same")]
    convolutions = [on(x, 3, 2, activation="tanh"), on(x, 3, 3, 2, "same")]
    found = {
        "AdaptiveAveragePooling{}D AdaptiveMaxPooling{}D": [on(x, 3)],
        "AveragePooling{}D MaxPooling{}D": windows,
        "Conv{}D Conv{}DTranspose SeparableConv{}D": convolutions,
        "DepthwiseConv{}D": [on(x, 3, 2, "same", depth_multiplier=2)],
        "ConvLSTM{}D": [on(Input((3, *x.shape)), 2, 3, padding="same", return_sequences=True)],
        "Cropping{}D ZeroPadding{}D": [on(x, 1)],
        "GlobalAveragePooling{}D GlobalMaxPooling{}D UpSampling{}D": [on(x)],
        "SpatialDropout{}D": [on(x, 0.3)],
    }
    return {names.replace("{}", str(rank)): samples for names, samples in found.items()}


SAMPLES: dict[str, list[Sample]] = {
    **for_each_rank(1),
    **for_each_rank(2),
    **for_each_rank(3),
    """BatchNormalization ELU Flatten Identity LayerNormalization LeakyReLU PReLU ReLU
    RMSNormalization Softmax UnitNormalization""": [on(IMAGE)],
    "Add Average Concatenate Maximum Minimum Multiply Subtract": [on_a_pair(IMAGE)],
    "AlphaDropout Dropout GaussianDropout GaussianNoise": [on(IMAGE, 0.3)],
    "AdditiveAttention Attention": [on_a_pair(SEQUENCE, use_scale=True)],
    "Dense TernaryDense": [on(SEQUENCE, 3, activation="tanh")],
    "GRU LSTM SimpleRNN": [on(SEQUENCE, 3, return_sequences=True)],
    "GRUCell LSTMCell SimpleRNNCell": [Sample((SEQUENCE,), lambda kind, x: layers.RNN(kind(3))(x))],
    "Activation": [on(IMAGE, "gelu")],
    "ActivityRegularization": [on(VECTOR, l2=0.1)],
    "Bidirectional": [wrapping(SEQUENCE, lambda: layers.GRU(3))],
    "Dot": [on_a_pair(SEQUENCE, 2, normalize=True)],
    "EinsumDense": [on(SEQUENCE, "abc,cde->abde", (None, 2, 3), bias_axes="de")],
    "Embedding": [on(IDS, 6, 3)],
    "GroupNormalization": [on(IMAGE, 2)],
    "GroupedQueryAttention": [attending(3, 4, 2), attending(3, 4, 2, 0.2, causal=True)],
    "InputLayer": [
        Sample((VECTOR,), lambda kind, x: keras.Sequential([kind((5,)), layers.ELU()])(x))
    ],
    "Lambda": [on(VECTOR, lambda x: x * keras.ops.tanh(x))],
    "Masking": [Sample((SEQUENCE,), lambda kind, x: layers.GRU(3)(kind()(x)))],
    "MultiHeadAttention": [attending(2, 3), attending(2, 3, dropout=0.2, causal=True)],
    "Normalization": [on(IMAGE, mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])],
    "Permute": [on(IMAGE, (3, 1, 2))],
    "RepeatVector": [on(VECTOR, 3)],
    "Reshape": [on(IMAGE, (-1, 8))],
    "ReversibleEmbedding": [Sample((IDS,), there_and_back)],
    "RNN": [wrapping(SEQUENCE, lambda: layers.GRUCell(3), return_sequences=True)],
    "SpectralNormalization": [
        wrapping(VECTOR, lambda: layers.Dense(3)),
        wrapping(IMAGE, lambda: layers.Conv2D(3, 2), power_iterations=2),
    ],
    "StackedRNNCells": [
        Sample(
            (SEQUENCE,),
            lambda kind, x: layers.RNN(kind([layers.GRUCell(3), layers.LSTMCell(2)]))(x),
        )
    ],
    "TimeDistributed": [wrapping(IMAGE, lambda: layers.Conv1D(3, 2))],
    # Text, tables and sound
    "CategoryEncoding": [on(IDS, 6), on(IDS, 6, "count")],
    "Discretization": [on(VECTOR, [-1.0, 0.0, 0.5])],
    "HashedCrossing": [on_a_pair(Input((1,), "int32"), 7)],
    "Hashing": [on(IDS, 7), on(TEXT, 7)],
    "IntegerLookup": [on(IDS, vocabulary=[3, 1, 40])],
    "StringLookup": [on(TEXT, vocabulary=["red", "Blue!"])],
    "TextVectorization": [on(TEXT, vocabulary=["red", "blue", "sea"], output_sequence_length=4)],
    "MelSpectrogram": [on(SOUND, 32, 16, num_mel_bins=6)],
    "STFTSpectrogram": [on(Input((96, 1)), "magnitude", 32, 16)],
    # Images
    """AugMix AutoContrast CutMix MixUp Mosaic RandAugment RandomElasticTransform
    RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert
    RandomPerspective""": [on(PIXELS)],
    """RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomRotation
    RandomSaturation RandomSharpness RandomZoom Rescaling""": [on(PIXELS, 0.3)],
    "RandomShear RandomTranslation Solarization": [on(PIXELS, 0.2, 0.3)],
    "CenterCrop RandomCrop Resizing": [on(PIXELS, 7, 6)],
    "ContrastLimitedAdaptiveHistogramEqualization": [on(PIXELS, tile_grid_size=(2, 2))],
    # By itself it makes a cycle in a Functional model.
    "Equalization": [Sample((PIXELS,), lambda kind, x: Calling(kind())(x))],
    "MaxNumBoundingBoxes": [Sample((PIXELS, SEQUENCE), with_boxes)],
    "Pipeline": [wrapping(PIXELS, lambda: [layers.Rescaling(0.1), layers.RandomFlip()])],
    "RandomColorJitter": [on(PIXELS, (0, 255), 0.2, 0.3, 0.4, 0.1)],
    "RandomPosterization": [on(PIXELS, (2, 6))],
}


def model_of(name: str, sample: Sample) -> keras.Model:
    inputs = [keras.Input(x.shape, dtype=x.dtype, name=x.name) for x in sample.inputs]
    outputs = sample.apply(getattr(layers, name), *inputs)
    return keras.Model(inputs if len(inputs) > 1 else inputs[0], outputs)


def run(name: str, read_only: bool) -> list[Outcome]:
    samples = next((found for alike, found in SAMPLES.items() if name in alike.split()), [])
    outcomes = [outcome_for(functools.partial(model_of, name, s), read_only) for s in samples]
    return outcomes or [NO_SAMPLE]

"""The functions that make a Functional model become the port's classes."""

import pytest

from tests.conversion.to_torch.porting import convert

UNET = """
import {library} as keras

layers = keras.layers

def conv(x, filters):
    return layers.Conv2D(filters, 3, padding="same")(x)

def conv_block(x, filters):
    return conv(layers.BatchNormalization()(conv(x, filters)), filters)

def decoder_block(x, skip, filters):
    return conv_block(layers.concatenate([layers.UpSampling2D()(x), skip]), filters)

def build():
    image = keras.Input((6, 8, 3))
    skip = conv_block(image, 4)
    x = decoder_block(conv_block(layers.MaxPooling2D()(skip), 7), skip, 5)
    return keras.Model(image, layers.Conv2D(2, 1, name="mask")(x))
"""

TOWERS = """
import keras
from keras import layers

def mlp(x, units, name):
    x = layers.Dense(units, activation="tanh", name=f"{name}_up")(x)
    return layers.Dense(4, name=f"{name}_down")(x)

def gated(x, shared):
    return x * shared(x)

def encode(x):
    x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(x)
    return layers.GRU(4)(x)

def build():
    features = keras.Input((4,))
    tower = keras.Model(features, mlp(mlp(features, 3, "first"), 5, "second"), name="tower")
    ids, shared = keras.Input((5,), dtype="int32"), layers.Dense(4, name="gate")
    x = encode(layers.Embedding(9, 3, mask_zero=True)(ids))
    return keras.Model(ids, tower(gated(x, shared)) - gated(tower(x), shared))
"""


def ported_from(folder, code):
    (folder / "net.py").write_text(code)
    return convert(f"{folder / 'net.py'}:build")


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_each_function_of_several_layers_is_a_class(tmp_path, library):
    ported = ported_from(tmp_path, UNET.format(library=library))
    model = ported.model
    blocks = model.conv_block, model.conv_block_2, model.decoder_block.conv_block
    assert {type(block).__name__ for block in blocks} == {"ConvBlock"}
    assert [block.conv_2.out_channels for block in blocks] == [4, 7, 5]
    assert list(dict(model.conv_block.named_children())) == ["conv", "norm", "conv_2"]
    assert "filters: int" in ported.code
    assert "x: torch.Tensor, skip: torch.Tensor" in ported.code
    paths = {layer.keras: layer.torch for layer in ported.report.layers}
    assert paths["mask"] == "mask"
    assert sum(name.startswith("conv2d") for name in paths) == 6


def test_names_and_sharing_survive_in_nested_models_and_beside_masks(tmp_path):
    ported = ported_from(tmp_path, TOWERS)
    assert type(ported.model.encode).__name__ == "Encode"
    assert type(ported.model.tower.second).__name__ == "Mlp"
    paths = {layer.keras: layer.torch for layer in ported.report.layers}
    assert paths["second_up"] == "tower.second.up"
    assert paths["gate"] == "gate"

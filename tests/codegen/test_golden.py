"""The generated `model.py` files are frozen, so that each change in them is a chosen one.

`pytest tests/codegen --update-golden` rewrites them. Read the diff before you commit it.
"""

from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import torch

import ports
from ports.checking import worker
from tests.codegen import keras_models, torch_models
from tests.conversion.to_keras.porting import randomize as randomize_torch
from tests.conversion.to_torch.porting import noise, this_process
from tests.conversion.to_torch.porting import randomize as randomize_keras

GOLDEN = Path(__file__).parent / "golden"
TRANSFORMER = {"num_layers": 2, "d_model": 8, "num_heads": 2, "dff": 12}
VIT = {"image_size": 12, "patch_size": 4, "dim": 8, "depth": 2, "heads": 2, "num_classes": 5}


def functional(model):
    return {"model": randomize_keras(model), "to": "torch"}


def subclassed(model, example, **options):
    model(example)  # makes its weights
    return {"model": randomize_keras(model), "to": "torch", "example": example, **options}


def module(model, *input_shape):
    return {"model": randomize_torch(model), "to": "keras", "input_shape": list(input_shape)}


def class_in_file(name, *input_shape, **args):
    model = f"{torch_models.__file__}:{name}"
    return {"model": model, "to": "keras", "input_shape": list(input_shape), "args": args}


def padded_tokens(length):
    tokens = np.random.default_rng(length).integers(1, 17, (2, length), dtype=np.int32)
    tokens[0, -2:] = 0
    return tokens


# Each case makes the arguments of `ports.convert`.
CASES = {
    "cnn_to_torch": lambda: functional(keras_models.cnn()),
    "resnet_to_torch": lambda: functional(keras_models.resnet()),
    "densenet_to_torch": lambda: functional(keras_models.densenet()),
    "mlp_to_torch": lambda: subclassed(
        keras_models.MLP(depth=4, width=8, num_classes=3), noise(2, 6)
    ),
    "recurrent_to_torch": lambda: functional(keras_models.forecaster()),
    "masked_bilstm_to_torch": lambda: functional(keras_models.masked_bilstm()),
    "shared_layer_to_torch": lambda: functional(keras_models.siamese()),
    "dict_outputs_to_torch": lambda: functional(keras_models.two_heads()),
    "bare_weights_to_torch": lambda: functional(keras_models.bare_weights()),
    "normalization_to_torch": lambda: {"model": keras_models.normalized_regressor(), "to": "torch"},
    "transformer_to_torch": lambda: subclassed(
        keras_models.Transformer(**TRANSFORMER, input_vocab_size=19, target_vocab_size=17),
        [padded_tokens(7), padded_tokens(5)],
        input_shape=["?7:int32", "?5:int32"],
    ),
    "unet_to_torch": lambda: subclassed(
        keras_models.UNet(num_classes=2, base_filters=4, depth=2), noise(2, 12, 12, 3)
    ),
    "vit_to_torch": lambda: subclassed(keras_models.ViT(**VIT), noise(2, 12, 12, 3)),
    "cnn_to_keras": lambda: module(torch_models.CNN(), "1,14,14"),
    "resnet_to_keras": lambda: module(torch_models.ResNet(), "3,12,12"),
    "densenet_to_keras": lambda: module(torch_models.DenseNet(), "3,8,8"),
    "mlp_to_keras": lambda: class_in_file(
        "MLP", "6", in_features=6, width=8, depth=4, num_classes=3
    ),
    "recurrent_to_keras": lambda: module(torch_models.TextClassifier(), "?7:int64"),
    "dict_outputs_to_keras": lambda: module(torch_models.Matcher(), "7", "7"),
    "size_condition_to_keras": lambda: module(torch_models.Truncating(), "?9,4"),
    "gpt_to_keras": lambda: class_in_file(
        "GPT", "?7:int64", vocab_size=19, block_size=32, n_layer=2, n_head=2, n_embd=12
    ),
    "llama_to_keras": lambda: class_in_file(
        "Llama",
        "?7:int64",
        vocab_size=19,
        hidden_size=12,
        num_layers=2,
        num_heads=3,
        intermediate_size=20,
    ),
    "transformer_to_keras": lambda: class_in_file(
        "Transformer", "?7:int64", "?5:int64", **TRANSFORMER, src_vocab_size=19, tgt_vocab_size=17
    ),
    "unet_to_keras": lambda: class_in_file(
        "UNet", "3,12,12", in_channels=3, num_classes=2, base_channels=4
    ),
    "vit_to_keras": lambda: class_in_file("ViT", "3,12,12", **VIT),
}


@pytest.mark.parametrize("case", CASES)
def test_the_generated_code_is_unchanged(case, tmp_path, request):
    keras.backend.clear_session()  # or layers' automatic names depend on the tests before
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    with mock.patch.object(worker, "process", this_process):
        ports.convert(**CASES[case](), out=tmp_path)

    code, golden = (tmp_path / "model.py").read_text(), GOLDEN / f"{case}.py.txt"
    if request.config.getoption("--update-golden"):
        golden.write_text(code)
    assert code == golden.read_text(), "If this change is meant, run again with --update-golden."

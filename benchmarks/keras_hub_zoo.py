"""How many of KerasHub's backbones convert to PyTorch, as they are.

    python -m benchmarks.keras_hub_zoo [text|image] [NAME...] [--out FOLDER] [--fixed-sizes]

Every backbone class that KerasHub exports is made small by a rule on its parameters' names, and
given random weights. Its port is then compared with it at lengths and paddings that the conversion
did not see. A backbone is one for text if it needs a vocabulary.
"""

import argparse
import importlib.util
import inspect
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np
import torch

import ports
from benchmarks.coverage import Outcome, Results, Status, WrongResultError, outcome_of, show, worst

VOCABULARY, IMAGE, WIDTH, DEPTH = 61, 32, 64, 2
# The first pattern that matches a whole name gives its value. These also replace a default.
SHRUNK: dict[str, Any] = {
    r"(image|position_embedding)_shape": (IMAGE, IMAGE, 3),
    r"sliding_window(_size)?": 6,
    r"use_sliding_window_attention": True,
    r"top_k": 2,
    r"linear_num_\w+_heads": 2,
    r"linear_\w+_head_dim": 8,
    r"hidden_dims": [16, WIDTH],
    r"stackwise_\w*coefficients": [1.0] * DEPTH,
}
# These are only for parameters without a default.
REQUIRED: dict[str, Any] = {
    r"\w*vocab\w*": VOCABULARY,
    r"\w*key_value_heads": 2,
    r"stackwise_num_filters|hidden_sizes": [64, 2 * 64],  # ResNet takes no other start
    r"intermediate_size": [48] * DEPTH,
    r"stackwise_block_types": ["v1"] * DEPTH,
    r"stackwise_\w*put_filters": [16, WIDTH],
    r"stackwise_\w*excite_ratios": [0.5] * DEPTH,
    r"stackwise_(num_)?strides": [1, 2],
    r"dilation_rates": [2, 3],
    r"\w*pooling_key": "P3",
    r"upsampling_size": 8,
    r"(stackwise_kernel|layerwise_patch)_sizes": [3] * DEPTH,
    r"stem_(kernel_size|strides)": 2,
    r"window_size": 4,
    r"stackwise_conv_filters": [[16, 16], [WIDTH, WIDTH]],
    r"stackwise_pooling": [True, False],
    r"(stackwise|layerwise)_\w+|depths": [2] * DEPTH,
    r"input_conv_filters": [64],
    r"input_conv_kernel_sizes": [3],
    r"\w*layer_types": ["sliding_attention", "full_attention"],
    r"\w*layer_enabled_list": [True, False],
    r"\w*layer_indices": [1],
    r"\w*num_\w*layers\w*": DEPTH,
    r"\w*heads|num_experts|num_classes|num_frames|altup_num_inputs": 4,
    r"\w*head_(dim|size)": WIDTH // 4,
    r"\w*patch_size|\w*_rank|\w*per_layer_input": 8,
    r"\w*(intermediate|mlp)_(dim|size)": 48,
    r"\w*(hidden|embed|embedding|filter|projection|stem)_(dim|size|filters)": WIDTH,
    r"image_size": IMAGE,
    r"max_\w*(length|embeddings)": 64,
    r"min_level": 2,
    r"max_level": 3,
    r"pad_token_id": 0,
    r"rope_theta": 10000.0,
    r"partial_rotary_factor": 1.0,
    r"\w*epsilon": 1e-6,
    r"\w*(dropout|drop_path)\w*": 0.1,
    r"\w*bias": True,
    r"\w*activation": "gelu",
    r"block_type": "basic_block",
}
# A part that is a backbone itself: the one of the same family, or else of this one.
PARTS = {"vision_encoder": "VisionEncoder", "text_encoder": "TextEncoder"}
ANY_IMAGE_ENCODER = "ResNetBackbone"
LENGTHS, LONG_LENGTHS = (1, 13, 41, 64), (1201, 1500)  # sound needs the long ones
LIMIT = 1e-4  # of the largest output


def backbones() -> dict[str, type]:
    """Each class once, without the bases, which take any arguments."""
    found: dict[type, str] = {}
    for name, kind in vars(keras_hub.models).items():
        is_backbone = isinstance(kind, type) and issubclass(kind, keras_hub.models.Backbone)
        if is_backbone and "args" not in inspect.signature(kind.__init__).parameters:
            found.setdefault(kind, name)
    return {name: kind for kind, name in found.items()}


def _parameters(kind: type) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    return [item for item in parameters if item.kind is not item.VAR_KEYWORD]


def domain_of(kind: type) -> str:
    required = (item.name for item in _parameters(kind) if item.default is item.empty)
    return "text" if any("vocab" in name for name in required) else "image"


def shrunk(kind: type) -> Any:
    arguments = {}
    for parameter in _parameters(kind):
        name, is_required = parameter.name, parameter.default is parameter.empty
        rules = SHRUNK | REQUIRED if is_required else SHRUNK
        if pattern := next((rule for rule in rules if re.fullmatch(rule, name)), None):
            arguments[name] = rules[pattern]
        elif is_required:
            arguments[name] = shrunk(_part(kind, name))
    return kind(**arguments)


def _part(kind: type, parameter: str) -> type:
    own = kind.__name__.replace("Backbone", PARTS.get(parameter, "?"))
    name = ANY_IMAGE_ENCODER if parameter == "image_encoder" else own
    if name not in backbones():
        raise LookupError(f"no rule gives its {parameter}")
    return backbones()[name]


def randomised(kind: type) -> Any:
    keras.utils.set_random_seed(0)
    model, random = shrunk(kind), np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight + random.normal(0, 0.1, weight.shape).astype(weight.dtype))
    return model


def answers(model: Any) -> list[tuple[Any, Any]]:
    """Inputs and outputs, at each length that it takes. Raises its error if there is none."""
    found, errors = [], []
    for lengths in (LENGTHS, LONG_LENGTHS):
        for inputs in (inputs_of(model, length) for length in lengths):
            try:
                found.append((inputs, model(inputs, training=False)))
            except Exception as error:
                errors.append(error)
        if found:
            return found
    raise errors[1]


def inputs_of(model: Any, length: int) -> Any:
    """Three rows: one full, one padded on the right, and one on the left."""
    random = np.random.default_rng(length)

    def drawn(spec: Any) -> np.ndarray:
        is_image = len(spec.shape) > 3
        own = length + 2 if "encoder" in spec.name else length
        shape = (3, *(size or (IMAGE if is_image else own) for size in spec.shape[1:]))
        if "mask" in spec.name:
            mask, padding = np.ones(shape, spec.dtype), shape[1] // 3
            mask[1, shape[1] - padding :] = mask[2, :padding] = 0
            return mask
        if "float" in spec.dtype:
            return random.normal(size=shape).astype(spec.dtype)
        return random.integers(0, VOCABULARY if "token" in spec.name else 2, shape, spec.dtype)

    return keras.tree.map_structure(drawn, model.input)


def compare(cases: list[tuple[Any, Any]], folder: Path) -> None:
    spec = importlib.util.spec_from_file_location("port", folder / "model.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    port = module.load()
    for inputs, expected in cases:
        tensors = keras.tree.map_structure(torch.from_numpy, inputs)
        with torch.no_grad():
            named = isinstance(tensors, dict)
            actual = port(**tensors) if named else port(*keras.tree.flatten(tensors))
        if isinstance(expected, dict) and set(expected) != set(actual):
            raise WrongResultError(f"its outputs are {list(actual)}")
        for a, b in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
            a, b = a.numpy().astype(float), np.asarray(b, float)
            if a.shape != b.shape or not np.abs(a - b).max() <= LIMIT * np.abs(b).max():
                raise WrongResultError(f"its output of shape {b.shape} differs")


def run(model: Any, cases: list[tuple[Any, Any]], folder: Path) -> Outcome:
    def convert_and_compare() -> None:
        ports.convert(model, to="torch", out=folder, keep_layout=True, force=True)
        compare(cases, folder)

    return outcome_of(convert_and_compare)


def measure(
    kinds: dict[str, type], folder: Path, fixed_sizes: bool
) -> tuple[Results, dict[str, str]]:
    """The outcomes, and why the rule gave no working model of the other classes."""
    results, unmade = {}, {}
    for name, kind in kinds.items():
        try:
            model = randomised(kind)
            cases = answers(model)
        except Exception as error:
            unmade[name] = f"{type(error).__name__}: {' '.join(str(error).split()):.120}"
            continue
        if fixed_sizes:  # the same layers, without a constructor to vary
            model = keras.Model(model.input, model.output)
        results[name] = [run(model, cases, folder / name)]
        print(f"{name}: {results[name][0].status.value}", file=sys.stderr, flush=True)
    return results, unmade


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("domain", nargs="?", choices=("text", "image"), help="both, if not given")
    parser.add_argument("names", nargs="*", help="only these classes")
    parser.add_argument("--out", type=Path, help="keep the ports here")
    parser.add_argument(
        "--fixed-sizes", action="store_true", help="give `build` no arguments, which is quicker"
    )
    options = parser.parse_args()
    statuses = set()
    with tempfile.TemporaryDirectory() as scratch:
        for domain in [options.domain] if options.domain else ("text", "image"):
            kinds = {
                name: kind
                for name, kind in backbones().items()
                if domain_of(kind) == domain and (name in options.names or not options.names)
            }
            results, unmade = measure(kinds, options.out or Path(scratch), options.fixed_sizes)
            if results:
                show(domain, results)
            print(f"  not made by the rule, and not counted: {len(unmade)}")
            for name, reason in unmade.items():
                print(f"    {name}: {reason}")
            statuses |= {worst(outcomes).status for outcomes in results.values()}
    return 1 if statuses - {Status.CONVERTED, Status.REFUSED} else 0


if __name__ == "__main__":
    sys.exit(main())

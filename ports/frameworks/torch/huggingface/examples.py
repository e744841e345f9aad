"""Inputs for a `transformers` model, by the names that its `forward` takes and by its config."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ports.errors import ModelError, PortsError, users_code
from ports.frameworks.torch.copies import copy_sharing_parameters
from ports.frameworks.torch.huggingface import pretrained_parts

ROWS, TOKENS, DECODER_TOKENS, SAMPLES, FRAMES = 3, 11, 6, 4000, 40
USUAL_SIDE = 224
PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")

Example = dict[str, np.ndarray]


def example_for(model: Any) -> Example:
    """The first that it runs on."""
    failure = "none of its inputs is a usual one"
    for example in _candidates(model):
        tensors = {name: torch.tensor(array) for name, array in example.items()}
        floats = {name: x.to(model.dtype) for name, x in tensors.items() if x.is_floating_point()}
        try:
            with torch.no_grad(), users_code():
                given = {name: x.to(model.device) for name, x in (tensors | floats).items()}
                copy = copy_sharing_parameters(model).eval()
                for part in pretrained_parts(copy):
                    part.config.use_cache = False
                copy(**given)
        except ModelError as error:
            failure = str(error)
        else:
            return example
    raise PortsError(
        f"No inputs could be made for {type(model).__name__}: {failure}",
        "Pass what its tokenizer or processor gives as --example, in an .npz file.",
    )


def _candidates(model: Any) -> Iterator[Example]:
    """Text beside its other input, as CLIP takes, or its main input alone."""
    takes, random = inspect.signature(model.forward).parameters, np.random.default_rng(0)
    config, main = model.config, model.main_input_name
    texts = [_text(config.get_text_config(), random)] if "input_ids" in takes else []
    others = [
        {name: random.normal(size=(ROWS, *shape)).astype("float32")}
        for name in ("pixel_values", "pixel_values_videos", "input_values", "input_features")
        if name in takes
        for shape in _shapes(name, config)
    ]
    both = [text | other for text, other in itertools.product(texts, others)]
    if main != "input_ids":
        examples = *others, *both, *texts
    elif has_placeholders(config):
        examples = *texts, *both, *others
    else:
        examples = *both, *texts, *others
    for example in examples:
        if config.is_encoder_decoder and "decoder_input_ids" in takes:
            ids = _ids(config.get_text_config(decoder=True), DECODER_TOKENS, random)
            example = example | {"decoder_input_ids": ids}
        yield {name: array for name, array in example.items() if name in takes}


def has_placeholders(config: Any) -> bool:
    """Whether images or sounds replace tokens of the text, which only its processor can place."""
    return any(PLACEHOLDER.fullmatch(key) for key in vars(config))


def _ids(config: Any, length: int, random: np.random.Generator) -> np.ndarray:
    """Without special tokens."""
    special = [value for name, value in vars(config).items() if name.endswith("_token_id")]
    ordinary = np.setdiff1d(np.arange(getattr(config, "vocab_size", 2)), [*_numbers(special)])
    return random.choice(ordinary, (ROWS, length))


def _numbers(items: list[Any]) -> Iterator[int]:
    for item in items:
        yield from _numbers(item) if isinstance(item, list) else [item] * isinstance(item, int)


def _text(config: Any, random: np.random.Generator) -> Example:
    """The first row is whole, and the others are padded at their ends."""
    ids, lengths = _ids(config, TOKENS, random), TOKENS - 2 * np.arange(ROWS)
    mask = (np.arange(TOKENS) < lengths[:, None]).astype("int64")
    if _is_token(pad := getattr(config, "pad_token_id", None), config):
        ids[mask == 0] = pad
    if _is_token(end := getattr(config, "eos_token_id", None), config) and end != pad:
        ids[np.arange(ROWS), lengths - 1] = end
    example = {"input_ids": ids, "attention_mask": mask}
    if (getattr(config, "type_vocab_size", None) or 0) > 1:
        example["token_type_ids"] = mask * (np.arange(TOKENS) > TOKENS // 2)
    return example


def _is_token(token: object, config: Any) -> bool:
    return isinstance(token, int) and 0 <= token < getattr(config, "vocab_size", 0)


def _shapes(name: str, config: Any) -> Iterator[tuple[int, ...]]:
    """Without the batch. A config does not say in which order a model wants these axes."""
    if name.startswith("pixel_values"):
        config = getattr(config, "vision_config", None) or config
        sides = np.broadcast_to(getattr(config, "image_size", None) or USUAL_SIDE, 2).tolist()
        image = getattr(config, "num_channels", 3), *sides
        yield from [(config.num_frames, *image)] if hasattr(config, "num_frames") else [image]
        return
    config = getattr(config, "audio_config", None) or config
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel"
    features = next(filter(None, (getattr(config, each, None) for each in names)), None)
    if not features:
        yield from [(SAMPLES,), (1, SAMPLES)]
    elif name == "input_values":
        yield from [(getattr(config, "max_length", FRAMES), features), (SAMPLES,)]
    else:
        yield from [(FRAMES, features), (features, FRAMES)]
        yield features, 2 * getattr(config, "max_source_positions", FRAMES)

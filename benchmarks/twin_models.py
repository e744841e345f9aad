"""Models of `transformers`, each with its twin in KerasHub, which needs Keras 3.15."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras_hub
import numpy as np
import transformers

HUB_NAMES = {
    "input_ids": "token_ids",
    "attention_mask": "padding_mask",
    "token_type_ids": "segment_ids",
}


@dataclass(frozen=True)
class Sizes:
    words: int = 97
    depth: int = 2
    heads: int = 4
    width: int = 32
    inner: int = 48
    positions: int = 64

    def for_hub(self, **more: Any) -> dict[str, Any]:
        sizes = {"vocabulary_size": self.words, "num_layers": self.depth}
        return sizes | {"hidden_dim": self.width, "intermediate_dim": self.inner} | more

    def for_config(self, **more: Any) -> dict[str, Any]:
        """The names that every config takes."""
        sizes = {"vocab_size": self.words, "num_hidden_layers": self.depth}
        sizes |= {"hidden_size": self.width, "num_attention_heads": self.heads}
        return sizes | {"max_position_embeddings": self.positions} | more


@dataclass(frozen=True)
class Twins:
    model: Any  # a class of `transformers`
    settings: Callable[[Sizes], dict[str, Any]]  # of its config, besides the usual ones
    hub: Callable[[Sizes], Any]

    def torch(self, sizes: Sizes, **changes: Any) -> Any:
        config = self.model.config_class(**sizes.for_config(**self.settings(sizes) | changes))
        return self.model(config).eval()


def text(sizes: Sizes, rows: int, length: int) -> dict[str, np.ndarray]:
    """As a tokenizer gives it. The last row is padded."""
    ids = np.random.default_rng(0).integers(1, sizes.words, (rows, length), "int32")
    mask, segments = np.ones_like(ids), np.zeros_like(ids)
    mask[-1, length * 2 // 3 :], segments[:, length // 2 :] = 0, 1
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}


def _with_positions(backbone: type) -> Callable[[Sizes], Any]:
    return lambda s: backbone(**s.for_hub(num_heads=s.heads, max_sequence_length=s.positions))


def _with_rotation(backbone: type) -> Callable[[Sizes], Any]:
    return lambda s: backbone(
        **s.for_hub(num_query_heads=s.heads, num_key_value_heads=s.heads // 2)
    )


TWINS = {
    # KerasHub's BERT has the approximate GELU, and the default of `transformers` is the exact one.
    "bert": Twins(
        transformers.BertModel,
        lambda s: {"intermediate_size": s.inner, "hidden_act": "gelu_pytorch_tanh"},
        _with_positions(keras_hub.models.BertBackbone),
    ),
    "distilbert": Twins(
        transformers.DistilBertModel,
        lambda s: {"hidden_dim": s.inner},
        _with_positions(keras_hub.models.DistilBertBackbone),
    ),
    "gpt2": Twins(
        transformers.GPT2Model,
        lambda s: {"n_inner": s.inner, "bos_token_id": s.words - 1, "eos_token_id": s.words - 1},
        _with_positions(keras_hub.models.GPT2Backbone),
    ),
    "llama": Twins(
        transformers.LlamaModel,
        lambda s: {"intermediate_size": s.inner, "num_key_value_heads": s.heads // 2},
        _with_rotation(keras_hub.models.LlamaBackbone),
    ),
}

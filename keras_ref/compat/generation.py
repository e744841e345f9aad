"""Decoding with a cache. In an ordinary call of the model, none of this has any effect."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

STEP = ContextVar[Any]("the step that `generate` is at", default=None)
TOKENS = SimpleNamespace(start=0, pad=0, ends=[0])  # a port has its source's


def past_length() -> Any:
    return step.start if (step := STEP.get()) else 0


def token_positions(length: Any) -> Any:
    return step.positions if (step := STEP.get()) else ops.arange(length, dtype="int32")[None]


def cached(x: Any, axis: int) -> Any:
    """While generating: `x` among those of all other steps, with zeros for the later ones."""
    if not (step := STEP.get()):
        return x
    if step.old:
        start = [step.start if a == axis else 0 for a in range(len(x.shape))]
        x = ops.slice_update(step.old[len(step.new)], ops.stack(start), x)
    else:
        x = ops.pad(x, [(0, step.room if a == axis else 0) for a in range(len(x.shape))])
    step.new.append(x)
    return x


def kept(x: Any) -> Any:
    """While generating: `x` as it was in the first step, so that no later one computes it."""
    if step := STEP.get():
        x = step.old[len(step.new)] if step.old else x
        step.new.append(x)
    return x


class Generator(keras.Model):
    """Gives `count` new tokens. Keras compiles it once for each shape of the prompt."""

    def __init__(self, model: keras.Model, count: int, choose: Callable[[Any], Any], *key: Any):
        super().__init__()
        self.model, self.count, self.choose, self.built = model, count, choose, True
        self.prefix = "decoder_" if "decoder_input_ids" in model.input else ""
        self.jit_compile = keras.backend.backend() != "torch"

    def step(self, inputs: Any, start: Any, positions: Any, cache: list[Any]) -> tuple[Any, Any]:
        step = SimpleNamespace(start=start, positions=positions, old=cache, new=[], room=self.count)
        before = STEP.set(step)
        try:
            return ops.cast(self.choose(self.model(inputs)["logits"][:, -1]), "int32"), step.new
        finally:
            STEP.reset(before)

    def call(self, inputs: dict[str, Any]) -> Any:
        ids, mask = f"{self.prefix}input_ids", f"{self.prefix}attention_mask"
        real = ops.cast(inputs.get(mask, ops.ones_like(inputs[ids])), "int32")
        positions = (ops.cumsum(real, 1) - 1) * real
        token, cache = self.step(inputs, 0, positions, [])
        last = {name: x[:, -1:] for name, x in inputs.items() if name.startswith(self.prefix)}
        last |= {mask: ops.ones_like(last[mask])} if mask in last else {}

        def has_ended(tokens: Any) -> Any:
            return ops.any(tokens[:, :, None] == np.array(TOKENS.ends, "int32"), (1, 2))

        def add_a_token(n: Any, tokens: Any, *cache: Any) -> tuple[Any, ...]:
            given = inputs | last | {ids: ops.take(tokens, n - 1, 1)[:, None]}
            token, new = self.step(given, real.shape[1] + n - 1, positions[:, -1:] + n, [*cache])
            token = ops.where(has_ended(tokens), TOKENS.pad, token)[:, None]
            return n + 1, ops.slice_update(tokens, ops.stack([0, n]), token), *new

        def goes_on(n: Any, tokens: Any, *cache: Any) -> Any:
            return ops.logical_and(n < self.count, ops.logical_not(ops.all(has_ended(tokens))))

        tokens = ops.pad(token[:, None], [(0, 0), (0, self.count - 1)], constant_values=-1)
        return ops.while_loop(goes_on, add_a_token, (ops.array(1, "int32"), tokens, *cache))[1]


generator_for = functools.lru_cache(8)(Generator)


def greedy(logits: Any) -> Any:
    return ops.argmax(logits, -1)


def generate(
    model: keras.Model, input_ids: Any, max_new_tokens: int, choose: Any = greedy, **inputs: Any
) -> np.ndarray:
    """The prompt and its continuation. `inputs` are the model's others, such as a mask."""
    inputs = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
    inputs[next(iter(model.input))] = first = np.asarray(input_ids)
    prompt = first
    if "decoder_input_ids" in model.input:
        prompt = inputs.setdefault("decoder_input_ids", np.full((len(first), 1), TOKENS.start))
    if "attention_mask" in model.input and first.ndim == 2 and TOKENS.pad not in TOKENS.ends:
        inputs.setdefault("attention_mask", (first != TOKENS.pad).astype(int))
    for name in model.input.keys() - inputs.keys():
        like = prompt if name.startswith("decoder_") else first
        inputs[name] = np.full(like.shape[:2], int(name.endswith("mask")))
    generator = generator_for(model, max_new_tokens, choose, first.shape, prompt.shape)
    tokens = generator.predict_on_batch(inputs)
    return np.concatenate([prompt, tokens[:, tokens[0] >= 0]], 1)

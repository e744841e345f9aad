"""Time a training step, forward and backward, of each op family's ports beside hand-written code.

Each family is one small model, written by hand in both frameworks. Each of the two is ported, and
the port is timed beside the other.
"""

import argparse
import runpy
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

import ports
from benchmarks.running import ROUNDS, row, seconds

BATCH, WIDTH, HEADS, VOCABULARY = 32, 64, 4, 10_000


class BiLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True, bidirectional=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.lstm(self.embedding(ids))[0]


class SelfAttention(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.qkv, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.causal = causal

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return self.output(y.transpose(1, 2).flatten(2))


def bilstm(ids: Any, masked: bool) -> Any:
    x = layers.Embedding(VOCABULARY, WIDTH, mask_zero=masked)(ids)
    return layers.Bidirectional(layers.LSTM(WIDTH, return_sequences=True))(x)


def self_attention(x: Any, causal: bool) -> Any:
    return layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x, use_causal_mask=causal)


@dataclass(frozen=True)
class Family:
    batch: np.ndarray  # with any channels last
    in_keras: Callable[[Any], Any]
    in_torch: nn.Module
    both_ways: bool = True  # false where PyTorch's side is only a yardstick


def after_a_conv(images: np.ndarray, in_keras: layers.Layer, in_torch: nn.Module) -> Family:
    """A normalisation alone does not tell the converter that its input is an image."""
    return Family(
        images[..., :3],
        lambda x: in_keras(layers.Conv2D(WIDTH, 1)(x)),
        nn.Sequential(nn.Conv2d(3, WIDTH, 1), in_torch),
    )


def families() -> dict[str, Family]:
    random = np.random.default_rng(0)
    images = random.standard_normal((BATCH, 32, 32, WIDTH), np.float32)
    steps = random.standard_normal((BATCH, 200, WIDTH), np.float32)
    long_steps = random.standard_normal((4, 1024, WIDTH), np.float32)
    ids = random.integers(1, VOCABULARY, (BATCH, 200))
    padded_ids = ids * (np.arange(200) < random.integers(50, 201, (BATCH, 1)))
    return {
        "conv": Family(
            images, layers.Conv2D(WIDTH, 3, 2, "same"), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1)
        ),
        "depthwise": Family(
            images,
            layers.DepthwiseConv2D(3, padding="same"),
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
        ),
        "max_pool": Family(images, layers.MaxPooling2D(3, 2, "same"), nn.MaxPool2d(3, 2, 1)),
        "average_pool": Family(
            images, layers.AveragePooling2D(3, 2, "same"), nn.AvgPool2d(3, 2, 1)
        ),
        "batch_norm": after_a_conv(images, layers.BatchNormalization(), nn.BatchNorm2d(WIDTH)),
        "group_norm": after_a_conv(images, layers.GroupNormalization(8), nn.GroupNorm(8, WIDTH)),
        "layer_norm": Family(steps, layers.LayerNormalization(), nn.LayerNorm(WIDTH)),
        "dense": Family(
            steps, layers.Dense(256, "gelu"), nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU())
        ),
        "embedding": Family(
            ids, layers.Embedding(VOCABULARY, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        ),
        "recurrent": Family(ids, lambda x: bilstm(x, masked=False), BiLSTM()),
        "masked_recurrent": Family(
            padded_ids, lambda x: bilstm(x, masked=True), BiLSTM(), both_ways=False
        ),
        "attention": Family(steps, lambda x: self_attention(x, False), SelfAttention(False)),
        "causal_attention": Family(
            long_steps, lambda x: self_attention(x, True), SelfAttention(True)
        ),
        "resize": Family(
            images,
            layers.UpSampling2D(2, interpolation="bilinear"),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        ),
        "pad": Family(images, layers.ZeroPadding2D(2), nn.ZeroPad2d(2)),
    }


def torch_step(model: nn.Module, batch: np.ndarray) -> Callable[[], None]:
    x = torch.tensor(np.ascontiguousarray(batch), requires_grad=batch.dtype.kind == "f")
    model.train()

    def step() -> None:
        model.zero_grad()
        x.grad = None
        model(x).square().mean().backward()

    return step


def keras_step(model: keras.Model, batch: np.ndarray) -> Callable[[], Any]:
    tensor = tf.constant(batch)

    @tf.function
    def gradients(x: tf.Tensor) -> Any:
        inputs = [x] if x.dtype.is_floating else []
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_mean(tf.square(model(x, training=True)))
        return tape.gradient(loss, [*inputs, *model.trainable_variables])

    return lambda: gradients(tensor)


def ported(model: Any, to: str, batch: np.ndarray) -> tuple[Any, np.ndarray]:
    """The port, and the batch in the port's layout."""
    with tempfile.TemporaryDirectory() as folder:
        report = ports.convert(model, to=to, out=folder, example=batch[:2])
        port = runpy.run_path(f"{folder}/model.py")["load"]()
    axes = report.inputs[0].axes  # from Keras's layout to PyTorch's
    return port, batch.transpose(axes if to == "torch" else np.argsort(axes))


def steps_of(family: Family, to: str) -> list[Callable[[], Any]]:
    """The port's training step, and the hand-written model's."""
    batch = family.batch
    torch_batch = np.moveaxis(batch, -1, 1) if batch.ndim == 4 else batch
    inputs = keras.Input(batch.shape[1:], dtype=batch.dtype.name)
    in_keras = keras.Model(inputs, family.in_keras(inputs))
    if to == "torch":
        return [torch_step(*ported(in_keras, to, batch)), torch_step(family.in_torch, torch_batch)]
    return [keras_step(*ported(family.in_torch, to, torch_batch)), keras_step(in_keras, batch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="by default, all")
    parser.add_argument("--to", choices=("torch", "keras"), help="by default, both")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument(
        "--cpu-time", action="store_true", help="of one thread, for a machine that is busy"
    )
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    clock = time.process_time if options.cpu_time else time.perf_counter
    known = families()
    if unknown := [name for name in options.families if name not in known]:
        parser.error(f"{unknown[0]} is not one of {', '.join(known)}")

    for to in [options.to] if options.to else ["torch", "keras"]:
        print(f"\n| Port to {to} | ms | by hand |\n|---|---|---|")
        for name in options.families or known:
            if to == "torch" or known[name].both_ways:
                timers = [seconds(step, clock=clock) for step in steps_of(known[name], to)]
                row(name, *timers, rounds=options.rounds)


if __name__ == "__main__":
    main()

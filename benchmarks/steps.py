"""Time generated training steps beside hand-written ones, on the same ported model."""

import copy
import runpy
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
import torch.nn.functional as F
from keras import layers, ops
from torch import nn

import ports
from benchmarks.running import row, seconds

BATCH, ROUNDS = 64, 301


def stack(shape: tuple[int, ...], *steps: Any, dtype: str = "float32") -> Any:
    return keras.Sequential([keras.Input(shape, dtype=dtype), *steps])


def mlp(inputs: int, outputs: int) -> Any:
    return stack((inputs,), layers.Dense(512, "relu"), layers.Dense(outputs))


def dice(y_true: Any, y_pred: Any) -> Any:
    overlap = ops.sum(y_true * y_pred, axis=(1, 2, 3))
    return 1 - (2 * overlap + 1) / (ops.sum(y_true + y_pred, axis=(1, 2, 3)) + 1)


class VAE(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(784, 32), mlp(16, 784)

    def train_step(self, x: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            z = mean + ops.exp(0.5 * log_variance) * keras.random.normal(ops.shape(mean))
            kl = ops.square(mean) + ops.exp(log_variance) - 1 - log_variance
            loss = ops.sum(ops.square(self.decoder(z) - x)) + 0.5 * ops.sum(kl)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.critic, self.generator = mlp(784, 1), mlp(16, 784)
        self.d_optimizer, self.g_optimizer = keras.optimizers.Adam(), keras.optimizers.Adam()

    def train_step(self, real: Any) -> dict[str, Any]:
        noise = keras.random.normal((ops.shape(real)[0], 16))
        with tf.GradientTape() as tape:
            fake = self.critic(self.generator(noise))
            d_loss = ops.mean(ops.softplus(fake) + ops.softplus(-self.critic(real)))
        self.d_optimizer.apply(tape.gradient(d_loss, self.critic.weights), self.critic.weights)
        with tf.GradientTape() as tape:
            g_loss = ops.mean(ops.softplus(-self.critic(self.generator(noise))))
        weights = self.generator.weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def with_loss(loss: Callable[..., torch.Tensor], kind: Any = torch.optim.Adam) -> Any:
    def by_hand(model: Any) -> Callable[..., None]:
        optimizer = kind(model.parameters(), 1e-3)
        return lambda *batch: descend(optimizer, loss(model, *batch))

    return by_hand


def entropy(model: Any, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model.logits(x), labels)


def torch_dice(model: Any, x: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    y, axes = model(x), (1, 2, 3)
    return (1 - (2 * (y * masks).sum(axes) + 1) / ((y + masks).sum(axes) + 1)).mean()


def evidence(model: Any, x: torch.Tensor) -> torch.Tensor:
    mean, log_variance = model.encoder(x).chunk(2, dim=1)
    z = mean + (0.5 * log_variance).exp() * torch.randn_like(mean)
    kl = mean.square() + log_variance.exp() - 1 - log_variance
    return F.mse_loss(model.decoder(z), x, reduction="sum") + 0.5 * kl.sum()


def gan_by_hand(model: Any) -> Callable[..., None]:
    critic, generator = model.critic, model.generator
    d_optimizer, g_optimizer = (torch.optim.Adam(m.parameters()) for m in (critic, generator))

    def step(real: torch.Tensor) -> None:
        fake = generator(torch.randn(len(real), 16))
        descend(d_optimizer, (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean())
        descend(g_optimizer, F.softplus(-critic(fake)).mean())

    return step


def ported(source: Any, to: str, **options: Any) -> tuple[Any, dict[str, Any], Any]:
    """The port, its training.py, and the folder, which lasts as long as it is held."""
    folder = tempfile.TemporaryDirectory()
    report = ports.convert(source, to=to, out=folder.name, **options)
    assert report.training and not report.training.missing, report.findings
    model = runpy.run_path(f"{folder.name}/model.py")["load"]()
    return model, runpy.run_path(f"{folder.name}/training.py"), folder


def time_torch(name: str, source: Any, by_hand: Any, *batch: torch.Tensor, **options: Any) -> None:
    model, training, _folder = ported(source, "torch", **options)
    other = copy.deepcopy(model).train()
    generated = seconds(training["train_step"], model, training["make_optimizer"](model), *batch)
    row(name, generated, seconds(by_hand(other), *batch), rounds=ROUNDS)


def compiled(model: Any, *settings: Any) -> Any:
    model.compile(*settings)
    return model


def torch_steps() -> None:
    images, rows = torch.rand(BATCH, 1, 28, 28), torch.rand(BATCH, 784)
    labels, sparse = torch.randint(10, (BATCH,)), "sparse_categorical_crossentropy"
    for name, kind in (("Adam", torch.optim.Adam), ("RMSprop", torch.optim.RMSprop)):
        features = layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()
        cnn = compiled(stack((28, 28, 1), *features, layers.Dense(10, "softmax")), name, sparse)
        time_torch(f"CNN, {name}", cnn, with_loss(entropy, kind), images, labels)
    convolutions = (
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
    )
    segmenter = compiled(stack((28, 28, 1), *convolutions), "adam", dice)
    time_torch("Dice loss", segmenter, with_loss(torch_dice), images, images.round())
    words = layers.Embedding(10_000, 64), layers.GlobalAveragePooling1D()
    text = compiled(
        stack((100,), *words, layers.Dense(10, "softmax"), dtype="int64"), "adam", sparse
    )
    time_torch("Embedding", text, with_loss(entropy), torch.randint(10_000, (BATCH, 100)), labels)
    time_torch("VAE", compiled(VAE(), "adam"), with_loss(evidence), rows, input_shape="784")
    time_torch("GAN", compiled(GAN()), gan_by_hand, rows, input_shape="784")


def focal(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    each = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def keras_focal(labels: Any, logits: Any) -> Any:
    each = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    return (1 - ops.exp(-each)) ** 2 * each


def time_keras(name: str, loss: Any, by_hand: Any, is_scheduled: bool) -> None:
    source = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
    groups: Any = [
        {"params": source[0].parameters(), "lr": 1e-4},
        {"params": source[2].parameters()},
    ]
    optimizer = torch.optim.AdamW(groups if is_scheduled else source.parameters())
    setup = {"optimizer": optimizer, "loss": loss}
    rate: Any = 1e-3
    if is_scheduled:
        setup["scheduler"] = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-4, 1e-3], 5000)
        rate = keras.optimizers.schedules.CosineDecay(4e-5, 3500, 0, "", 1e-3, 1500)
    model, training, _folder = ported(source, "keras", input_shape="784", **setup)
    other = compiled(keras.models.clone_model(model), keras.optimizers.AdamW(rate), by_hand)
    batch = tf.random.uniform((BATCH, 784)), tf.constant(np.arange(BATCH) % 10)
    steps = (tf.function(each.train_step) for each in (training["compile_model"](model), other))
    row(name, *(seconds(step, batch) for step in steps), rounds=ROUNDS)


def main() -> None:
    print("| PyTorch step | ms | by hand |\n|---|---|---|")
    torch_steps()
    print("\n| Keras step | ms | by hand |\n|---|---|---|")
    stock = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    time_keras("MLP, AdamW", F.cross_entropy, stock, is_scheduled=False)
    time_keras("Focal loss, two groups, `OneCycleLR`", focal, keras_focal, is_scheduled=True)


if __name__ == "__main__":
    main()

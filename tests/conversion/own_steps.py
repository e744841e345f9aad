"""Keras models with a `train_step` or a `compute_loss` of their own, in the usual styles."""

import keras
import tensorflow as tf
from keras import layers, ops


def mlp(inputs, outputs, activation=None, k=keras, name=None):
    steps = [k.layers.Dense(6, "tanh"), k.layers.Dense(outputs, activation)]
    return k.Sequential([k.Input((inputs,)), *steps], name=name)


class Sampling(layers.Layer):
    def call(self, inputs):
        mean, log_variance = inputs
        return mean + ops.exp(0.5 * log_variance) * keras.random.normal(ops.shape(mean))


class VAE(keras.Model):
    """It has no `call` and no targets, and tracks its losses in metrics."""

    def __init__(self):
        super().__init__()
        image = keras.Input((6, 6, 1))
        hidden = layers.Flatten()(layers.Conv2D(3, 3, 2, "same", activation="relu")(image))
        mean, log_variance = layers.Dense(2, name="mean")(hidden), layers.Dense(2)(hidden)
        self.encoder = keras.Model(image, [mean, log_variance, Sampling()([mean, log_variance])])
        self.decoder = keras.Sequential(
            [
                keras.Input((2,)),
                layers.Dense(18, "relu"),
                layers.Reshape((3, 3, 2)),
                layers.Conv2DTranspose(1, 3, 2, "same", activation="sigmoid"),
            ]
        )
        self.loss_tracker = keras.metrics.Mean(name="loss")
        self.kl_tracker = keras.metrics.Mean(name="kl_loss")

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_variance, z = self.encoder(data)
            entropy = keras.losses.binary_crossentropy(data, self.decoder(z))
            reconstruction_loss = ops.mean(ops.sum(entropy, axis=(1, 2)))
            kl = -0.5 * (1 + log_variance - ops.square(mean) - ops.exp(log_variance))
            kl_loss = ops.mean(ops.sum(kl, axis=1))
            loss = reconstruction_loss + kl_loss
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.loss_tracker.update_state(loss)
        self.kl_tracker.update_state(kl_loss)
        return {"loss": self.loss_tracker.result(), "kl_loss": self.kl_tracker.result()}


class CriticWithPenalty(keras.Model):
    """A Wasserstein GAN, which takes two steps of its critic for each of its generator."""

    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(4, 3), mlp(3, 1)

    def compile(self, g_optimizer, d_optimizer):
        super().compile()
        self.g_optimizer, self.d_optimizer = g_optimizer, d_optimizer

    def call(self, z):
        return self.generator(z)

    def gradient_penalty(self, between):
        with tf.GradientTape() as tape:
            tape.watch(between)
            score = self.critic(between, training=True)
        slope = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(score, [between])[0]), axis=1))
        return tf.reduce_mean((slope - 1.0) ** 2)

    def train_step(self, data):
        z, real = data
        for _ in range(2):
            with tf.GradientTape() as tape:
                fake = self.generator(z, training=True)
                cost = tf.reduce_mean(self.critic(fake)) - tf.reduce_mean(self.critic(real))
                d_loss = cost + 10 * self.gradient_penalty(0.3 * real + 0.7 * fake)
            weights = self.critic.trainable_variables
            self.d_optimizer.apply(tape.gradient(d_loss, weights), weights)
        with tf.GradientTape() as tape:
            g_loss = -tf.reduce_mean(self.critic(self.generator(z, training=True)))
        weights = self.generator.trainable_variables
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


class DCGAN(keras.Model):
    """It draws its own noise, and its parts have dropout and batch normalisation."""

    def __init__(self):
        super().__init__()
        self.discriminator = keras.Sequential(
            [
                keras.Input((6, 6, 1)),
                layers.Conv2D(3, 3, 2, "same"),
                layers.LeakyReLU(0.2),
                layers.Flatten(),
                layers.Dropout(0.2),
                layers.Dense(1, "sigmoid"),
            ]
        )
        self.generator = keras.Sequential(
            [
                keras.Input((4,)),
                layers.Dense(18, use_bias=False),
                layers.BatchNormalization(),
                layers.Reshape((3, 3, 2)),
                layers.Conv2DTranspose(1, 4, 2, "same", activation="tanh"),
            ]
        )
        self.seed_generator = keras.random.SeedGenerator(1)

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = d_optimizer, g_optimizer, loss_fn

    def train_step(self, real_images):
        batch_size = ops.shape(real_images)[0]
        noise = keras.random.normal((batch_size, 4), seed=self.seed_generator)
        images = ops.concatenate([self.generator(noise), real_images], axis=0)
        labels = ops.concatenate([ops.ones((batch_size, 1)), ops.zeros((batch_size, 1))], axis=0)
        labels += 0.05 * tf.random.uniform(tf.shape(labels))
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(labels, self.discriminator(images, training=True))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(d_loss, weights), weights)

        noise = keras.random.normal((batch_size, 4), seed=self.seed_generator)
        with tf.GradientTape() as tape:
            predictions = self.discriminator(self.generator(noise, training=True), training=True)
            g_loss = self.loss_fn(ops.zeros((batch_size, 1)), predictions)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


def spelled_out(k):
    """The stock step, as Keras's guide writes it, around a functional model."""

    class SpelledOut(k.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                y_pred = self(x, training=True)
                loss = self.compute_loss(x=x, y=y, y_pred=y_pred)
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.3)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            if k is keras:  # Keras 2's `compute_loss` tracks the loss itself
                self.metrics[0].update_state(loss)
            return {metric.name: metric.result() for metric in self.metrics}

    x = k.Input((4,))
    hidden = k.layers.Dense(6, "tanh", kernel_regularizer=k.regularizers.L2(0.1))(x)
    return SpelledOut(x, k.layers.Dense(3, "softmax")(hidden))

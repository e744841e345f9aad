"""Small Keras models, written as people write them. `golden/` has their PyTorch ports."""

import keras
import numpy as np
from keras import layers, ops


def cnn():
    return keras.Sequential(
        [
            keras.Input((14, 14, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(8, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ],
        name="cnn",
    )


def residual_block(x, filters, stride, name):
    shortcut = x
    if stride != 1:
        shortcut = layers.Conv2D(filters, 1, stride, use_bias=False, name=f"{name}_0_conv")(x)
        shortcut = layers.BatchNormalization(name=f"{name}_0_bn")(shortcut)
    x = layers.Conv2D(filters, 3, stride, "same", use_bias=False, name=f"{name}_1_conv")(x)
    x = layers.BatchNormalization(name=f"{name}_1_bn")(x)
    x = layers.ReLU(name=f"{name}_1_relu")(x)
    x = layers.Conv2D(filters, 3, padding="same", use_bias=False, name=f"{name}_2_conv")(x)
    x = layers.BatchNormalization(name=f"{name}_2_bn")(x)
    x = layers.Add(name=f"{name}_add")([shortcut, x])
    return layers.ReLU(name=f"{name}_out")(x)


def resnet():
    image = keras.Input((12, 12, 3), name="image")
    # Not narrower: with 4 channels, the backward pass of a strided 1x1 convolution crashes PyTorch.
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="stem")(image)
    for stage, filters in enumerate([24, 32], start=1):
        x = residual_block(x, filters, 2, f"stage{stage}_block1")
        x = residual_block(x, filters, 1, f"stage{stage}_block2")
    x = layers.GlobalAveragePooling2D(name="avg_pool")(x)
    return keras.Model(image, layers.Dense(5, name="predictions")(x), name="resnet")


def densenet(growth_rate=3):
    image = keras.Input((8, 8, 3), name="image")
    x = layers.Conv2D(4, 3, padding="same", name="stem")(image)
    for name in ("block1", "block2", "block3", "block4"):
        y = layers.BatchNormalization(name=f"{name}_bn")(x)
        y = layers.Activation("relu", name=f"{name}_relu")(y)
        y = layers.Conv2D(growth_rate, 3, padding="same", use_bias=False, name=f"{name}_conv")(y)
        x = layers.Concatenate(name=f"{name}_concat")([x, y])
    x = layers.GlobalAveragePooling2D(name="avg_pool")(x)
    return keras.Model(image, layers.Dense(5, name="predictions")(x), name="densenet")


class MLP(keras.Model):
    def __init__(self, depth, width, num_classes, **kwargs):
        super().__init__(**kwargs)
        self.hidden = [layers.Dense(width, activation="relu") for _ in range(depth)]
        self.classifier = layers.Dense(num_classes)

    def call(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.classifier(x)


def forecaster():
    return keras.Sequential(
        [
            keras.Input((None, 3)),
            layers.LSTM(6, return_sequences=True),
            layers.GRU(5),
            layers.Dense(1),
        ],
        name="forecaster",
    )


def masked_bilstm():
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(20, 6, mask_zero=True)(tokens)
    x = layers.Bidirectional(layers.LSTM(5))(x)
    return keras.Model(tokens, layers.Dense(1, activation="sigmoid")(x), name="sentiment")


def siamese():
    left, right = keras.Input((7,), name="left"), keras.Input((7,), name="right")
    encoder = keras.Sequential(
        [layers.Dense(8, activation="relu"), layers.Dense(4)], name="encoder"
    )
    distance = ops.abs(encoder(left) - encoder(right))
    same = layers.Dense(1, activation="sigmoid", name="same")(distance)
    return keras.Model([left, right], same, name="siamese")


def two_heads():
    ticket = keras.Input((9,), name="ticket")
    features = layers.Dense(8, activation="relu", name="features")(ticket)
    outputs = {
        "priority": layers.Dense(1, name="priority")(features),
        "department": layers.Dense(4, activation="softmax", name="department")(features),
    }
    return keras.Model(ticket, outputs, name="router")


class Linear(layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape):
        shape = (input_shape[-1], self.units)
        self.w = self.add_weight(shape=shape, initializer="random_normal", name="w")
        self.b = self.add_weight(shape=(self.units,), initializer="zeros", name="b")

    def call(self, inputs):
        return ops.matmul(inputs, self.w) + self.b


def bare_weights():
    steps = [keras.Input((5,)), Linear(8), layers.ReLU(), Linear(3)]
    return keras.Sequential(steps, name="perceptron")


def normalized_regressor():
    normalizer = layers.Normalization()
    normalizer.adapt(np.arange(60, dtype="float32").reshape(10, 6) % 7)
    steps = [keras.Input((6,)), normalizer, layers.Dense(8, activation="relu"), layers.Dense(1)]
    return keras.Sequential(steps, name="regressor")


# An encoder-decoder Transformer


def positional_encoding(length, depth):
    positions = np.arange(length)[:, np.newaxis]
    rates = 1 / 10000 ** (np.arange(0, depth, 2) / depth)
    angles = positions * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=-1).astype("float32")


class PositionalEmbedding(layers.Layer):
    def __init__(self, vocab_size, d_model, max_length=64, **kwargs):
        super().__init__(**kwargs)
        self.d_model = d_model
        self.embedding = layers.Embedding(vocab_size, d_model)
        self.pos_encoding = ops.convert_to_tensor(positional_encoding(max_length, d_model))

    def call(self, tokens):
        length = ops.shape(tokens)[1]
        x = self.embedding(tokens) * self.d_model**0.5
        return x + self.pos_encoding[None, :length, :]


class FeedForward(layers.Layer):
    def __init__(self, d_model, dff, dropout_rate, **kwargs):
        super().__init__(**kwargs)
        self.expand = layers.Dense(dff, activation="relu")
        self.project = layers.Dense(d_model)
        self.dropout = layers.Dropout(dropout_rate)
        self.norm = layers.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.dropout(self.project(self.expand(x))))


class EncoderLayer(layers.Layer):
    def __init__(self, d_model, num_heads, dff, dropout_rate, **kwargs):
        super().__init__(**kwargs)
        key_dim = d_model // num_heads
        self.self_attention = layers.MultiHeadAttention(num_heads, key_dim, dropout=dropout_rate)
        self.norm = layers.LayerNormalization()
        self.ffn = FeedForward(d_model, dff, dropout_rate)

    def call(self, x, padding_mask):
        x = self.norm(x + self.self_attention(x, x, attention_mask=padding_mask))
        return self.ffn(x)


class DecoderLayer(layers.Layer):
    def __init__(self, d_model, num_heads, dff, dropout_rate, **kwargs):
        super().__init__(**kwargs)
        key_dim = d_model // num_heads
        self.self_attention = layers.MultiHeadAttention(num_heads, key_dim, dropout=dropout_rate)
        self.self_norm = layers.LayerNormalization()
        self.cross_attention = layers.MultiHeadAttention(num_heads, key_dim, dropout=dropout_rate)
        self.cross_norm = layers.LayerNormalization()
        self.ffn = FeedForward(d_model, dff, dropout_rate)

    def call(self, x, context, padding_mask):
        x = self.self_norm(x + self.self_attention(x, x, use_causal_mask=True))
        x = self.cross_norm(x + self.cross_attention(x, context, attention_mask=padding_mask))
        return self.ffn(x)


class Encoder(layers.Layer):
    def __init__(self, num_layers, d_model, num_heads, dff, vocab_size, dropout_rate, **kwargs):
        super().__init__(**kwargs)
        self.pos_embedding = PositionalEmbedding(vocab_size, d_model)
        self.dropout = layers.Dropout(dropout_rate)
        self.enc_layers = [
            EncoderLayer(d_model, num_heads, dff, dropout_rate) for _ in range(num_layers)
        ]

    def call(self, tokens, padding_mask):
        x = self.dropout(self.pos_embedding(tokens))
        for layer in self.enc_layers:
            x = layer(x, padding_mask)
        return x


class Decoder(layers.Layer):
    def __init__(self, num_layers, d_model, num_heads, dff, vocab_size, dropout_rate, **kwargs):
        super().__init__(**kwargs)
        self.pos_embedding = PositionalEmbedding(vocab_size, d_model)
        self.dropout = layers.Dropout(dropout_rate)
        self.dec_layers = [
            DecoderLayer(d_model, num_heads, dff, dropout_rate) for _ in range(num_layers)
        ]

    def call(self, tokens, context, padding_mask):
        x = self.dropout(self.pos_embedding(tokens))
        for layer in self.dec_layers:
            x = layer(x, context, padding_mask)
        return x


class Transformer(keras.Model):
    def __init__(
        self,
        num_layers,
        d_model,
        num_heads,
        dff,
        input_vocab_size,
        target_vocab_size,
        dropout_rate=0.1,
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.encoder = Encoder(num_layers, d_model, num_heads, dff, input_vocab_size, dropout_rate)
        self.decoder = Decoder(num_layers, d_model, num_heads, dff, target_vocab_size, dropout_rate)
        self.final_layer = layers.Dense(target_vocab_size)

    def call(self, inputs):
        source, target = inputs
        padding_mask = ops.not_equal(source, 0)[:, None, :]
        context = self.encoder(source, padding_mask)
        return self.final_layer(self.decoder(target, context, padding_mask))


# A U-Net


class DoubleConv(layers.Layer):
    def __init__(self, filters, **kwargs):
        super().__init__(**kwargs)
        self.conv1 = layers.Conv2D(filters, 3, padding="same", use_bias=False)
        self.bn1 = layers.BatchNormalization()
        self.conv2 = layers.Conv2D(filters, 3, padding="same", use_bias=False)
        self.bn2 = layers.BatchNormalization()

    def call(self, x):
        x = ops.relu(self.bn1(self.conv1(x)))
        return ops.relu(self.bn2(self.conv2(x)))


class Down(layers.Layer):
    def __init__(self, filters, **kwargs):
        super().__init__(**kwargs)
        self.conv = DoubleConv(filters)
        self.pool = layers.MaxPooling2D(2)

    def call(self, x):
        skip = self.conv(x)
        return self.pool(skip), skip


class Up(layers.Layer):
    def __init__(self, filters, **kwargs):
        super().__init__(**kwargs)
        self.upsample = layers.Conv2DTranspose(filters, 2, strides=2)
        self.conv = DoubleConv(filters)

    def call(self, x, skip):
        return self.conv(ops.concatenate([skip, self.upsample(x)], axis=-1))


class UNet(keras.Model):
    def __init__(self, num_classes, base_filters, depth, **kwargs):
        super().__init__(**kwargs)
        self.downs = [Down(base_filters * 2**level) for level in range(depth)]
        self.bottleneck = DoubleConv(base_filters * 2**depth)
        self.ups = [Up(base_filters * 2**level) for level in reversed(range(depth))]
        self.head = layers.Conv2D(num_classes, 1)

    def call(self, images):
        x, skips = images, []
        for down in self.downs:
            x, skip = down(x)
            skips.append(skip)
        x = self.bottleneck(x)
        for up in self.ups:
            x = up(x, skips.pop())
        return self.head(x)


# A Vision Transformer


class PatchEmbedding(layers.Layer):
    def __init__(self, image_size, patch_size, dim, **kwargs):
        super().__init__(**kwargs)
        self.num_patches = (image_size // patch_size) ** 2
        self.dim = dim
        self.projection = layers.Conv2D(dim, patch_size, strides=patch_size)
        self.class_token = self.add_weight(
            shape=(1, 1, dim), initializer="zeros", name="class_token"
        )
        self.position_embedding = self.add_weight(
            shape=(1, self.num_patches + 1, dim),
            initializer=keras.initializers.RandomNormal(stddev=0.02),
            name="position_embedding",
        )

    def call(self, images):
        batch_size = ops.shape(images)[0]
        patches = ops.reshape(self.projection(images), (batch_size, self.num_patches, self.dim))
        class_tokens = ops.broadcast_to(self.class_token, (batch_size, 1, self.dim))
        return ops.concatenate([class_tokens, patches], axis=1) + self.position_embedding


class TransformerBlock(layers.Layer):
    def __init__(self, dim, heads, mlp_dim, dropout, **kwargs):
        super().__init__(**kwargs)
        self.norm1 = layers.LayerNormalization(epsilon=1e-6)
        self.attention = layers.MultiHeadAttention(heads, dim // heads, dropout=dropout)
        self.norm2 = layers.LayerNormalization(epsilon=1e-6)
        self.mlp = keras.Sequential(
            [layers.Dense(mlp_dim, activation="gelu"), layers.Dropout(dropout), layers.Dense(dim)]
        )

    def call(self, x):
        y = self.norm1(x)
        x = x + self.attention(y, y)
        return x + self.mlp(self.norm2(x))


class ViT(keras.Model):
    def __init__(
        self, image_size, patch_size, dim, depth, heads, num_classes, dropout=0.1, **kwargs
    ):
        super().__init__(**kwargs)
        self.patch_embedding = PatchEmbedding(image_size, patch_size, dim)
        self.blocks = [TransformerBlock(dim, heads, 4 * dim, dropout) for _ in range(depth)]
        self.norm = layers.LayerNormalization(epsilon=1e-6)
        self.head = layers.Dense(num_classes)

    def call(self, images):
        x = self.patch_embedding(images)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)[:, 0])

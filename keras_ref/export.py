"""ONNX, through tf2onnx."""

import keras
import onnx
import tensorflow as tf
import tf2onnx


def to_onnx(model: keras.Model, image_shape: tuple[int, ...], opset: int = 18) -> onnx.ModelProto:
    """`model` for any batch size, from "images" of (height, width, channels) to "logits"."""
    signature = [tf.TensorSpec((None, *image_shape), tf.float32, name="images")]

    # `from_keras` raises a KeyError on Sequential models, so export a function that calls it.
    @tf.function(autograph=False)
    def infer(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": model(images, training=False)}

    proto, _ = tf2onnx.convert.from_function(infer, signature, opset=opset)
    return proto

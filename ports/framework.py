"""The frameworks that a model can be in."""

from enum import StrEnum


class Framework(StrEnum):
    """The values are those of `--to`, of flags such as `--keras-weights`, and of stored keys."""

    KERAS = "keras"
    TORCH = "torch"
    ONNX = "onnx"  # such a file is only run: it is neither read nor written as code

    @property
    def label(self) -> str:
        """Its title in messages. (`title` is a method of every string.)"""
        return _LABELS[self]

    @property
    def other(self) -> "Framework":
        """The framework that a model of this one is ported to."""
        return _OTHERS[self]


KERAS_AND_TORCH = (Framework.KERAS, Framework.TORCH)

_LABELS = {Framework.KERAS: "Keras", Framework.TORCH: "PyTorch", Framework.ONNX: "onnxruntime"}
_OTHERS = {Framework.KERAS: Framework.TORCH, Framework.TORCH: Framework.KERAS}

"""Giving a written Keras port its inputs."""

from typing import Any


def packed(model: Any, inputs: list[Any]) -> Any:
    """As the model takes them: one tensor, a list, or a dict."""
    if isinstance(model.input, dict):
        return dict(zip(model.input, inputs, strict=True))
    return inputs if inputs[1:] else inputs[0]

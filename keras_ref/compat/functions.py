"""Small functions that PyTorch defines otherwise than Keras."""

from typing import Any

from keras import ops


def safe_sqrt(x: Any) -> Any:
    """With a gradient of zero at zero, as PyTorch's norms and deviations have."""
    is_zero = ops.equal(x, 0)
    return ops.where(is_zero, 0.0, ops.sqrt(ops.where(is_zero, 1.0, x)))

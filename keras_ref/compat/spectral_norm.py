"""PyTorch's spectral normalisation. Keras's own overwrites the kernel, and trains otherwise."""

from typing import Any

from keras import ops


def spectral_norm(
    weight: Any,
    u: Any,
    v: Any,
    training: bool,
    axis: int = 0,
    iterations: int = 1,
    epsilon: float = 1e-12,
    u_first: bool = True,
) -> Any:
    """The weight over its largest singular value. Each call in training improves `u` and `v`."""
    weight, left, right = map(ops.copy, (weight, u, v))
    matrix = ops.reshape(ops.moveaxis(weight, axis, 0), (u.shape[0], -1))
    if training:
        fixed = ops.stop_gradient(matrix)
        for _ in range(iterations):
            if u_first:
                left = ops.normalize(ops.sum(fixed * right, 1), epsilon=epsilon)
            right = ops.normalize(ops.sum(left[:, None] * fixed, 0), epsilon=epsilon)
            if not u_first:
                left = ops.normalize(ops.sum(fixed * right, 1), epsilon=epsilon)
        u.assign(left)
        v.assign(right)
    return weight / ops.sum(left[:, None] * matrix * right)

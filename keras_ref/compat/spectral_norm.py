"""PyTorch's spectral normalisation. Keras's own overwrites the kernel, and trains otherwise."""

from typing import Any

from keras import layers, ops


class SpectralNorm(layers.Layer):
    """Divides a weight by its largest singular value, which each call in training finds better."""

    def __init__(
        self,
        rows: int,
        columns: int,
        axis: int = 0,
        iterations: int = 1,
        epsilon: float = 1e-12,
        u_first: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.axis, self.iterations, self.epsilon, self.u_first = axis, iterations, epsilon, u_first
        self.u = self.add_weight((rows,), "random_normal", trainable=False, name="u")
        self.v = self.add_weight((columns,), "random_normal", trainable=False, name="v")
        for vector in (self.u, self.v):
            vector.assign(self.unit(vector))

    def unit(self, vector: Any) -> Any:
        return vector / ops.maximum(ops.norm(vector), self.epsilon)

    def call(self, weight: Any, training: bool = False) -> Any:
        matrix = ops.reshape(ops.moveaxis(weight, self.axis, 0), (self.u.shape[0], -1))
        u, v = ops.convert_to_tensor(self.u), ops.convert_to_tensor(self.v)
        if training:
            fixed = ops.stop_gradient(matrix)
            for _ in range(self.iterations):
                if self.u_first:
                    u = self.unit(ops.einsum("ij,j->i", fixed, v))
                v = self.unit(ops.einsum("ij,i->j", fixed, u))
                if not self.u_first:
                    u = self.unit(ops.einsum("ij,j->i", fixed, v))
            self.u.assign(u)
            self.v.assign(v)
        return weight / ops.sum(u[:, None] * matrix * v)

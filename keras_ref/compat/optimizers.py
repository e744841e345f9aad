"""PyTorch's optimizers."""

import math
from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("keras_ref")
class TorchAdam(keras.optimizers.Optimizer):
    """`torch.optim.Adam`, which adds epsilon after the bias correction.

    Keras adds it before, so no value of its `epsilon` gives the same steps on small gradients.
    """

    def __init__(
        self,
        learning_rate: float = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def update_step(self, gradient: Any, variable: keras.Variable, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        mean, square = self.means[index], self.squares[index]
        self.assign_add(mean, (gradient - mean) * (1 - self.beta_1))
        self.assign_add(square, (ops.square(gradient) - square) * (1 - self.beta_2))

        # 1 - beta**step, without the digits that float32 would lose in the subtraction.
        step = ops.cast(self.iterations + 1, variable.dtype)
        correction_1 = -ops.expm1(step * math.log(self.beta_1))
        correction_2 = -ops.expm1(step * math.log(self.beta_2))
        size = ops.sqrt(square / correction_2) + self.epsilon
        self.assign_sub(variable, learning_rate / correction_1 * mean / size)

    def get_config(self) -> dict[str, Any]:
        own = {"beta_1": self.beta_1, "beta_2": self.beta_2, "epsilon": self.epsilon}
        return super().get_config() | own

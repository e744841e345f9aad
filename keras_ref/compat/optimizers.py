"""PyTorch's optimizers, where Keras's take other steps."""

import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops


class TorchOptimizer(keras.optimizers.Optimizer):
    """`l2` is PyTorch's usual `weight_decay`, which joins the gradient; Keras's is AdamW's."""

    def __init__(self, learning_rate: Any, slots: list[str], l2: float = 0.0, **kwargs: Any):
        super().__init__(learning_rate, **kwargs)
        self.slot_names, self.l2, self.doubled = slots, l2, set[int]()

    def double_steps(self, variables: list[keras.Variable]) -> None:
        """For an RNN's bias, which PyTorch holds as two that add up, and updates twice."""
        self.doubled = set(map(id, variables))

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.rates = [2 if id(variable) in self.doubled else 1 for variable in variables]
            self.slots = [
                [self.add_variable_from_reference(variable, name) for name in self.slot_names]
                for variable in variables
            ]

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """An embedding's gradient has a row for each id. Adding zero sums them, as PyTorch does."""
        dense = [ops.add(g, 0.0) if hasattr(g, "indices") else g for g in grads]
        super().apply(dense, trainable_variables)

    def update_step(self, gradient: Any, variable: keras.Variable, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        if self.l2 and self._use_weight_decay(variable):
            gradient = gradient + self.l2 * variable
        direction = self.direction(gradient, *self.slots[index])
        self.assign_sub(variable, self.rates[index] * learning_rate * direction)

    def direction(self, gradient: Any, *slots: Any) -> Any:
        """Update the slots, and give the step at a rate of one."""
        raise NotImplementedError

    def average(self, slot: keras.Variable, value: Any, kept: float) -> None:
        self.assign_add(slot, (value - slot) * (1 - kept))

    def correction(self, beta: float) -> Any:
        """1 - beta**step, without the digits that float32 would lose in the subtraction."""
        return (
            -ops.expm1(ops.cast(self.iterations + 1, "float32") * math.log(beta)) if beta else 1.0
        )

    def get_config(self) -> dict[str, Any]:
        own = type(self).__init__.__kwdefaults__ or {}
        return super().get_config() | {name: getattr(self, name) for name in ("l2", *own)}


class TorchSGD(TorchOptimizer):
    """PyTorch's momentum holds past gradients, not past steps, which shows as the rate moves."""

    def __init__(
        self, learning_rate: Any, *, momentum: float = 0.0, nesterov: bool = False, **kwargs: Any
    ):
        super().__init__(learning_rate, ["momentum_buffer"] if momentum else [], **kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    def direction(self, gradient: Any, *slots: Any) -> Any:
        for buffer in slots:
            self.assign(buffer, self.momentum * buffer + gradient)
            gradient = gradient + self.momentum * buffer if self.nesterov else buffer
        return gradient


@keras.saving.register_keras_serializable("keras_ref")
class TorchAdam(TorchOptimizer):
    """PyTorch adds epsilon after the bias correction, and Keras before it."""

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        **kwargs: Any,
    ):
        slots = ["mean", "square", "largest"] if amsgrad else ["mean", "square"]
        super().__init__(learning_rate, slots, **kwargs)
        self.beta_1, self.beta_2, self.epsilon, self.amsgrad = beta_1, beta_2, epsilon, amsgrad

    def direction(self, gradient: Any, *slots: Any) -> Any:
        self.average(slots[0], gradient, self.beta_1)
        self.average(slots[1], ops.square(gradient), self.beta_2)
        if self.amsgrad:
            self.assign(slots[2], ops.maximum(slots[2], slots[1]))
        size = ops.sqrt(slots[-1] / self.correction(self.beta_2)) + self.epsilon
        return slots[0] / self.correction(self.beta_1) / size


class TorchRMSprop(TorchOptimizer):
    """PyTorch has epsilon outside the root, and the rate outside the momentum."""

    def __init__(
        self,
        learning_rate: Any,
        *,
        rho: float = 0.99,
        epsilon: float = 1e-8,
        momentum: float = 0.0,
        centered: bool = False,
        **kwargs: Any,
    ):
        slots = ["square"]
        if momentum:
            slots.append("buffer")
        if centered:
            slots.append("mean")
        super().__init__(learning_rate, slots, **kwargs)
        self.rho, self.epsilon, self.momentum, self.centered = rho, epsilon, momentum, centered

    def direction(self, gradient: Any, *slots: Any) -> Any:
        square = slots[0]
        self.average(square, ops.square(gradient), self.rho)
        if self.centered:
            self.average(slots[-1], gradient, self.rho)
            square = square - ops.square(slots[-1])
        step = gradient / (ops.sqrt(square) + self.epsilon)
        if self.momentum:
            self.assign(slots[1], self.momentum * slots[1] + step)
        return slots[1] if self.momentum else step


class TorchAdagrad(TorchOptimizer):
    """PyTorch has epsilon outside the root."""

    def __init__(
        self,
        learning_rate: Any,
        *,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-10,
        lr_decay: float = 0.0,
        **kwargs: Any,
    ):
        super().__init__(learning_rate, ["sum"], **kwargs)
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon, self.lr_decay = epsilon, lr_decay

    def direction(self, gradient: Any, *slots: Any) -> Any:
        step = ops.cast(self.iterations, "float32")
        start = ops.where(step == 0, self.initial_accumulator_value, slots[0])
        self.assign(slots[0], start + ops.square(gradient))
        return gradient / (ops.sqrt(slots[0]) + self.epsilon) / (1 + step * self.lr_decay)


class TorchAdadelta(TorchOptimizer):
    """Keras's own, but for `l2` and `double_steps`."""

    def __init__(
        self, learning_rate: Any, *, rho: float = 0.9, epsilon: float = 1e-6, **kwargs: Any
    ):
        super().__init__(learning_rate, ["square", "steps"], **kwargs)
        self.rho, self.epsilon = rho, epsilon

    def direction(self, gradient: Any, *slots: Any) -> Any:
        self.average(slots[0], ops.square(gradient), self.rho)
        step = gradient * ops.sqrt(slots[1] + self.epsilon) / ops.sqrt(slots[0] + self.epsilon)
        self.average(slots[1], ops.square(step), self.rho)
        return step


class TorchAdamax(TorchOptimizer):
    """PyTorch adds epsilon before the maximum, where it decays."""

    def __init__(
        self,
        learning_rate: Any,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ):
        super().__init__(learning_rate, ["mean", "largest"], **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon

    def direction(self, gradient: Any, *slots: Any) -> Any:
        self.average(slots[0], gradient, self.beta_1)
        self.assign(slots[1], ops.maximum(self.beta_2 * slots[1], ops.abs(gradient) + self.epsilon))
        return slots[0] / self.correction(self.beta_1) / slots[1]


class TorchNadam(TorchOptimizer):
    """PyTorch's momentum rises 250 times more slowly, by default."""

    def __init__(
        self,
        learning_rate: Any,
        *,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        momentum_decay: float = 0.004,
        **kwargs: Any,
    ):
        super().__init__(learning_rate, ["mean", "square"], **kwargs)
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.momentum_decay = momentum_decay

    def momentum_at(self, step: Any) -> Any:
        return self.beta_1 * (1 - 0.5 * ops.power(0.96, step * self.momentum_decay))

    def direction(self, gradient: Any, *slots: Any) -> Any:
        self.average(slots[0], gradient, self.beta_1)
        self.average(slots[1], ops.square(gradient), self.beta_2)
        step, early = ops.cast(self.iterations + 1, "float32"), ops.arange(1.0, 200.0)
        # The product of every momentum so far, which is nothing after 200 steps.
        product = ops.prod(ops.where(early <= step, self.momentum_at(early), 1.0))
        now, then = self.momentum_at(step), self.momentum_at(step + 1)
        mean = (1 - now) / (1 - product) * gradient + then / (1 - product * then) * slots[0]
        return mean / (ops.sqrt(slots[1] / self.correction(self.beta_2)) + self.epsilon)


def restore(optimizer: keras.optimizers.Optimizer, model: keras.Model, path: Path) -> None:
    """Load the saved step count and moments, which are by layer and by weight."""
    optimizer.build(model.trainable_variables)
    keys = {id(w): f"{x.name}/{place}" for x in model.layers for place, w in enumerate(x.weights)}
    with np.load(path) as saved:
        optimizer.iterations.assign(saved["step"])
        slots = [slot for v in model.trainable_variables for slot in saved.get(keys[id(v)], ())]
    for variable, slot in zip(optimizer.variables[::-1], slots[::-1], strict=False):
        variable.assign(slot)

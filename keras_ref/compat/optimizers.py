"""PyTorch's optimizers, where Keras's take other steps."""

import zlib
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops


class TorchOptimizer(keras.optimizers.Optimizer):
    """`l2` is PyTorch's usual `weight_decay`, which joins the gradient; Keras's is AdamW's."""

    def __init__(
        self,
        learning_rate: Any,
        slots: list[str],
        l2: float = 0.0,
        undecayed: Any = (),  # places among its weights
        doubled: Any = (),  # those of an RNN's biases, which PyTorch holds twice
        starts: Any = (),  # the step at which each weight began to train
        **kwargs: Any,
    ):
        super().__init__(learning_rate, **kwargs)
        self.slot_names, self.l2, self.starts = slots, l2, list(starts)
        self.undecayed, self.doubled = list(undecayed), list(doubled)

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            if self.undecayed:
                self.exclude_from_weight_decay([variables[i] for i in self.undecayed])
            super().build(variables)
            add = self.add_variable_from_reference
            self.slots = [[add(v, name) for name in self.slot_names] for v in variables]

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        """An embedding's gradient has a row for each id. Adding zero sums them, as PyTorch does."""
        dense = [ops.add(g, 0.0) if hasattr(g, "indices") else g for g in grads]
        super().apply(dense, trainable_variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        times = 2 if index in self.doubled else 1
        if self.l2 and self._use_weight_decay(variable):
            gradient = gradient + self.l2 / times * variable
        step = self.iterations + (1 - self.starts[index] if self.starts else 1)
        change = self.direction(gradient, ops.cast(step, "float32"), *self.slots[index])
        self.assign_sub(variable, times * learning_rate * change)

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        """Update the slots, and give the change at a rate of one."""
        raise NotImplementedError

    def cycled(self, momentum: float) -> Any:
        """A schedule may set the momentum too, as OneCycleLR does."""
        cycle = getattr(self._learning_rate, "momentum", None)
        return cycle(self.iterations) if cycle else momentum

    def average(self, slot: keras.Variable, value: Any, beta: Any) -> None:
        self.assign_add(slot, (value - slot) * (1 - beta))

    def correction(self, beta: Any, step: Any) -> Any:
        """1 - beta**step, without the digits that float32 would lose in the subtraction."""
        return -ops.expm1(step * ops.log1p(beta - 1.0))

    def get_config(self) -> dict[str, Any]:
        own = type(self).__init__.__kwdefaults__ or {}
        names = "l2", "undecayed", "doubled", "starts", *own
        return super().get_config() | {name: getattr(self, name) for name in names}


class TorchSGD(TorchOptimizer):
    """PyTorch's momentum holds past gradients, not past steps, which shows as the rate moves."""

    def __init__(
        self, learning_rate: Any, *, momentum: float = 0.0, nesterov: bool = False, **kwargs: Any
    ):
        super().__init__(learning_rate, ["momentum_buffer"] if momentum else [], **kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        for buffer in slots:
            momentum = self.cycled(self.momentum)
            self.assign(buffer, momentum * buffer + gradient)
            gradient = gradient + momentum * buffer if self.nesterov else buffer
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
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.epsilon, self.amsgrad = epsilon, amsgrad

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        self.average(slots[0], gradient, beta_1 := self.cycled(self.beta_1))
        self.average(slots[1], ops.square(gradient), self.beta_2)
        if self.amsgrad:
            self.assign(slots[2], ops.maximum(slots[2], slots[1]))
        size = ops.sqrt(slots[-1] / self.correction(self.beta_2, step)) + self.epsilon
        return slots[0] / self.correction(beta_1, step) / size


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

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        square = slots[0]
        self.average(square, ops.square(gradient), self.rho)
        if self.centered:
            self.average(slots[-1], gradient, self.rho)
            square = square - ops.square(slots[-1])
        change = gradient / (ops.sqrt(square) + self.epsilon)
        if self.momentum:
            self.assign(slots[1], self.cycled(self.momentum) * slots[1] + change)
        return slots[1] if self.momentum else change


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

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        start = ops.where(step == 1, self.initial_accumulator_value, slots[0])
        self.assign(slots[0], start + ops.square(gradient))
        return gradient / (ops.sqrt(slots[0]) + self.epsilon) / (1 + (step - 1) * self.lr_decay)


class TorchAdadelta(TorchOptimizer):
    """Keras's own, but for `l2` and `doubled`."""

    def __init__(
        self, learning_rate: Any, *, rho: float = 0.9, epsilon: float = 1e-6, **kwargs: Any
    ):
        super().__init__(learning_rate, ["square", "steps"], **kwargs)
        self.rho, self.epsilon = rho, epsilon

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        self.average(slots[0], ops.square(gradient), self.rho)
        change = gradient * ops.sqrt(slots[1] + self.epsilon) / ops.sqrt(slots[0] + self.epsilon)
        self.average(slots[1], ops.square(change), self.rho)
        return change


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

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        self.average(slots[0], gradient, beta_1 := self.cycled(self.beta_1))
        self.assign(slots[1], ops.maximum(self.beta_2 * slots[1], ops.abs(gradient) + self.epsilon))
        return slots[0] / self.correction(beta_1, step) / slots[1]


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

    def direction(self, gradient: Any, step: Any, *slots: Any) -> Any:
        self.average(slots[0], gradient, self.beta_1)
        self.average(slots[1], ops.square(gradient), self.beta_2)
        early = ops.arange(1.0, 200.0)
        # The product of every momentum so far, which is nothing after 200 steps.
        product = ops.prod(ops.where(early <= step, self.momentum_at(early), 1.0))
        now, then = self.momentum_at(step), self.momentum_at(step + 1)
        mean = (1 - now) / (1 - product) * gradient + then / (1 - product * then) * slots[0]
        return mean / (ops.sqrt(slots[1] / self.correction(self.beta_2, step)) + self.epsilon)


def named_weights(layer: Any) -> list[tuple[str, keras.Variable]]:
    """Each as layer/place, in nested models too."""
    if isinstance(layer, keras.Model):
        return [pair for inner in layer.layers for pair in named_weights(inner)]
    return [(f"{layer.name}/{place}", w) for place, w in enumerate(layer.weights)]


def places_of(model: keras.Model, names: list[str], among: Any = None) -> list[int]:
    """Those of these layers and weights, among all the trainable weights or some of them."""
    pairs, weights = named_weights(model), model.trainable_variables
    wanted = {id(w) for name, w in pairs if name in names or name.partition("/")[0] in names}
    weights = weights if among is None else [weights[place] for place in among]
    return [place for place, weight in enumerate(weights) if id(weight) in wanted]


def restore(optimizer: Any, model: keras.Model, path: Path, scale: Any = 1.0) -> bool:
    """Load the state of each weight that is as it was saved, and say if any is."""
    sums = {id(w): zlib.crc32(w.numpy().tobytes()) for w in model.weights}
    keys = {f"{name}/{sums[id(w)]}": id(w) for name, w in named_weights(model)}
    with np.load(path) as saved:
        if keys.keys().isdisjoint(saved["trained"]):
            return False
        slots = {keys[key]: scale * saved[key] for key in keys if key in saved}
        counts = dict(zip(map(keys.get, saved["keys"]), saved["counts"], strict=True))
        steps = saved["steps"]
    optimizer.build(model.trainable_variables)
    for group, step in zip(getattr(optimizer, "groups", [optimizer]), steps, strict=True):
        own = [id(weight) for weight in group._trainable_variables]
        group.iterations.assign(step)
        group.starts = [int(step - counts.get(weight, 0)) for weight in own]
        for place, weight in enumerate(own):
            for index, slot in enumerate(arrays := slots.get(weight, ())):
                group.variables[(place - len(own)) * len(arrays) + index].assign(slot)
    return True

"""Training steps of a Keras model, in two halves: the gradients, and the update from given ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from ports.frameworks.keras import losses
from ports.frameworks.keras import optimizer as optimizers
from ports.frameworks.keras.compiled import Compiled
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.steady import steady
from ports.frameworks.structures import flatten
from ports.graph.core import Graph
from ports.graph.training import Gradients, Setup


@dataclass
class Learner:
    model: Any
    optimizer: Any
    variables: dict[Any, Any]  # under the caller's keys
    compute_loss: Callable[[list[Any], list[Any]], Any]  # of inputs and targets, without penalties
    # With `replay`, each Dropout layer's input, and the uniform draws that made its mask.
    draws: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    penalty: Gradients = field(default_factory=lambda: Gradients(0.0, {}))  # the last one's share

    def gradients(
        self, inputs: list[np.ndarray], targets: list[Any], replay: bool = False
    ) -> Gradients:
        """In training mode, with nothing random but, with `replay`, the Dropout layers."""
        trainable = {id(variable) for variable in self.model.trainable_weights}
        trained = {key: v for key, v in self.variables.items() if id(v) in trainable}
        self.draws = []
        draws = self.draws if replay else None
        with steady(self.model, draws), tf.device("CPU"), tf.GradientTape(True) as tape:
            loss = self.compute_loss([*map(tf.constant, inputs)], targets)
            penalty = tf.add_n([0.0, *self.model.losses])
            total = loss + penalty

        def differentiated(value: Any) -> Gradients:
            found = tape.gradient(value, list(trained.values()))
            arrays = (
                np.zeros(v.shape, np.float32) if g is None else tf.convert_to_tensor(g).numpy()
                for g, v in zip(found, trained.values(), strict=True)
            )
            return Gradients(float(value), dict(zip(trained, arrays, strict=True)))

        self.penalty = differentiated(penalty)
        return differentiated(total)

    def apply(self, gradients: dict[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        """One step of the optimizer. Gives the weights after it."""
        pairs = [(tf.constant(array), self.variables[key]) for key, array in gradients.items()]
        self.optimizer.apply_gradients(pairs)
        return self.weights()

    def rate_at(self, step: int) -> float:
        """This leaves our copy of the optimizer at that step."""
        self.optimizer.iterations.assign(step)
        if hasattr(self.optimizer, "_decayed_lr"):
            return float(self.optimizer._decayed_lr(tf.float32))
        rate = self.optimizer._learning_rate
        return float(rate(step) if callable(rate) else rate.numpy())

    def weights(self) -> dict[Any, np.ndarray]:
        return {key: np.array(variable.numpy()) for key, variable in self.variables.items()}

    @contextmanager
    def restoring(self) -> Iterator[None]:
        before = self.model.get_weights()
        try:
            yield
        finally:
            self.model.set_weights(before)


def of_source(
    source: Source,
    graph: Graph,
    compiled: Compiled,
    class_weight: tuple[float, ...] | None,
    fresh: bool = False,
) -> tuple[Learner, Callable[[], Setup], str]:
    """A learner whose keys are the graph's weights, its setup, and why any saved state is lost."""
    optimizer = optimizers.copy_of(source, compiled)
    lost = optimizers.start(optimizer, source, None if fresh else compiled)
    weighted = losses.weighted_losses(source, graph, compiled)
    weights = list(dict.fromkeys(weight.root for weight in graph.weights()))

    def compute_loss(inputs: list[Any], targets: list[Any]) -> Any:
        outputs = flatten(source.call(inputs, training=True))
        given = (
            {"sample_weight": losses.sample_weights(class_weight, targets[0])}
            if class_weight
            else {}
        )
        rows = zip(weighted, targets, outputs, strict=True)
        return sum(
            w * tf.reduce_mean(loss(tf.constant(t), y, **given)) for (loss, w), t, y in rows if loss
        )

    def describe() -> Setup:
        terms = [loss and losses.describe(loss, weight, class_weight) for loss, weight in weighted]
        record = optimizers.describe(optimizer, weights)
        return Setup(terms, record, losses.penalties(weights), losses.constraints(weights))

    return (
        Learner(source.model, optimizer, {w: w.variable for w in weights}, compute_loss),
        describe,
        lost,
    )

"""What stands in for tapes, optimizers, metrics and `model.losses` while a step is traced."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn
from unittest import mock

import tensorflow as tf

from ports.frameworks.keras import layers, state
from ports.frameworks.keras.trace import spec_of
from ports.frameworks.keras.training.learner import diverted, penalties_of
from ports.frameworks.keras.training.trace_step import StepTracer
from ports.graph.core import Op, Value
from ports.graph.training import UnportableError, rounded
from ports.ops.training_step import Backward, InputGradient, Penalty, Tape, Update, Watch


@dataclass(eq=False)
class Differentiation:
    """One call of `tape.gradient`, with the optimizers that get its results."""

    optimizers: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class Gradient:
    """That of a weight. It can only be clipped with the others, and given to an optimizer."""

    variable: Any
    made_by: Differentiation
    max_norm: float | None = None

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnportableError("it computes with the gradients of the weights")

    __tf_tensor__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __neg__ = _refuse


class Unlogged:
    """The result of a metric that is no mean of one batch."""


class StandIns:
    def __init__(self, tracer: StepTracer) -> None:
        self.tracer, self.model = tracer, tracer.model
        self.updated: dict[str, list[Any]] = {}  # the variables of each optimizer, by its name
        self.tapes = 0  # that are recording
        self.means: dict[int, list[Any]] = {}  # what each metric was given, by its id
        self.has_penalties = bool(penalties_of(self.model))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        items, keras = state.reachable(self.model), self.tracer.keras
        patches: list[layers.Patch] = [(tf, "clip_by_global_norm", self._clip)]
        for optimizer in filter(state.is_optimizer, items):
            patches += diverted(optimizer, self._apply)
        for metric in (item for item in items if isinstance(item, keras.metrics.Metric)):
            patches.append((metric, "update_state", functools.partial(self._note, metric)))
            patches.append((metric, "result", functools.partial(self._result, metric)))
        methods = {
            "__enter__": self._enter,
            "__exit__": self._exit,
            "watch": self._watch,
            "gradient": self._gradient,
        }
        with ExitStack() as stack:
            stack.enter_context(layers.patched(patches))
            for name, method in methods.items():
                stand_in = self._at_the_top(method, getattr(tf.GradientTape, name))
                stack.enter_context(mock.patch.object(tf.GradientTape, name, stand_in))
            losses = property(lambda layer: self._losses(layer))
            stack.enter_context(mock.patch.object(keras.layers.Layer, "losses", losses))
            yield

    def _at_the_top(self, ours: Any, theirs: Any) -> Any:
        return lambda *args, **kwargs: (ours if self.tracer.is_at_the_top else theirs)(
            *args, **kwargs
        )

    def _effect(self, op: Op, *tensors: Any) -> None:
        self.tracer.event(lambda: op, [*tensors])

    def _name(self, name: str) -> str | None:
        return name if len(self.updated) > 1 else None

    # Tapes

    def _enter(self, tape: Any) -> Any:
        if not self.tapes:
            self._effect(Tape(starts=True))
        self.tapes += 1
        return tape

    def _exit(self, tape: Any, kind: Any, *error: object) -> None:
        self.tapes -= 1
        if not self.tapes and kind is None:
            self._effect(Tape(starts=False))

    def _watch(self, tape: Any, tensor: Any) -> None:
        for item in tf.nest.flatten(tensor):
            if tf.is_symbolic_tensor(item):
                self._effect(Watch(), item)

    def _gradient(self, tape: Any, target: Any, sources: Any, **options: Any) -> Any:
        if (
            options.keys() - {"unconnected_gradients"}
            or options.get("unconnected_gradients", "none") != "none"
        ):
            raise UnportableError(f"it calls `gradient` with {', '.join(options)}")
        losses = tf.nest.flatten(target)
        loss = losses[0] if len(losses) == 1 else tf.add_n([*map(tf.reduce_sum, losses)])
        if all(map(tf.is_symbolic_tensor, tf.nest.flatten(sources))):
            op = InputGradient(is_differentiated=bool(self.tapes))
            return tf.nest.map_structure(
                lambda x: self.tracer.event(lambda: op, [loss, x], [spec_of(x)])[0], sources
            )
        made = Differentiation()
        self.tracer.event(lambda: self._backward(made), [loss])
        return tf.nest.map_structure(lambda variable: Gradient(variable, made), sources)

    def _backward(self, made: Differentiation) -> Op | None:
        return Backward(tuple(map(self._name, made.optimizers))) if made.optimizers else None

    # Optimizers

    def _clip(self, gradients: Any, clip_norm: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, norm = list(gradients), tf.get_static_value(clip_norm)
        if args or kwargs or norm is None or not all(isinstance(g, Gradient) for g in gradients):
            return tf.compat.v1.clip_by_global_norm(gradients, clip_norm, *args, **kwargs)
        return [replace(g, max_norm=rounded(float(norm))) for g in gradients], Unlogged()

    def _apply(self, optimizer: Any, pairs: Iterable[tuple[Any, Any]]) -> None:
        held = (name for name, item in vars(self.model).items() if item is optimizer)
        if not (name := next(held, "")):
            raise UnportableError("it uses an optimizer that is no attribute of the model")
        variables, norms = self.updated.setdefault(name, []), set()
        for gradient, variable in pairs:
            if (
                not isinstance(gradient, Gradient)
                or gradient.variable.handle is not variable.handle
            ):
                raise UnportableError(f"it gives {name} other values than a tape's gradients")
            gradient.made_by.optimizers[name] = None
            norms.add(gradient.max_norm)
            if not any(variable.handle is other.handle for other in variables):
                variables.append(variable)
        if len(norms) != 1:
            raise UnportableError(f"it gives {name} no gradients, or clips only some")
        self.tracer.event(lambda: Update(self._name(name), *norms), [])

    # Losses and metrics

    def _losses(self, layer: Any) -> list[Any]:
        inside = {*map(id, layers.operations(layer))}
        terms = [term for owner, term in self.tracer.added if id(owner) in inside]
        if layer is self.model and self.has_penalties:
            return [*terms, *self.tracer.event(Penalty, [], [Value(())])]
        return [*terms, *penalties_of(layer)]

    def _note(self, metric: Any, *args: Any, **kwargs: Any) -> None:
        """A metric that is the mean of some values has their mean over this batch."""
        mean = self.tracer.keras.metrics.Mean
        values: Any = Unlogged()
        is_weighted = any(x is not None for x in (*args[2:], kwargs.get("sample_weight")))
        if type(metric) is mean and args:
            values = tf.cast(args[0], "float32")
            if values.shape.rank and (is_weighted or args[1:]):
                values = Unlogged()
        elif isinstance(metric, mean) and hasattr(metric, "_fn") and args[1:] and not is_weighted:
            y_true, y_pred = (tf.cast(x, "float32") for x in args[:2])
            if y_true.shape == y_pred.shape or "Sparse" in type(metric).__name__:
                values = tf.cast(metric._fn(y_true, y_pred, **metric._fn_kwargs), "float32")
        self.means.setdefault(id(metric), []).append(values)

    def _result(self, metric: Any) -> Any:
        given = self.means.get(id(metric), [])
        if not given or metric is getattr(self.model, "_compile_metrics", None):
            return {}  # which Keras's logs take no entry from
        if len(given) > 1 or isinstance(given[0], Unlogged):
            return Unlogged()
        return tf.reduce_mean(given[0]) if given[0].shape.rank else given[0]

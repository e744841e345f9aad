"""PyTorch's parameter groups, and several optimizers on one model."""

from typing import Any

import keras
from keras import ops

from keras_ref.compat.optimizers import TorchOptimizer, places_of


class ParameterGroups(TorchOptimizer):
    """An optimizer for each group of weights. A weight in no group does not train.

    `members` has the places of each group's weights. With `clips_all`, the gradients of the others
    count in the clipping too.
    """

    def __init__(self, groups: Any, members: Any, *, clips_all: bool = False, **kwargs: Any):
        super().__init__(kwargs.pop("learning_rate", 0.0), [], **kwargs)
        self.groups, self.members, self.clips_all = list(groups), members, clips_all
        self.shares: list[float] = []

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            for group, places in zip(self.groups, self.members, strict=True):
                group.build([variables[place] for place in places])

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        variables = list(trainable_variables or self._trainable_variables)
        self.build(variables)
        pairs = list(zip(grads, variables, strict=True))
        if not self.clips_all:
            pairs = self.of(pairs, {place for places in self.members for place in places})
        super().apply([g for g, _ in pairs], [variable for _, variable in pairs])

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        pairs = list(zip(grads, variables, strict=True))
        for group, places in zip(self.groups, self.members, strict=True):
            if own := self.of(pairs, set(places)):
                group.apply_gradients(own)
            else:  # its schedule moves on all the same
                group.iterations.assign_add(1)

    def of(self, pairs: list[Any], places: set[int]) -> list[Any]:
        return [(g, v) for g, v in pairs if self._get_variable_index(v) in places]

    @property
    def variables(self) -> list[keras.Variable]:
        return [*self._variables, *(v for group in self.groups for v in group.variables)]

    @property
    def iterations(self) -> Any:
        return self.groups[0].iterations

    @property
    def learning_rate(self) -> Any:
        """The largest. When it is set, the others keep their ratios to it."""
        return ops.max(ops.stack([ops.cast(g.learning_rate, "float32") for g in self.groups]))

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if largest := float(self.learning_rate):
            self.shares = [float(group.learning_rate) / largest for group in self.groups]
        for place, group in enumerate(self.groups):
            group.learning_rate = rate * self.shares[place] if self.shares else rate

    def save_own_variables(self, store: Any) -> None:
        """Each group saves its own."""
        store["0"] = self._iterations.numpy()

    def load_own_variables(self, store: Any) -> None:
        self._iterations.assign(store["0"])

    def get_config(self) -> dict[str, Any]:
        groups = [keras.optimizers.serialize(group) for group in self.groups]
        return super().get_config() | {"groups": groups, "members": self.members}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        groups = [keras.optimizers.deserialize(each, custom_objects) for each in config["groups"]]
        return cls(groups, **{name: x for name, x in config.items() if name != "groups"})


def split_weights(model: keras.Model, groups: list[Any], untrained: Any = ()) -> list[list[int]]:
    """The places of each group's weights. The group `...` has all others, new ones too."""
    named = [name for names in groups if names is not ... for name in names]
    taken = set(places_of(model, [*named, *untrained]))
    others = [place for place in range(len(model.trainable_variables)) if place not in taken]
    return [others if names is ... else places_of(model, names) for names in groups]


class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Any, share: float) -> None:
        is_config = isinstance(schedule, dict)
        self.schedule = keras.optimizers.schedules.deserialize(schedule) if is_config else schedule
        self.share = share

    def __call__(self, step: Any) -> Any:
        return self.share * self.schedule(step)

    def get_config(self) -> dict[str, Any]:
        schedule = keras.optimizers.schedules.serialize(self.schedule)
        return {"schedule": schedule, "share": self.share}


def scaled_rate(rate: Any, share: float) -> Any:
    """A share of a number or of a schedule."""
    return ScaledSchedule(rate, share) if callable(rate) else share * rate

"""PyTorch's optimizers, as statements of a Keras port's `training.py`, and their state."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ports.codegen.source_file import HERE
from ports.codegen.tree import (
    NONE,
    Assign,
    Conditional,
    Evaluate,
    Expression,
    If,
    Name,
    Statement,
    call,
    expression,
    omit_if_default,
    operation,
)
from ports.frameworks import writing
from ports.frameworks.keras.training.write_schedules import ScheduleClasses
from ports.frameworks.keras.write import STAGED_WEIGHTS
from ports.graph.core import Weight
from ports.graph.groups import Group, Scheduler
from ports.graph.optimizers import OptimizerKind
from ports.ops.dense import Embedding
from ports.ops.indexing import Gather

STATE_FILE = "optimizer.npz"
MODEL, OPTIMIZER, RESUME, LR = Name("model"), Name("optimizer"), Name("resume"), Name("lr")
MEMBERS, RATES = Name("members"), Name("rates")


@dataclass
class OptimizerWriter:
    groups: list[Group]
    port: writing.Port
    schedules: ScheduleClasses = field(default_factory=ScheduleClasses)

    def __post_init__(self) -> None:
        self.owners = list(dict.fromkeys(group.owner for group in self.groups))
        self.trainable = [weight for weight in self.port.locations if weight.trainable]
        held = {weight for group in self.groups for weight in group.weights}
        self.untrained = [weight for weight in self.trainable if weight not in held]
        self.is_split = len(self.groups) > 1 or bool(self.untrained)
        self.has_progress = any(g.epoch or (g.plateau and g.plateau.progress) for g in self.groups)
        self.has_state = self.has_progress or any(g.slots or g.position for g in self.groups)

    def statements(self) -> list[Statement]:
        """They leave `optimizer`."""
        body: list[Statement] = []
        if len(self.owners) > 1:
            for_all = call("dict.fromkeys", self.owners, LR)
            body.append(
                Assign(RATES, Conditional(LR, call("isinstance", LR, Name("dict")), for_all))
            )
        first, options = self.groups[0], dict[str, object]()
        if first.clipping:
            options[first.clipping.kind.value] = first.clipping.limit
        if self.is_split:
            body.append(Assign(MEMBERS, self._members()))
            groups = [self._constructor(g, MEMBERS[place]) for place, g in enumerate(self.groups)]
            body.append(Assign(Name("groups"), expression(groups)))
            options["clips_all"] = omit_if_default(first.clips_all, False)
            made: Expression = call("ParameterGroups", Name("groups"), MEMBERS, **options)
        else:
            made = self._constructor(first, NONE, **options)
        return [*body, Assign(OPTIMIZER, made), *self._resuming()]

    def _resuming(self) -> list[Statement]:
        if not self.has_state:
            return []
        arguments = [OPTIMIZER, MODEL, HERE / STATE_FILE]
        first = self.groups[0]
        if first.kind is OptimizerKind.SGD and first.slots and self._is_stock_exact(first):
            # Keras's momentum holds past steps, and PyTorch's past gradients.
            arguments.append(-call("float", OPTIMIZER.attribute("learning_rate")))
        restore = call("restore", *arguments)
        if self.has_progress:
            return [Assign(RESUME, operation("and", RESUME, restore))]
        return [If(RESUME, (Evaluate(restore),))]

    def _members(self) -> Expression:
        """The group of the model's last weight takes those that the user adds, such as a head."""
        order = {weight: place for place, weight in enumerate(self.port.plan.graph.weights())}
        last = max(self.groups, key=lambda group: max(order.get(w, 0) for w in group.weights))
        names = [... if group is last else self._names(group.weights) for group in self.groups]
        untrained = omit_if_default(self._names(self.untrained), [])
        return call("split_weights", MODEL, names, untrained=untrained)

    def _tensors(self, weights: Iterable[Weight]) -> list[str]:
        held = (self.port.locations.get(weight, ()) for weight in weights)
        return list(dict.fromkeys(location.name for each in held for location in each))

    def _names(self, weights: list[Weight]) -> list[str]:
        """A layer's name, where nothing else in it trains, and else layer/place."""
        own = self._tensors(weights)
        shared = {name.partition("/")[0] for name in {*self._tensors(self.trainable)} - {*own}}
        layers = [name.partition("/")[0] for name in own]
        pairs = zip(own, layers, strict=True)
        return list(dict.fromkeys(name if layer in shared else layer for name, layer in pairs))

    def _is_stock_exact(self, group: Group) -> bool:
        """Whether Keras's own class takes PyTorch's steps."""
        has_l2 = group.weight_decay and group.coupled
        if self.is_split or has_l2 or any(weight.twice for weight in group.weights):
            return False
        # Keras clips and squares each looked-up row by itself, where PyTorch sums those of one id.
        nodes = self.port.plan.graph.nodes
        looks_up = any(isinstance(node.op, Embedding | Gather) for node in nodes)
        if looks_up and (group.clipping or group.kind is not OptimizerKind.SGD):
            return False
        return group.spec.keras_is_exact(group)

    def _constructor(self, group: Group, among: Expression, **more: object) -> Expression:
        options: dict[str, Any] = {**group.spec.keras_arguments(group.settings)}
        if group.weight_decay:
            options["l2" if group.coupled else "weight_decay"] = group.weight_decay
        doubled = [weight for weight in group.weights if weight.twice]
        for name, weights in (("undecayed", group.undecayed), ("doubled", doubled)):
            if weights:
                names = self._names(weights)
                options[name] = call("places_of", MODEL, names, omit_if_default(among, NONE))
        stock = self._is_stock_exact(group)
        name = f"keras.optimizers.{group.kind}" if stock else f"Torch{group.kind}"
        return call(name, self._rate(group), **options, **more)

    def _rate(self, group: Group) -> Expression:
        given: Expression = LR
        if len(self.owners) > 1:
            given = RATES[group.owner] if group.lacks_schedule else RATES.method("get", group.owner)
        scaled = given if group.share == 1 else call("scaled_rate", given, group.share)
        if group.lacks_schedule:
            return scaled
        schedule = group.schedule
        own = self.schedules.instance(schedule) if isinstance(schedule, Scheduler) else group.rate
        return Conditional(expression(own), operation("is", given, NONE), scaled)

    def save_state(self, folder: Path) -> None:
        """For each of the port's weights, all its slots in one array, under a key of its values."""
        names = self._tensors(weight for group in self.groups for weight in group.weights)
        keys, varied = {}, []
        with np.load(folder.parent / STAGED_WEIGHTS) as staged:
            for name in names:
                array = np.asarray(staged[name], np.float32)
                keys[name] = f"{name}/{zlib.crc32(array.tobytes())}"
                if array.size and np.ptp(array):  # as the weight of a new model may not be
                    varied.append(keys[name])
        state: dict[str, Any] = {}
        counts: dict[str, int] = {}
        for group in self.groups:
            slots = [self.port.as_ported(arrays) for arrays in group.slots.values()]
            for name in slots[0] if slots else ():
                state[keys[name]] = np.stack([slot[name] for slot in slots])
            counts |= {keys[x]: n for w, n in group.counts.items() for x in self._tensors([w])}
        state["steps"] = [group.position for group in self.groups]
        state["keys"], state["counts"] = list(counts), list(counts.values())
        np.savez(folder / STATE_FILE, allow_pickle=False, trained=varied or list(counts), **state)

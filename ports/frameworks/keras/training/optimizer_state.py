"""Putting a Keras optimizer in the state that was saved."""

import operator
from typing import Any

import numpy as np

from ports.errors import users_code
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import loss_scaling
from ports.frameworks.keras.training.optimizer import is_legacy
from ports.frameworks.opened import Compiled

MAX_COUNTERS = 2  # scalars before the slots: the step, and the rate or Nadam's product
NADAM_HORIZON = 10_000  # steps, after which the product of its momenta is nothing


def of_live(optimizer: Any) -> Compiled:
    """Any live optimizer with its state, as `copy_of` and `start` take it."""
    return Compiled(optimizer, None, None, [np.array(v.numpy()) for v in _variables(optimizer)])


def _variables(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def built_on(optimizer: Any, candidates: list[Any]) -> list[Any]:
    """Those that a live optimizer has state for, in its order: none before its first step."""
    if is_legacy(optimizer):
        keys, key_of = list(optimizer._slots), operator.attrgetter("_unique_id")
    elif hasattr(optimizer, "_trainable_variables_indices"):
        keys, key_of = list(optimizer._trainable_variables_indices), optimizer._var_key
    else:  # Keras 2
        keys, key_of = list(getattr(optimizer, "_index_dict", ())), optimizer._var_key
    by_key = {key_of(variable): variable for variable in candidates}
    return [by_key[key] for key in keys if key in by_key]


def start(
    optimizer: Any, source: Source, compiled: Compiled | None, variables: list[Any] | None = None
) -> str:
    """Build it, in the saved state if that is given. Says why, where that is lost.

    `variables` are those that it trains, if not all, in the order that `built_on` gives.
    """
    variables = variables or source.model.trainable_weights
    build = optimizer._create_all_weights if is_legacy(optimizer) else optimizer.build
    with users_code():
        build(variables)
    if compiled is None or hasattr(optimizer, "unported"):
        return ""
    if vars(optimizer).get("ported_loss_scale"):
        compiled, _ = loss_scaling.unwrapped(source, compiled)
    if not compiled.state:
        return compiled.lost
    if is_legacy(optimizer) and type(optimizer).__name__ != "Ftrl":  # whose slots are by weight
        return _start_legacy(optimizer, source, compiled, variables)

    own, state = _variables(optimizer), compiled.state
    if len(state) <= MAX_COUNTERS and not state[0]:  # it has taken no step
        return ""
    if _shapes(own) != _shapes(state):
        return "it does not fit the weights that are trainable now"
    for variable, array in zip(own, state, strict=True):
        variable.assign(array)
    if hasattr(optimizer, "_u_product_counter"):
        optimizer._u_product_counter = int(state[0]) + 1
    return ""


def _shapes(tensors: list[Any]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _start_legacy(optimizer: Any, source: Source, compiled: Compiled, variables: list[Any]) -> str:
    """The state is some counters, then one slot for all weights, then the next."""
    counters = 0
    while counters < min(MAX_COUNTERS, len(compiled.state)) and not compiled.state[counters].shape:
        counters += 1
    if names := optimizer.get_slot_names():
        arrays = compiled.state[counters:][: len(names) * len(variables)]
        orders = _possible_orders(source, compiled, variables)
        fitting = [order for order in orders if _shapes(order) * len(names) == _shapes(arrays)]
        if len(fitting) != 1:
            return "it cannot be matched to the weights that are trainable now" if arrays else ""
        slots = [optimizer.get_slot(variable, name) for name in names for variable in fitting[0]]
        for slot, array in zip(slots, arrays, strict=True):
            slot.assign(array)

    step = int(compiled.state[0]) if counters else 0
    optimizer.iterations.assign(step)
    if hasattr(optimizer, "_m_cache"):
        # Nadam's running product, which not every version saves.
        decays = 0.96 ** (np.arange(1, min(step, NADAM_HORIZON) + 1) * optimizer._initial_decay)
        optimizer._m_cache.assign(np.prod(optimizer.get_config()["beta_1"] * (1 - decays / 2)))
    return ""


def _possible_orders(source: Source, compiled: Compiled, variables: list[Any]) -> list[list[Any]]:
    """The distinct orders of the weights in a saved slot. Some of Keras 2.0 sorted them by name."""
    if not compiled.version.startswith("2.0."):
        return [variables]
    saved_as = {}
    for layer in source.model.layers:
        names = compiled.weight_names.get(layer.name, ())
        for variable, name in zip(layer.weights, names, strict=False):
            saved_as[id(variable)] = name
    by_name = sorted(variables, key=lambda variable: saved_as.get(id(variable), ""))
    if all(a is b for a, b in zip(variables, by_name, strict=True)):
        return [variables]
    return [variables, by_name]

"""A Keras optimizer, as `make_optimizer` of a PyTorch port's `training.py`, and its state."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ports.codegen.tree import (
    NONE,
    Assign,
    Call,
    Comprehension,
    DictComprehension,
    Evaluate,
    Expression,
    Function,
    Name,
    Parameter,
    Return,
    Statement,
    Tuple,
    call,
    omit_if_default,
    operation,
)
from ports.frameworks import writing
from ports.graph.core import Weight
from ports.graph.training import Optimizer, Setup

STATE_FILE = "optimizer.safetensors"
MODEL, OPTIMIZER, PARAMETERS = Name("model"), Name("optimizer"), Name("parameters")
NAME, P = Name("name"), Name("p")


def make_optimizer(setup: Setup, port: writing.Port) -> Function:
    record = setup.optimizer
    trainable = DictComprehension(
        NAME, P, Tuple((NAME, P)), MODEL.method("named_parameters"), P.attribute("requires_grad")
    )
    body: list[Statement] = [
        Assign(PARAMETERS, trainable),
        Assign(OPTIMIZER, _optimizer(record)[0]),
    ]
    if record.has_state:
        body.append(Evaluate(call("restore", OPTIMIZER, PARAMETERS, Name("HERE") / STATE_FILE)))
    if record.schedule:
        step = omit_if_default(record.step, 0)
        body.append(Evaluate(call("schedule", OPTIMIZER, Name("learning_rate"), step=step)))
    if record.clipping:
        body.append(Evaluate(call("clip", OPTIMIZER, *record.clipping)))
    if record.weight_decay and not _decays_by_itself(record):
        body.append(Evaluate(call("decay", OPTIMIZER, record.weight_decay, _decayed(record, port))))
    if setup.constraints:
        body.append(_constrain(setup, port))
        body.append(Evaluate(OPTIMIZER.method("register_step_post_hook", Name("constrain"))))
    return Function(
        "make_optimizer",
        (Parameter("model", Name("nn.Module")),),
        (*body, Return(OPTIMIZER)),
        Name("torch.optim.Optimizer"),
        f"Keras's {record.kind}, at step {record.step:,}. Make it after `model.to(device)`.",
    )


def _decays_by_itself(record: Optimizer) -> bool:
    """Whether its class can shrink the weights as Keras does. Otherwise a hook does."""
    return record.kind == "Adam" and not record.undecayed


def _decayed(record: Optimizer, port: writing.Port) -> Expression:
    spared = [location.name for weight in record.undecayed for location in port.locations[weight]]
    if not spared:
        return PARAMETERS.method("values")
    decays = operation("not in", NAME, spared)
    items = PARAMETERS.method("items")
    return Comprehension(P, Tuple((NAME, P)), items, is_list=False, condition=decays)


def save_state(record: Optimizer, port: writing.Port, folder: Path) -> None:
    save_file(_state(_optimizer(record)[1], record, port), folder / STATE_FILE)


def _optimizer(record: Optimizer) -> tuple[Call, dict[str, dict[Weight, np.ndarray]]]:
    """The code that makes it, and its slots as that class holds them."""
    given, slots, kind = record.settings, dict(record.slots), record.kind
    name, options = f"torch.optim.{kind}", dict[str, Any](lr=record.rate)
    if "beta_1" in given:
        options["betas"] = omit_if_default((given["beta_1"], given["beta_2"]), (0.9, 0.999))
    if kind != "SGD":
        options["eps"] = given["epsilon"]

    def rescale(slot: str, factor: float, offset: float = 0.0) -> None:
        if slot in slots:
            slots[slot] = {weight: array * factor + offset for weight, array in slots[slot].items()}

    if kind == "SGD" and given["momentum"]:
        options |= {
            "momentum": given["momentum"],
            "nesterov": omit_if_default(given["nesterov"], False),
        }
        name = "KerasSGD" if record.schedule or not record.rate else name
        rescale("momentum_buffer", -1 if name == "KerasSGD" else -1 / record.rate)
    elif kind == "Adam":
        name = name if record.dialect == "torch" else "KerasAdam"
        options["amsgrad"] = omit_if_default(given["amsgrad"], False)
        if record.weight_decay and not record.undecayed:
            options |= {"weight_decay": record.weight_decay, "decoupled_weight_decay": True}
    elif kind == "RMSprop":
        name = name if record.dialect == "legacy" and not given["momentum"] else "KerasRMSprop"
        options |= {"alpha": given["rho"], "momentum": omit_if_default(given["momentum"], 0.0)}
        options["centered"] = omit_if_default(given["centered"], False)
    elif kind == "Adagrad":
        # Keras's epsilon is inside the root, where it is part of the sum.
        inside = given["epsilon"] if record.dialect == "keras" else 0.0
        options["initial_accumulator_value"] = given["initial_accumulator_value"] + inside
        options["eps"] -= inside
        rescale("sum", 1, inside)
    elif kind == "Adadelta":
        options["rho"] = given["rho"]
    elif kind == "Adamax":
        name = "KerasAdamax"
    elif kind == "Nadam":
        name, options["momentum_decay"] = "torch.optim.NAdam", given["momentum_decay"]
    return call(name, PARAMETERS.method("values"), **options), slots


def _state(
    slots: dict[str, dict[Weight, np.ndarray]], record: Optimizer, port: writing.Port
) -> dict[str, np.ndarray]:
    counters: dict[str, float] = {"step": record.step}
    counters |= {"mu_product": record.momentum_product} if record.kind == "Nadam" else {}
    state = {
        f"{name}:{slot}": array
        for slot, arrays in slots.items()
        for name, array in port.as_ported(arrays).items()
    }
    names = (
        location.name
        for weight, locations in port.locations.items()
        if weight.trainable
        for location in locations
    )
    return state | {
        f"{name}:{key}": np.array(n, np.float32) for name in names for key, n in counters.items()
    }


def _constrain(setup: Setup, port: writing.Port) -> Function:
    body = [
        Evaluate(code)
        for weight, constraint in setup.constraints.items()
        for code in _constraint(weight, *constraint, port)
    ]
    return Function("constrain", (Parameter("*_", Name("Any")),), tuple(body), NONE)


def _constraint(
    weight: Weight, kind: str, config: dict[str, Any], port: writing.Port
) -> list[Expression]:
    tensors = [MODEL.attribute(location.name) for location in port.locations[weight]]
    if kind == "NonNeg":
        return [tensor.attribute("data").method("clamp_", min=0) for tensor in tensors]
    dims = _norm_dims(weight, config["axis"], port)
    if kind == "UnitNorm":
        low, high = 1.0, 1.0
    else:
        low, high = float(config.get("min_value", 0)), float(config["max_value"])
    rate = omit_if_default(float(config.get("rate", 1)), 1.0)
    return [call("constrain_norm", tensor, dims, low, high, rate=rate) for tensor in tensors]


def _norm_dims(weight: Weight, axis: int | list[int] | None, port: writing.Port) -> tuple[int, ...]:
    """The dims of the port's tensor that hold what Keras's weight has along `axis`.

    Each value is labelled with the norm that it counts towards, and the labels are ported.
    """
    shape, rank = weight.array.shape, weight.array.ndim
    axes = range(rank) if axis is None else np.atleast_1d(axis) % rank
    kept = [1 if place in axes else size for place, size in enumerate(shape)]
    labels = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), shape)
    ported = port.locations[weight][0].mapping.to_torch(labels)
    return tuple(dim for dim in range(ported.ndim) if not np.ptp(ported, dim).any())

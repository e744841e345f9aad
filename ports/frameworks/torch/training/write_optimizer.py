"""A Keras optimizer, as `make_optimizer` of a PyTorch port's `training.py`, and its state."""

import dataclasses
import math
from pathlib import Path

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
from ports.graph.optimizers import Dialect, Optimizer, OptimizerKind
from ports.graph.training import Constraint, NonNegative, Setup

STATE_FILE = "optimizer.safetensors"
MODEL, OPTIMIZER, PARAMETERS = Name("model"), Name("optimizer"), Name("parameters")
NAME, P = Name("name"), Name("p")


def make_optimizer(setup: Setup, port: writing.Port) -> Function:
    record = _as_torch_holds_it(setup.optimizer)
    trainable = DictComprehension(
        NAME, P, Tuple((NAME, P)), MODEL.method("named_parameters"), P.attribute("requires_grad")
    )
    body: list[Statement] = [
        Assign(PARAMETERS, trainable),
        Assign(OPTIMIZER, _constructor(record)),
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
    return record.spec.torch_can_decouple_decay and not record.undecayed


def _decayed(record: Optimizer, port: writing.Port) -> Expression:
    spared = [location.name for weight in record.undecayed for location in port.locations[weight]]
    if not spared:
        return PARAMETERS.method("values")
    decays = operation("not in", NAME, spared)
    items = PARAMETERS.method("items")
    return Comprehension(P, Tuple((NAME, P)), items, is_list=False, condition=decays)


def _constructor(record: Optimizer) -> Call:
    spec = record.spec
    options = spec.torch_arguments(record.settings)
    if record.weight_decay and _decays_by_itself(record):
        options |= {"weight_decay": record.weight_decay, "decoupled_weight_decay": True}
    stock = f"torch.optim.{spec.torch_classes[0]}"
    name = stock if spec.torch_is_exact(record) else f"Keras{record.kind}"
    return call(name, PARAMETERS.method("values"), lr=record.rate, **options)


def _as_torch_holds_it(record: Optimizer) -> Optimizer:
    """With the settings and slots at which the port's class takes the same steps."""
    settings, slots = dict(record.settings), dict(record.slots)

    def rescale(slot: str, factor: float, offset: float = 0.0) -> None:
        if slot in slots:
            slots[slot] = {weight: array * factor + offset for weight, array in slots[slot].items()}

    if record.is_plain_sgd:
        settings["nesterov"] = False  # which Keras ignores here, and PyTorch refuses
    elif record.kind is OptimizerKind.SGD:
        # From past steps to past gradients. KerasSGD divides by the rate itself, at each step.
        rescale("momentum_buffer", -1 / record.rate if record.spec.torch_is_exact(record) else -1)
    elif record.kind is OptimizerKind.ADAGRAD and record.dialect is Dialect.KERAS:
        # Keras's epsilon is inside the root, where it is part of the sum.
        rescale("sum", 1, offset=settings["epsilon"])
        settings["initial_accumulator_value"] += settings["epsilon"]
        settings["epsilon"] = 0.0
    return dataclasses.replace(record, settings=settings, slots=slots)


def save_state(record: Optimizer, port: writing.Port, folder: Path) -> None:
    """Each tensor is under `parameter:slot`. PyTorch keeps the counters for each parameter too."""
    state = {}
    for slot, arrays in _as_torch_holds_it(record).slots.items():
        for name, array in port.as_ported(arrays).items():
            state[f"{name}:{slot}"] = array
    trained = [each.name for w in port.locations if w.trainable for each in port.locations[w]]
    for name in trained:
        state[f"{name}:step"] = np.array(record.step, np.float32)
        if record.kind is OptimizerKind.NADAM:
            state[f"{name}:mu_product"] = np.array(record.momentum_product, np.float32)
    save_file(state, folder / STATE_FILE)


def _constrain(setup: Setup, port: writing.Port) -> Function:
    body = [
        Evaluate(code)
        for weight, constraint in setup.constraints.items()
        for code in _constraint(weight, constraint, port)
    ]
    return Function("constrain", (Parameter("*_", Name("Any")),), tuple(body), NONE)


def _constraint(weight: Weight, constraint: Constraint, port: writing.Port) -> list[Expression]:
    tensors = [MODEL.attribute(location.name) for location in port.locations[weight]]
    if isinstance(constraint, NonNegative):
        return [tensor.attribute("data").method("clamp_", min=0) for tensor in tensors]
    dims, rate = _norm_dims(weight, constraint.axes, port), omit_if_default(constraint.rate, 1.0)
    return [
        call("constrain_norm", tensor, dims, constraint.low, constraint.high, rate=rate)
        for tensor in tensors
    ]


def _norm_dims(weight: Weight, axes: tuple[int, ...], port: writing.Port) -> tuple[int, ...]:
    """The dims of the port's tensor that hold what Keras's weight has along `axes`.

    Each value is labelled with the norm that it counts towards, and the labels are ported.
    """
    shape = weight.array.shape
    kept = [1 if place in axes else size for place, size in enumerate(shape)]
    labels = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), shape)
    ported = port.locations[weight][0].mapping.to_torch(labels)
    return tuple(dim for dim in range(ported.ndim) if not np.ptp(ported, dim).any())

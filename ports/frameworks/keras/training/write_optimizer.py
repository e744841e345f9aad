"""A PyTorch optimizer, as statements of a Keras port's `training.py`, and its state."""

from pathlib import Path

import numpy as np

from ports.codegen.tree import Assign, Evaluate, Expression, Name, Statement, call
from ports.frameworks import writing
from ports.graph.core import Weight
from ports.graph.optimizers import Optimizer, OptimizerKind
from ports.ops.dense import Embedding
from ports.ops.indexing import Gather

STATE_FILE = "optimizer.npz"
MODEL, OPTIMIZER = Name("model"), Name("optimizer")


def make_optimizer(record: Optimizer, port: writing.Port) -> list[Statement]:
    body: list[Statement] = [Assign(OPTIMIZER, _constructor(record, port))]
    if record.undecayed:
        spared = [_variable(weight, port) for weight in record.undecayed]
        body.append(Evaluate(OPTIMIZER.method("exclude_from_weight_decay", spared)))
    if doubled := [_variable(weight, port) for weight in port.locations if weight.twice]:
        body.append(Evaluate(OPTIMIZER.method("double_steps", doubled)))
    if record.has_state:
        body.append(Evaluate(call("restore", OPTIMIZER, MODEL, Name("HERE") / STATE_FILE)))
    return body


def save_state(record: Optimizer, port: writing.Port, folder: Path) -> None:
    """The step count, and for each of the port's weights all its slots in one array."""
    factor = 1.0
    if record.kind is OptimizerKind.SGD and _is_stock_exact(record, port):
        factor = -record.rate  # its momentum holds past steps, and PyTorch's past gradients
    slots = [port.as_ported(arrays) for arrays in record.slots.values()]
    names = slots[0] if slots else ()
    stacked = {name: factor * np.stack([slot[name] for slot in slots]) for name in names}
    np.savez(folder / STATE_FILE, allow_pickle=False, step=record.step, **stacked)


def _variable(weight: Weight, port: writing.Port) -> Expression:
    layer, _, place = port.locations[weight][0].name.rpartition("/")
    return MODEL.method("get_layer", layer).attribute("weights")[int(place)]


def _is_stock_exact(record: Optimizer, port: writing.Port) -> bool:
    """Whether Keras's own class takes PyTorch's steps."""
    if any(weight.twice for weight in port.locations) or (record.weight_decay and record.coupled):
        return False
    # Keras clips and squares each looked-up row by itself, where PyTorch sums those of one id.
    looks_up = any(isinstance(node.op, Embedding | Gather) for node in port.plan.graph.nodes)
    if looks_up and (record.clipping or record.kind is not OptimizerKind.SGD):
        return False
    return record.spec.keras_is_exact(record)


def _constructor(record: Optimizer, port: writing.Port) -> Expression:
    options = record.spec.keras_arguments(record.settings)
    if record.weight_decay:
        options["l2" if record.coupled else "weight_decay"] = record.weight_decay
    if record.clipping:
        options[record.clipping.kind.value] = record.clipping.limit
    stock = _is_stock_exact(record, port)
    name = f"keras.optimizers.{record.kind}" if stock else f"Torch{record.kind}"
    return call(name, call("Schedule") if record.schedule else record.rate, **options)

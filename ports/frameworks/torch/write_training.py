"""A Keras setup as the `training.py` of a PyTorch port."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ports.codegen.program import invoke
from ports.codegen.tree import omit_if_default
from ports.frameworks import helpers, writing
from ports.frameworks.torch.initializers import access
from ports.frameworks.torch.write import IMPORTS
from ports.frameworks.torch.write_losses import loss_functions
from ports.graph.core import Weight
from ports.graph.training import Optimizer, Schedule, Setup

TEMPLATE = '''
def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """{about}"""
    parameters = {{name: p for name, p in model.named_parameters() if p.requires_grad}}
    {optimizer}
    return optimizer


{losses}


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Any, targets: Any
) -> torch.Tensor:
    """One update. Gives the loss before it."""
    if not model.training:
        model.train()
    optimizer.zero_grad()
    loss = compute_loss(model, inputs, targets)
    loss.backward()
    optimizer.step()
    return loss.detach()


def fit(
    model: nn.Module, batches: Iterable[Any], epochs: int = 1, optimizer: Any = None
) -> list[float]:
    """Train on pairs of inputs and targets. Gives each epoch's mean loss."""
    optimizer, history = optimizer or make_optimizer(model), []
    for _ in range(epochs):
        losses, sizes = [], []
        for inputs, targets in batches:
            losses.append(float(train_step(model, optimizer, inputs, targets)))
            sizes.append(len({first_input}))
        history.append(sum(a * b for a, b in zip(losses, sizes)) / sum(sizes))
    model.eval()
    return history
'''
# The rate at `step`, in the words of each schedule's settings.
RATES = {
    "ExponentialDecay": "return {initial_learning_rate} * {decay_rate} ** (step {over} "
    "{decay_steps})",
    "InverseTimeDecay": "return {initial_learning_rate} / (1 + {decay_rate} * (step {over} "
    "{decay_steps}))",
    "PiecewiseConstantDecay": "return {values}[sum(step > boundary for boundary in {boundaries})]",
    "PolynomialDecay": """steps = {decay_steps}{cycles}
    left = max(1 - step / steps, 0) ** {power}
    return {end_learning_rate} + ({initial_learning_rate} - {end_learning_rate}) * left""",
    "CosineDecay": """{warmup}left = (1 + math.cos(math.pi * min({since} / {decay_steps}, 1))) / 2
    return {peak} * ({alpha} + (1 - {alpha}) * left)""",
    "CosineDecayRestarts": """steps, peak = {first_decay_steps}, 1.0
    while step >= steps:
        step, steps, peak = step - steps, steps * {t_mul}, peak * {m_mul}
    left = peak * (1 + math.cos(math.pi * step / steps)) / 2
    return {initial_learning_rate} * ({alpha} + (1 - {alpha}) * left)""",
}


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    record, graph = setup.optimizer, port.plan.graph
    made, state = _optimizer(record)
    lines = [f"optimizer = {made}"]
    if record.step or record.slots:
        save_file(_state(state, record, port), folder / "optimizer.safetensors")
        lines.append('restore(optimizer, parameters, HERE / "optimizer.safetensors")')
    if record.schedule:
        lines.append(
            invoke("schedule", "optimizer", "learning_rate", step=omit_if_default(record.step, 0))
        )
    if record.clipping:
        lines.append(invoke("clip", "optimizer", repr(record.clipping[0]), record.clipping[1]))
    if record.weight_decay and "weight_decay" not in made:
        spared = [
            location.name for weight in record.undecayed for location in port.locations[weight]
        ]
        decayed = (
            f"(p for name, p in parameters.items() if name not in {spared})"
            if spared
            else "parameters.values()"
        )
        lines.append(invoke("decay", "optimizer", record.weight_decay, decayed))
    if setup.constraints:
        lines += ["", "def constrain(*_: Any) -> None:"]
        lines += [
            f"    {line}" for w, c in setup.constraints.items() for line in _constraint(w, *c, port)
        ]
        lines += ["", "optimizer.register_step_post_hook(constrain)"]

    code = TEMPLATE.format(
        about=f"Keras's {record.kind}, at step {record.step:,}. Make it after `model.to(device)`.",
        optimizer="\n    ".join(lines),
        losses=loss_functions(setup, port),
        first_input="inputs[0]" if graph.inputs[1:] else "inputs",
    )
    code = _schedule(record.schedule) + code if record.schedule else code
    definitions = helpers.available("torch_impl", IMPORTS, [])
    definitions["HERE"] = helpers.Definition("HERE = Path(__file__).resolve().parent")
    imports, used = helpers.preamble(code, definitions)
    title = '"""The loss and the optimizer that the model in model.py had in Keras."""'
    parts = [title, "\n".join(imports), *used, code]
    writing.write_source(folder / "training.py", "\n\n".join(parts))


def _schedule(schedule: Schedule) -> str:
    given = schedule.settings
    start, steps = given.get("initial_learning_rate"), given.get("warmup_steps", 0)
    words = dict(given, cycles="", warmup="", since="step", peak=start)
    words["over"] = "//" if given.get("staircase") else "/"
    if given.get("cycle"):
        words["cycles"] = f" * max(math.ceil(step / {given['decay_steps']}), 1)"
    if (peak := given.get("warmup_target")) is not None:
        rising = f"{start} + ({peak} - {start}) * step / {steps}"
        warmup = f"if step < {steps}:\n        return {rising}\n    "
        words |= {"warmup": warmup, "since": f"(step - {steps})", "peak": peak}
    return f"def learning_rate(step: int) -> float:\n    {RATES[schedule.kind].format(**words)}\n\n"


def _optimizer(record: Optimizer) -> tuple[str, dict[str, dict[Weight, np.ndarray]]]:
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
    return invoke(name, "parameters.values()", **options), slots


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


def _constraint(weight: Weight, kind: str, config: dict[str, Any], port: writing.Port) -> list[str]:
    locations = port.locations[weight]
    if kind == "NonNeg":
        return [f"{access(location.name, 'model')}.data.clamp_(min=0)" for location in locations]
    # The dims along which the port's tensor holds one of Keras's norms.
    shape, rank = weight.array.shape, weight.array.ndim
    axes = range(rank) if config["axis"] is None else np.atleast_1d(config["axis"]) % rank
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    labels = locations[0].mapping.to_torch(
        np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), shape)
    )
    dims = tuple(dim for dim in range(labels.ndim) if not np.ptp(labels, dim).any())
    bounds = (
        (1.0, 1.0)
        if kind == "UnitNorm"
        else (float(config.get("min_value", 0)), float(config["max_value"]))
    )
    rate = omit_if_default(float(config.get("rate", 1)), 1.0)
    return [
        invoke("constrain_norm", access(location.name, "model"), dims, *bounds, rate=rate)
        for location in locations
    ]

"""A Keras setup as the `training.py` of a PyTorch port."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ports.frameworks import helpers, writing
from ports.frameworks.torch.initializers import access
from ports.frameworks.torch.write import IMPORTS, head_of
from ports.graph.core import Weight
from ports.graph.layout import Order
from ports.graph.program import Unless, invoke
from ports.graph.training import Optimizer, Schedule, Setup, Term

TEMPLATE = '''
def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """{about}"""
    parameters = {{name: p for name, p in model.named_parameters() if p.requires_grad}}
    {optimizer}
    return optimizer


def compute_loss(model: nn.Module, inputs: Any, targets: Any) -> torch.Tensor:
    {loss}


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
EPSILON = 1e-7  # at which Keras clips probabilities


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    record, graph = setup.optimizer, port.plan.graph
    made, state = _optimizer(record)
    lines = [f"optimizer = {made}"]
    if record.step or record.slots:
        save_file(_state(state, record, port), folder / "optimizer.safetensors")
        lines.append('restore(optimizer, parameters, HERE / "optimizer.safetensors")')
    if record.schedule:
        lines.append(invoke("schedule", "optimizer", "learning_rate", step=Unless(record.step, 0)))
    if record.clipping:
        lines.append(invoke("clip", "optimizer", repr(record.clipping[0]), record.clipping[1]))
    if record.weight_decay and "weight_decay" not in made:
        spared = [home.name for weight in record.undecayed for home in port.homes[weight]]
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
        loss="\n    ".join(_loss(setup, port)),
        first_input="inputs[0]" if graph.inputs[1:] else "inputs",
    )
    code = _schedule(record.schedule) + code if record.schedule else code
    lines, used = helpers.preamble(
        f"{code}\n{'Path' * ('HERE' in code)}", helpers.available("torch_impl", IMPORTS, [])
    )
    title = '"""The loss and the optimizer that the model in model.py had in Keras."""'
    here = ["HERE = Path(__file__).resolve().parent"] * ("HERE" in code)
    writing.write_source(
        folder / "training.py", "\n\n".join([title, "\n".join(lines), *here, *used, code])
    )


def _schedule(schedule: Schedule) -> str:
    words = dict(schedule.settings, over="//" if schedule.settings.get("staircase") else "/")
    words["cycles"] = f" * max(math.ceil(step / {words.get('decay_steps')}), 1)" * bool(
        words.get("cycle")
    )
    start, steps = words.get("initial_learning_rate"), words.get("warmup_steps", 0)
    words |= {"warmup": "", "since": "step", "peak": start}
    if (peak := words.get("warmup_target")) is not None:
        rise = (
            f"if step < {steps}:\n        return {start} + ({peak} - {start}) * step / {steps}\n  "
            "  "
        )
        words |= {"warmup": rise, "since": f"(step - {steps})", "peak": peak}
    return f"def learning_rate(step: int) -> float:\n    {RATES[schedule.kind].format(**words)}\n\n"


def _optimizer(record: Optimizer) -> tuple[str, dict[str, dict[Weight, np.ndarray]]]:
    """The code that makes it, and its slots as that class holds them."""
    given, slots, kind = record.settings, dict(record.slots), record.kind
    name, options = f"torch.optim.{kind}", dict[str, Any](lr=record.rate)
    if "beta_1" in given:
        options["betas"] = Unless((given["beta_1"], given["beta_2"]), (0.9, 0.999))
    if kind != "SGD":
        options["eps"] = given["epsilon"]

    def rescale(slot: str, factor: float, offset: float = 0.0) -> None:
        slots.update(
            {slot: {w: a * factor + offset for w, a in slots[slot].items()}}
            if slot in slots
            else {}
        )

    if kind == "SGD" and given["momentum"]:
        options |= {"momentum": given["momentum"], "nesterov": Unless(given["nesterov"], False)}
        name = "KerasSGD" if record.schedule or not record.rate else name
        rescale("momentum_buffer", -1 if name == "KerasSGD" else -1 / record.rate)
    elif kind == "Adam":
        name, options["amsgrad"] = (
            name if record.dialect == "torch" else "KerasAdam",
            Unless(given["amsgrad"], False),
        )
        if record.weight_decay and not record.undecayed:
            options |= {"weight_decay": record.weight_decay, "decoupled_weight_decay": True}
    elif kind == "RMSprop":
        name = name if record.dialect == "legacy" and not given["momentum"] else "KerasRMSprop"
        options |= {"alpha": given["rho"], "momentum": Unless(given["momentum"], 0.0)}
        options["centered"] = Unless(given["centered"], False)
    elif kind == "Adagrad":
        # Keras's epsilon is inside the root, where it is part of the sum.
        inside = given["epsilon"] * (record.dialect == "keras")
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
        home.name for weight, homes in port.homes.items() if weight.trainable for home in homes
    )
    return state | {
        f"{name}:{key}": np.array(n, np.float32) for name in names for key, n in counters.items()
    }


def _constraint(weight: Weight, kind: str, config: dict[str, Any], port: writing.Port) -> list[str]:
    homes = port.homes[weight]
    if kind == "NonNeg":
        return [f"{access(home.name, 'model')}.data.clamp_(min=0)" for home in homes]
    # The dims along which the port's tensor holds one of Keras's norms.
    shape, axes = weight.array.shape, tuple(np.atleast_1d(config["axis"]) % weight.array.ndim)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    labels = homes[0].mapping.to_torch(
        np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), shape)
    )
    dims = tuple(dim for dim in range(labels.ndim) if not np.ptp(labels, dim).any())
    bounds = (
        (1.0, 1.0)
        if kind == "UnitNorm"
        else (float(config.get("min_value", 0)), float(config["max_value"]))
    )
    rate = Unless(float(config.get("rate", 1)), 1.0)
    return [
        invoke("constrain_norm", access(home.name, "model"), dims, *bounds, rate=rate)
        for home in homes
    ]


def _loss(setup: Setup, port: writing.Port) -> list[str]:
    graph = port.plan.graph
    heads = [head_of(value) for value in graph.outputs]
    several = len(heads) > 1 or graph.output_keys
    lines = [
        "outputs = "
        f"{'model.logits' if any(heads) else 'model'}({'*' * (len(graph.inputs) > 1)}inputs)"
    ]
    parts = []
    for place, (term, head, order) in enumerate(
        zip(setup.terms, heads, port.output_orders, strict=True)
    ):
        key = f"[{graph.output_keys[place] if graph.output_keys else place!r}]" if several else ""
        if term:
            y, ending = f"outputs{key}", getattr(head, "op", None)
            natural = {"cross_entropy": "softmax", "binary": "sigmoid"}.get(term.kind)
            if ending and ending.name == natural:  # Keras, too, goes back to the logits
                term = dataclasses.replace(term, takes="logits")
            elif ending:
                y = ending.code(y, order)
            parts.append(
                f"{term.weight} * " * (term.weight != 1)
                + _term(term, y, f"targets{key}", f"outputs{key}", order, lines)
            )
    lines.append(f"loss = {' + '.join(parts)}")
    groups: dict[tuple[float, str], list[str]] = {}
    for weight, amounts in setup.penalties.items():
        for amount, method in zip(amounts, ("abs", "square"), strict=True):
            for home in port.homes[weight] if amount else ():
                groups.setdefault((float(amount), method), []).append(access(home.name, "model"))
    for (amount, method), names in groups.items():
        lines.append(f"penalised = [{', '.join(dict.fromkeys(names))}]")
        lines.append(f"loss = loss + {amount} * sum(w.{method}().sum() for w in penalised)")
    return [*lines[:-1], lines[-1].replace("loss =", "return", 1)]


def _term(term: Term, y: str, target: str, output: str, order: Order, lines: list[str]) -> str:
    """Keras takes one loss for each position, over the last axis, and then reduces those."""
    dim, smoothing = order.index(term.axis % len(order)), float(term.smoothing)
    plain = term.reduction == "mean" and not term.class_weight
    each: dict[str, Any] = {"reduction": Unless("mean" if plain else "none", "mean")}
    if term.kind == "cross_entropy":
        if term.takes != "logits":
            y = f"({y} / {y}.sum({dim}, keepdim=True)).clamp({EPSILON}, 1 - {EPSILON}).log()"
        moved = f".movedim({dim}, 1)" * (dim != 1)
        squeezed = ".reshape(-1)" * (len(order) == 2)
        target = f"{target}.long(){squeezed}" if term.sparse else f"{target}.float(){moved}"
        labels = target if term.sparse else f"{target}.argmax(1)"
        ignored = Unless(term.ignored if term.ignored is None else int(term.ignored), None)
        code = invoke(
            "F.cross_entropy",
            y + moved,
            target,
            ignore_index=ignored,
            label_smoothing=Unless(smoothing, 0.0),
            **each,
        )
    else:
        target = f"{target}.float().view_as({output})"
        labels = (
            f"{target}.round().long().squeeze({dim})"
            if term.kind == "binary"
            else f"{target}.argmax({dim})"
        )
        if term.kind == "kl":
            y, target = (f"{x}.clamp({EPSILON}, 1)" for x in (y, target))
            code, plain = f"F.kl_div({y}.log(), {target}, reduction='none').sum({dim})", False
        else:
            function = {"mse": "mse_loss", "mae": "l1_loss", "huber": "huber_loss"}.get(term.kind)
            function = function or "binary_cross_entropy" + "_with_logits" * (
                term.takes == "logits"
            )
            y += f".clamp({EPSILON}, 1 - {EPSILON})" * (term.takes == "probabilities")
            target += f" * {1 - smoothing} + {smoothing / 2}" * bool(smoothing)
            code = invoke(f"F.{function}", y, target, delta=Unless(float(term.delta), 1.0), **each)
            code += f".mean({dim})" * (not plain)
    if term.class_weight:
        lines.append(f"class_weight = {output}.new_tensor({list(term.class_weight)})")
        code = f"({code} * class_weight[{labels}])"
    return code if plain else f"{code}.{term.reduction}()"

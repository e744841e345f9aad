"""A PyTorch setup as the `training.py` of a Keras port."""

from pathlib import Path
from typing import Any

import numpy as np

from ports.frameworks import helpers, writing
from ports.frameworks.keras.write import IMPORTS, registered
from ports.graph.core import Value, Weight
from ports.graph.layout import Order
from ports.graph.program import Code, Unless, invoke
from ports.graph.training import Optimizer, Schedule, Setup, Term, UnportableError

TEMPLATE = '''
def compile_model(model: keras.Model, **options: Any) -> keras.Model:
    """PyTorch's loss and {kind}, at step {step:,}. `options`, such as metrics, go to `compile`."""
    {lines}
    return model
'''
SCHEDULE = '''class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """PyTorch's {kind}, which moves on after every {every}."""

    def __call__(self, step: Any) -> Any:
        t = ops.cast({position}, "float32")
        {rate}

    def get_config(self) -> dict[str, Any]:
        return {{}}
'''
COSINE = "return {eta_min} + ({rate} - {eta_min}) * (1 + ops.cos(math.pi * %s)) / 2"
RATES = {
    "StepLR": "return {rate} * {gamma} ** (t // {step_size})",
    "MultiStepLR": "return {rate} * {gamma} ** sum(ops.cast(t >= m, 'float32') for m in "
    "{milestones})",
    "ExponentialLR": "return {rate} * ops.exp(t * math.log({gamma}))",
    "CosineAnnealingLR": COSINE % "t / {T_max}",
    "CosineAnnealingWarmRestarts": COSINE % "(t % {T_0}) / {T_0}",
    "growing restarts": """lengths = np.cumprod([{T_0}] + [{T_mult}] * 24, dtype="float32")
        start = ops.sum(ops.where(np.cumsum(lengths) <= t, lengths, 0.0))
        """
    + COSINE % "(t - start) / (start * ({T_mult} - 1) + {T_0})",
    "LinearLR": """done = ops.minimum(t / {total_iters}, 1.0)
        return {rate} * ({start_factor} + ({end_factor} - {start_factor}) * done)""",
    "PolynomialLR": "return {rate} * ops.maximum(1 - t / {total_iters}, 0.0) ** {power}",
}
STOCK_LOSSES = {"mse": "MeanSquaredError", "mae": "MeanAbsoluteError", "huber": "Huber"}


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    record, graph = setup.optimizer, port.plan.graph
    doubled = [w for w in port.homes if w.twice]
    made, factor = _optimizer(record, bool(doubled))
    lines = [f"optimizer = {made}"]
    for method, weights in (
        ("exclude_from_weight_decay", record.undecayed),
        ("double_steps", doubled),
    ):
        if weights:
            lines.append(f"optimizer.{method}([{', '.join(_variable(w, port) for w in weights)}])")
    if record.step or record.slots:
        slots = [port.as_ported(arrays) for arrays in record.slots.values()]
        stacked = {
            key: factor * np.stack([slot[key] for slot in slots])
            for key in (slots[0] if slots else ())
        }
        np.savez(folder / "optimizer.npz", allow_pickle=False, step=record.step, **stacked)
        lines.append('restore(optimizer, model, HERE / "optimizer.npz")')

    rows = zip(setup.terms, graph.outputs, port.output_orders, strict=True)
    pairs = (_loss(term, y, order) if term else ("None", 0.0) for term, y, order in rows)
    losses, shares = zip(*pairs, strict=True)

    def packed(items: Any) -> Code:
        code = writing.packed([*map(str, items)], graph.output_keys)
        return Code(f"[{code}]" if items[1:] and not graph.output_keys else code)

    loss_weights = Unless(packed(shares) if {*shares} - {0.0, 1.0} else None, None)
    call = invoke("model.compile", "optimizer", loss=packed(losses), loss_weights=loss_weights)
    lines.append(f"{call[:-1]}, **options)")
    code = TEMPLATE.format(kind=record.kind, step=record.step, lines="\n    ".join(lines))
    definitions = helpers.available("keras_ref", IMPORTS | {"math": "import math"}, [])
    if record.schedule:
        definitions["Schedule"] = helpers.Definition(_schedule(record.schedule))
    imports, used = helpers.preamble(f"{code}\n{'Path' * ('HERE' in code)}", definitions)
    title = '"""The loss and the optimizer that the model in model.py had in PyTorch."""'
    here = ["HERE = Path(__file__).resolve().parent"] * ("HERE" in code)
    parts = [title, "\n".join(imports), *here, *registered(used, "Training"), code]
    writing.write_source(folder / "training.py", "\n\n".join(parts))


def _variable(weight: Weight, port: writing.Port) -> str:
    name, _, place = port.homes[weight][0].name.rpartition("/")
    return f"model.get_layer({name!r}).weights[{place}]"


def _schedule(schedule: Schedule) -> str:
    words, every = dict(schedule.settings), schedule.settings["every"]
    if "milestones" in words:
        words["milestones"] = sorted(words["milestones"].elements())
    position = f"(step - {words['start']})" if words["start"] else "step"
    return SCHEDULE.format(
        kind=schedule.kind,
        every=f"{every} steps" if every > 1 else "step",
        position=position + f" // {every}" * (every > 1),
        rate=RATES["growing restarts" if words.get("T_mult", 1) > 1 else schedule.kind].format(
            **words
        ),
    )


def _optimizer(record: Optimizer, doubles: bool) -> tuple[str, float]:
    """The code that makes it, and the factor from PyTorch's slots to its own."""
    options = {
        key: value
        for key, value in record.settings.items()
        if value or key.startswith(("beta", "eps"))
    }
    if record.weight_decay:
        options["l2" if record.coupled else "weight_decay"] = record.weight_decay
    options |= dict([record.clipping] if record.clipping else [])
    folds_rate = record.kind == "SGD" and "momentum" in options
    stock = record.kind in ("SGD", "Adadelta") and not (
        doubles or "l2" in options or (folds_rate and record.schedule)
    )
    name = f"{'keras.optimizers.' if stock else 'Torch'}{record.kind}"
    code = invoke(name, "Schedule()" if record.schedule else record.rate, **options)
    return code, -record.rate if stock and folds_rate else 1.0


def _loss(term: Term, output: Value, order: Order) -> tuple[str, float]:
    """Its code and its weight."""
    head, summed = getattr(output.node and output.node.op, "name", ""), term.reduction == "sum"
    if (term.takes, head) in (("logits", "softmax"), ("logits", "sigmoid")):
        raise UnportableError(
            f"its model ends in a {head}, and its loss takes logits: a mistake that Keras would "
            "undo"
        )
    options: dict[str, Any] = {"reduction": Unless("sum" if summed else None, None)}
    if term.kind == "cross_entropy":
        axis = Unless(order.index(term.axis % output.rank) - output.rank, -1)
        if term.class_weight or (term.sparse and (term.smoothing or axis.value != -1)):
            code = invoke(
                "TorchCrossEntropy",
                weight=Unless(term.class_weight and list(term.class_weight), None),
                label_smoothing=Unless(term.smoothing, 0.0),
                ignore_index=Unless(-100 if term.ignored is None else term.ignored, -100),
                mean=Unless(not summed, True),
                sparse=Unless(term.sparse, True),
                axis=axis,
            )
            return code, term.weight
        options |= (
            {"ignore_class": Unless(term.ignored, None)}
            if term.sparse
            else {"label_smoothing": Unless(term.smoothing, 0.0), "axis": axis}
        )
        name = f"keras.losses.{'Sparse' * term.sparse}CategoricalCrossentropy"
        return invoke(name, from_logits=True, **options), term.weight
    if term.kind == "binary" and term.class_weight:
        code = invoke("TorchBinaryCrossEntropy", list(term.class_weight), **options)
    elif term.kind == "binary":
        code = invoke(
            "keras.losses.BinaryCrossentropy",
            from_logits=Unless(term.takes == "logits", False),
            **options,
        )
    else:
        name = (
            f"keras.losses.{STOCK_LOSSES[term.kind]}" if term.kind != "kl" else "TorchKLDivergence"
        )
        code = invoke(
            name, delta=Unless(term.delta if term.kind == "huber" else 1.0, 1.0), **options
        )
    # Keras averages the last axis even where it sums the rest.
    return code, term.weight * ((output.shape[order[-1]] or 1) if summed else 1)

"""A PyTorch setup as the `training.py` of a Keras port."""

from pathlib import Path

import numpy as np

from ports.codegen.program import invoke
from ports.frameworks import helpers, writing
from ports.frameworks.keras.write import IMPORTS, registered
from ports.frameworks.keras.write_losses import compile_call, targets_taken
from ports.graph.core import Weight
from ports.graph.training import Optimizer, Schedule, Setup
from ports.ops.dense import Embedding
from ports.ops.indexing import Gather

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


def write_training(setup: Setup, port: writing.Port, folder: Path) -> None:
    record, graph = setup.optimizer, port.plan.graph
    doubled = [weight for weight in port.locations if weight.twice]
    looks_up = any(isinstance(node.op, Embedding | Gather) for node in graph.nodes)
    stock = _is_stock_exact(record, bool(doubled), looks_up)
    lines = [f"optimizer = {_optimizer(record, stock)}"]
    for method, weights in (
        ("exclude_from_weight_decay", record.undecayed),
        ("double_steps", doubled),
    ):
        if weights:
            lines.append(f"optimizer.{method}([{', '.join(_variable(w, port) for w in weights)}])")
    if record.step or record.slots:
        _save_state(record, stock, port, folder / "optimizer.npz")
        lines.append('restore(optimizer, model, HERE / "optimizer.npz")')
    lines += [*targets_taken(setup.terms), compile_call(setup.terms, port)]

    code = TEMPLATE.format(kind=record.kind, step=record.step, lines="\n    ".join(lines))
    definitions = helpers.available("keras_ref", IMPORTS | {"math": "import math"}, [])
    definitions["HERE"] = helpers.Definition("HERE = Path(__file__).resolve().parent")
    if record.schedule:
        definitions["Schedule"] = helpers.Definition(_schedule(record.schedule))
    imports, used = helpers.preamble(code, definitions)
    title = '"""The loss and the optimizer that the model in model.py had in PyTorch."""'
    parts = [title, "\n".join(imports), *registered(used, "Training"), code]
    writing.write_source(folder / "training.py", "\n\n".join(parts))


def _save_state(record: Optimizer, stock: bool, port: writing.Port, path: Path) -> None:
    # Keras's own SGD holds past steps, where PyTorch's holds past gradients.
    factor = -record.rate if stock and record.kind == "SGD" else 1.0
    slots = [port.as_ported(arrays) for arrays in record.slots.values()]
    names = slots[0] if slots else ()
    stacked = {name: factor * np.stack([slot[name] for slot in slots]) for name in names}
    np.savez(path, allow_pickle=False, step=record.step, **stacked)


def _variable(weight: Weight, port: writing.Port) -> str:
    name, _, place = port.locations[weight][0].name.rpartition("/")
    return f"model.get_layer({name!r}).weights[{place}]"


def _schedule(schedule: Schedule) -> str:
    words, every = dict(schedule.settings), schedule.settings["every"]
    if "milestones" in words:
        words["milestones"] = sorted(words["milestones"].elements())
    position = f"(step - {words['start']})" if words["start"] else "step"
    kind = "growing restarts" if words.get("T_mult", 1) > 1 else schedule.kind
    return SCHEDULE.format(
        kind=schedule.kind,
        every=f"{every} steps" if every > 1 else "step",
        position=f"{position} // {every}" if every > 1 else position,
        rate=RATES[kind].format(**words),
    )


def _is_stock_exact(record: Optimizer, doubles: bool, looks_up: bool) -> bool:
    """Whether Keras's own class takes PyTorch's steps."""
    if doubles or (record.weight_decay and record.coupled):
        return False
    # Keras clips and squares each looked-up row by itself, where PyTorch sums those of one id.
    if looks_up and (record.clipping or record.kind != "SGD"):
        return False
    if record.kind == "SGD":
        return not (record.settings["momentum"] and record.schedule)
    return record.kind == "Adadelta"


def _optimizer(record: Optimizer, stock: bool) -> str:
    options = {
        key: value
        for key, value in record.settings.items()
        if value or key.startswith(("beta", "eps"))
    }
    if record.weight_decay:
        options["l2" if record.coupled else "weight_decay"] = record.weight_decay
    if record.clipping:
        options[record.clipping[0]] = record.clipping[1]
    name = f"keras.optimizers.{record.kind}" if stock else f"Torch{record.kind}"
    return invoke(name, "Schedule()" if record.schedule else record.rate, **options)

"""A Keras setup's losses and penalties, as functions of a PyTorch port's `training.py`."""

import dataclasses
from typing import Any

from ports.codegen.program import invoke
from ports.codegen.tree import omit_if_default
from ports.frameworks import writing
from ports.frameworks.torch.initializers import access
from ports.frameworks.torch.write import head_of
from ports.graph.orders import Order
from ports.graph.training import Setup, Term

EPSILON = 1e-7  # at which Keras clips probabilities
ELEMENTWISE = {"mse": "F.mse_loss", "mae": "F.l1_loss", "huber": "F.huber_loss"}


def loss_functions(setup: Setup, port: writing.Port) -> str:
    """`compute_loss`, after `penalty` if any weight has one."""
    graph, functions = port.plan.graph, []
    heads = [head_of(value) for value in graph.outputs]
    forward = "model.logits" if any(heads) else "model"
    arguments = "*inputs" if len(graph.inputs) > 1 else "inputs"
    lines, summands = [f"outputs = {forward}({arguments})"], []
    for place, term in enumerate(setup.terms):
        if term:
            summands.append(_summand(term, place, port, lines))
    if penalty := _penalty(setup, port):
        functions.append(_function("penalty(model: nn.Module)", penalty))
        summands.append("penalty(model)")
    lines.append(f"return {' + '.join(summands)}")
    functions.append(_function("compute_loss(model: nn.Module, inputs: Any, targets: Any)", lines))
    return "\n\n".join(functions)


def _function(signature: str, lines: list[str]) -> str:
    return "\n    ".join([f"def {signature} -> torch.Tensor:", *lines])


def _penalty(setup: Setup, port: writing.Port) -> list[str]:
    groups: dict[tuple[float, str], dict[str, None]] = {}
    for weight, amounts in setup.penalties.items():
        for amount, method in zip(amounts, ("abs", "square"), strict=True):
            if amount:
                names = (access(location.name, "model") for location in port.locations[weight])
                groups.setdefault((float(amount), method), {}).update(dict.fromkeys(names))
    summands = [
        f"{amount} * sum(w.{method}().sum() for w in [{', '.join(names)}])"
        for (amount, method), names in groups.items()
    ]
    return [f"return {' + '.join(summands)}"] if summands else []


def _summand(term: Term, place: int, port: writing.Port, lines: list[str]) -> str:
    """The code of one output's loss. Statements that it needs are added to `lines`."""
    graph, order = port.plan.graph, port.output_orders[place]
    if graph.output_keys:
        key = f"[{graph.output_keys[place]!r}]"
    else:
        key = f"[{place}]" if len(graph.outputs) > 1 else ""
    y, target = f"outputs{key}", f"targets{key}"
    if term.sparse:
        target += ".long().reshape(-1)" if len(order) == 2 else ".long()"
    else:
        target += ".float()" if term.kind == "cross_entropy" else f".float().view_as({y})"
    ending: Any = getattr(head_of(graph.outputs[place]), "op", None)
    if ending and term.skips_head:
        term = dataclasses.replace(term, takes="logits")
    elif ending:
        y = ending.code(y, order)
    code = _reduced(term, y, target, order, lines)
    return code if term.weight == 1 else f"{term.weight} * {code}"


def _reduced(term: Term, y: str, target: str, order: Order, lines: list[str]) -> str:
    """Keras takes one loss for each position, over the last axis, and then reduces those."""
    dim = order.index(term.axis % len(order))
    plain = term.reduction == "mean" and not term.class_weight and term.ignored is None
    if term.kind == "kl":
        y, shares = (f"{x}.clamp({EPSILON}, 1)" for x in (y, target))
        code = f"F.kl_div({y}.log(), {shares}, reduction='none').sum({dim})"
    elif term.kind == "cross_entropy":
        if plain and term.sparse:
            return _cross_entropy(term, y, target, dim)
        code = _cross_entropy(term, y, target, dim, reduction="none")
    elif plain:
        return _elementwise(term, y, target)
    else:
        code = f"{_elementwise(term, y, target, reduction='none')}.mean({dim})"

    if term.class_weight:
        last = term.sparse or dim == len(order) - 1
        labels = target if last else f"{target}.movedim({dim}, -1)"
        lines.append(f"weights = sample_weights({labels}, {list(term.class_weight)})")
        code = f"({code} * weights)"
    if term.reduction == "mean" and term.ignored is not None:
        return f"{code}.sum() / ({target} != {int(term.ignored)}).sum().clamp(min=1)"
    return f"{code}.{term.reduction}()"


def _cross_entropy(term: Term, y: str, target: str, dim: int, **options: Any) -> str:
    if term.takes != "logits" and term.sparse:
        y += f".clamp({EPSILON}, 1 - {EPSILON}).log()"
    if dim != 1:
        y += f".movedim({dim}, 1)"
        target += "" if term.sparse else f".movedim({dim}, 1)"
    smoothing = omit_if_default(float(term.smoothing), 0.0)
    if not term.sparse:
        name = "categorical_crossentropy" if term.takes == "logits" else "clipped_crossentropy"
        return invoke(name, y, target, label_smoothing=smoothing)
    if term.ignored is not None:
        options["ignore_index"] = int(term.ignored)
    return invoke("F.cross_entropy", y, target, label_smoothing=smoothing, **options)


def _elementwise(term: Term, y: str, target: str, **options: Any) -> str:
    if term.kind != "binary":
        delta = omit_if_default(float(term.delta), 1.0)
        return invoke(ELEMENTWISE[term.kind], y, target, delta=delta, **options)
    if smoothing := float(term.smoothing):
        target += f" * {1 - smoothing} + {smoothing / 2}"
    if term.takes != "logits":
        offset = omit_if_default(term.log_offset, 0.0)
        code = invoke("clipped_binary_crossentropy", y, target, offset=offset)
        return code if options.get("reduction") == "none" else f"{code}.mean()"
    return invoke("F.binary_cross_entropy_with_logits", y, target, **options)

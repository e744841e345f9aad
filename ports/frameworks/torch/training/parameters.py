"""Which of a PyTorch port's parameters an optimizer trains, and the code that names them."""

from collections import Counter
from collections.abc import Iterable

from ports.codegen.tree import (
    Expression,
    Name,
    Starred,
    expression,
)
from ports.frameworks import writing
from ports.graph.core import Weight, weights_of
from ports.graph.optimizers import Optimizer
from ports.graph.training import Setup
from ports.ops.dense import Embedding

MODEL = Name("model")


def trained_by(record: Optimizer, port: writing.Port) -> list[Weight]:
    return [w for w in record.weights or port.locations if w.trainable and w in port.locations]


def tensor_names(weights: Iterable[Weight], port: writing.Port) -> list[str]:
    return list(dict.fromkeys(each.name for weight in weights for each in port.locations[weight]))


def own_parameters(record: Optimizer, port: writing.Port) -> Expression:
    """By the largest modules in which nothing else trains."""
    own = tensor_names(trained_by(record, port), port)
    others = set(tensor_names((w for w in port.locations if w.trainable), port)) - set(own)
    if not others:
        return MODEL.method("parameters")
    parts: dict[str, Expression] = {}
    for name in own:
        modules = [name[:place] for place, letter in enumerate(name) if letter == "."]
        whole = (m for m in modules if not any(other.startswith(f"{m}.") for other in others))
        if module := next(whole, None):
            parts[module] = Starred(MODEL.attribute(module).method("parameters"))
        else:
            parts[name] = MODEL.attribute(name)
    match list(parts.values()):
        case [Starred(parameters)]:
            return parameters
        case items:
            return expression(items)


def sparse_embeddings(record: Optimizer, setup: Setup, port: writing.Port) -> list[Expression]:
    """Those whose gradient reaches the optimizer by rows: another use of a table sums them."""
    if record.accumulation > 1:
        return []
    nodes = port.plan.graph.all_nodes()
    tables = {node.op.table.root for node in nodes if isinstance(node.op, Embedding)}
    others = [node for node in nodes if not isinstance(node.op, Embedding)]
    tables -= {*setup.penalties, *(weight.root for weight in weights_of(others))}
    names = tensor_names((w for w in trained_by(record, port) if w in tables), port)
    return [MODEL.attribute(name.removesuffix("weight")) for name in names]


def stacked_and_joined(
    weights: list[Weight], port: writing.Port
) -> tuple[dict[Expression, int], list[list[Expression]]]:
    """How many weights each parameter stacks, and the parameters that one weight is split into."""
    locations = [port.locations[weight] for weight in weights]
    stacked = Counter(MODEL.attribute(first.name) for first, *_ in locations if first.rows)
    split = (parts for parts in locations if parts[0].column is not None)
    return dict(stacked), [[MODEL.attribute(part.name) for part in parts] for parts in split]

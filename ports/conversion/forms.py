"""The forms that a model goes through, as text for those who work on the converter."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ports import sources
from ports.codegen.printer import printed
from ports.codegen.program import MEMBER, Block, Stack, Step
from ports.codegen.tree import Assign, Name, Variable, substituted
from ports.conversion.reading import read
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.host import borrowed
from ports.graph.core import Graph, Op, Region, Value, Weight
from ports.sources.given import Given, InputShape


def forms(model: Any, to: str, input_shape: InputShape = None) -> dict[str, str]:
    """Its `graph`, its `steps` and its `blocks`. Nothing is written or verified."""
    with borrowed():
        graph = read(sources.open_model(model, sources.Options()), Given(input_shape, None)).graph
        draft = ADAPTERS[Framework(to)].draft_port([graph], keep_layout=False)
    names: dict[Variable, Name] = {}
    return {
        "graph": "\n".join(_graph(graph)),
        "steps": "\n".join(_step(step, names) for step in draft.plans[0].steps),
        "blocks": "\n".join(_block(draft.templates.root.block, names, "")),
    }


def _graph(graph: Graph) -> Iterator[str]:
    numbers: dict[Value, int] = {}

    def name(value: Value) -> str:
        return f"%{numbers.setdefault(value, len(numbers))}"

    for value in graph.inputs:
        yield f"{name(value)} {value.shape} = input {value.name}"
    for node in graph.nodes:
        arguments = ", ".join([*map(name, node.inputs), *_attributes(node.op)])
        results = ", ".join(f"{name(value)} {value.shape}" for value in node.outputs)
        yield f"{results} = {type(node.op).__name__}({arguments})  # {node.origin.name}"


def _attributes(op: Op) -> Iterator[str]:
    for field in dataclasses.fields(op):
        value = getattr(op, field.name)
        if isinstance(value, Weight):
            yield f"{field.name}={list(value.array.shape)}"
        elif isinstance(value, Region):
            yield f"{field.name}=[{', '.join(type(node.op).__name__ for node in value.nodes)}]"
        elif value != field.default:
            yield f"{field.name}={value!r}"


def _step(step: Step, names: dict[Variable, Name]) -> str:
    for variable in step.inputs + step.outputs:
        names.setdefault(variable, Name(f"v{len(names)}"))
    member = step.member
    callee = Name(f"<{member.name}>") if member else MEMBER
    line = printed(substituted(Assign(step.target, step.value), {**names, MEMBER: callee}))
    if isinstance(member, Stack):
        return f"{line}  # a stack of {len(member.items)}"
    if member and not isinstance(member, Block):
        return f"{line}  # {printed(member.construction)}"
    return line


def _block(block: Block, names: dict[Variable, Name], indent: str) -> Iterator[str]:
    yield f"{indent}{block.kind}:"
    for step in block.steps:
        yield f"{indent}    {_step(step, names)}"
        inner = step.member.items[0] if isinstance(step.member, Stack) else step.member
        if isinstance(inner, Block):
            yield from _block(inner, names, indent + "        ")

"""Nodes that make a runtime raise where a signature's conditions do not hold."""

import functools
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from ports.codegen.names import Namespace
from ports.errors import PortsError
from ports.frameworks.onnx import Names
from ports.graph.formulas import Applied, Axis, Formula, Variable
from ports.graph.signature import Condition, Signature


def with_checks(proto: onnx.ModelProto, signature: Signature, names: Names) -> onnx.ModelProto:
    """ONNX has no assertion. A `Gather` past the end fails, and the error gives the node's name."""
    if not signature.conditions:
        return proto
    graph, builder = proto.graph, Builder(proto.graph, names)
    spoken: dict[Axis | str, str]
    spoken = {axis: f"{builder.input_of(axis)}.shape[{axis.axis}]" for axis in _axes(signature)}
    zeros = [
        builder.add("Gather", builder.constant([0]), builder.fails(each), name=each.message(spoken))
        for each in signature.conditions
    ]
    zero = functools.reduce(functools.partial(builder.add, "Add"), zeros)
    for output in graph.output:  # so that no optimiser drops the checks
        unchecked = builder.names.claim(f"{output.name}_unchecked")
        _rename(graph, output.name, unchecked)
        shape = builder.add("Add", builder.add("Shape", unchecked), zero)
        graph.node.append(onnx.helper.make_node("Reshape", [unchecked, shape], [output.name]))
    return proto


def _axes(signature: Signature) -> list[Axis]:
    return [axis for condition in signature.conditions for axis in condition.formula.axes]


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        node.output[:] = [new if name == old else name for name in node.output]
        for attribute in node.attribute:  # the bodies of loops and branches
            _rename(attribute.g, old, new)
    for tensor in graph.initializer:
        tensor.name = new if tensor.name == old else tensor.name


class Builder:
    """Uses only ops whose form has not changed since opset 11."""

    def __init__(self, graph: onnx.GraphProto, names: Names) -> None:
        self.graph, self.inputs = graph, names.inputs
        taken = [name for node in graph.node for name in node.output]
        self.names = Namespace(
            [*taken, *(item.name for item in (*graph.input, *graph.initializer))]
        )

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = self.names.claim("size_check")
        self.graph.node.append(onnx.helper.make_node(op, inputs, [output], **attributes))
        return output

    def constant(self, value: ArrayLike) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    def input_of(self, axis: Axis) -> str:
        present = [entry.name for entry in self.graph.input if entry.name in self.inputs]
        name = self.inputs[axis.input] if axis.axis or not present else present[0]
        if name not in present:
            raise PortsError(f"The model looks at the size of {name}, which the export leaves out.")
        return name

    def fails(self, condition: Condition) -> str:
        """1 or 0."""
        test = "Less" if condition.relation == ">=" else "Equal"
        failed = self.add(test, self.formula(condition.formula), self.constant(0))
        if condition.relation == "==":
            failed = self.add("Not", failed)
        return self.add("Cast", failed, to=onnx.TensorProto.INT64)

    def formula(self, formula: Formula) -> str:
        total = self.constant(0)
        for product, coefficient in formula.terms:
            term = self.constant(coefficient)
            for variable in product:
                term = self.add("Mul", term, self.variable(variable))
            total = self.add("Add", total, term)
        return total

    def variable(self, variable: Variable) -> str:
        if isinstance(variable, Axis):
            shape = self.add("Shape", self.input_of(variable))
            return self.add("Gather", shape, self.constant(variable.axis))
        assert isinstance(variable, Applied)
        a, b = self.formula(variable.a), self.formula(variable.b)
        if variable.function == "//":  # `Div` alone rounds towards zero
            return self.add("Div", self.add("Sub", a, self.add("Mod", a, b)), b)
        choices = (a, b) if variable.function == "min" else (b, a)
        return self.add("Where", self.add("Less", a, b), *choices)

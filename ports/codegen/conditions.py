"""The signature's conditions on open sizes, as code."""

import functools
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.names import Namespace
from ports.codegen.plan import Plan
from ports.codegen.program import MEMBER
from ports.codegen.tree import Expression, Name, call, operation
from ports.graph.formulas import Applied, Axis, Formula, Names, Variable
from ports.graph.signature import Condition


@dataclass
class SizeChecks:
    """The parts of the code that raises where a condition does not hold."""

    plan: Plan
    inputs: list[str]
    shape: Expression  # of the tensor MEMBER
    reserved: set[str]
    functions: tuple[str, str] = ("min", "max")

    def __post_init__(self) -> None:
        self.conditions = self.plan.graph.signature.conditions
        namespace = Namespace({*self.reserved, *self.inputs})
        axes = dict.fromkeys(axis for each in self.conditions for axis in each.formula.axes)
        self.names = {axis: namespace.claim("length" if axis.axis else "batch") for axis in axes}

    def lengths(self) -> list[tree.Statement]:
        """The statements that name the open axes."""
        found: list[tree.Statement] = []
        for axis, name in self.names.items():
            shape = tree.substituted(self.shape, {MEMBER: Name(self.inputs[axis.input])})
            found.append(tree.Assign(Name(name), shape[self._place(axis)]))
        return found

    def checks(self) -> list[tuple[Expression, str]]:
        """Each condition, with the message for when it fails."""
        spoken: Names = {a: f"{self.inputs[a.input]}.shape[{self._place(a)}]" for a in self.names}
        return [(self._condition(each), each.message(spoken)) for each in self.conditions]

    def _place(self, axis: Axis) -> int:
        return self.plan.inputs[axis.input].order.index(axis.axis)

    def _condition(self, condition: Condition) -> Expression:
        left, right = self._sides(condition.formula)
        if isinstance(left, tree.Literal):
            return operation(condition.relation.replace(">", "<"), right, left)
        return operation(condition.relation, left, right)

    def _sides(self, formula: Formula) -> tuple[Expression, Expression]:
        """Its positive terms, and its negative ones without their sign."""
        positive, negative = list[Expression](), list[Expression]()
        for product, coefficient in formula.readable_terms():
            factors = [*map(self._factor, product)]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, tree.Literal(abs(coefficient)))
            (positive if coefficient > 0 else negative).append(_chained("*", factors))
        return _chained("+", positive), _chained("+", negative)

    def _formula(self, formula: Formula) -> Expression:
        positive, negative = self._sides(formula)
        return positive if negative == tree.Literal(0) else positive - negative

    def _factor(self, variable: Variable) -> Expression:
        if not isinstance(variable, Applied):
            assert isinstance(variable, Axis)  # a condition on an unknown size is refused
            return Name(self.names[variable])
        a, b = self._formula(variable.a), self._formula(variable.b)
        if variable.function in ("min", "max"):
            return call(self.functions[variable.function == "max"], a, b)
        return operation(variable.function, a, b)


def _chained(operator: str, items: list[Expression]) -> Expression:
    return functools.reduce(functools.partial(operation, operator), items or [tree.Literal(0)])

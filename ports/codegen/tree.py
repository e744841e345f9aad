"""The code tree: typed expressions and statements. `printer` alone turns them into text.

Python's operators build expressions, so `x + y` of two expressions is the code `x + y`. A plain
string is always data, and is printed as a string literal.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np


@dataclass(frozen=True, eq=False)
class Code:
    """A node of the tree. Its children are the nodes in its fields, alone or in tuples."""

    @functools.cached_property
    def children(self) -> tuple["Code", ...]:
        found: list[Code] = []
        for name in self.__dataclass_fields__:
            item = getattr(self, name)
            if isinstance(item, tuple):
                found += item
            elif isinstance(item, Code):
                found.append(item)
        return tuple(found)

    def with_children(self, children: "list[Code]") -> Self:
        remaining, changes = iter(children), dict[str, Any]()
        for name in self.__dataclass_fields__:
            item = getattr(self, name)
            if isinstance(item, tuple):
                changes[name] = tuple(next(remaining) for _ in item)
            elif isinstance(item, Code):
                changes[name] = next(remaining)
        return dataclasses.replace(self, **changes) if changes else self

    def walk(self) -> Iterator["Code"]:
        """Itself and every node below it, in the order in which they are printed."""
        yield self
        for child in self.children:
            yield from child.walk()


AnyCode = TypeVar("AnyCode", bound=Code)


def rewritten(code: AnyCode, change: Callable[[Code], Code | None]) -> AnyCode:
    """A copy in which each node that `change` gives a replacement for is replaced."""
    replacement: Any = change(code)
    if replacement is not None:
        return replacement
    return code.with_children([rewritten(child, change) for child in code.children])


@dataclass(frozen=True, eq=False)
class Expression(Code):
    __iter__ = None  # or Python would iterate by indexing, without end

    def __neg__(self) -> "Expression":
        return operation("-", self)

    def __add__(self, other: object) -> "Expression":
        return operation("+", self, other)

    def __sub__(self, other: object) -> "Expression":
        return operation("-", self, other)

    def __mul__(self, other: object) -> "Expression":
        return operation("*", self, other)

    def __truediv__(self, other: object) -> "Expression":
        return operation("/", self, other)

    def __floordiv__(self, other: object) -> "Expression":
        return operation("//", self, other)

    def __mod__(self, other: object) -> "Expression":
        return operation("%", self, other)

    def __pow__(self, other: object) -> "Expression":
        return operation("**", self, other)

    def __radd__(self, other: float) -> "Expression":
        return operation("+", other, self)

    def __rsub__(self, other: float) -> "Expression":
        return operation("-", other, self)

    def __rmul__(self, other: float) -> "Expression":
        return operation("*", other, self)

    def __matmul__(self, other: object) -> "Expression":
        return operation("@", self, other)

    def __getitem__(self, index: object) -> "Expression":
        return Subscript(self, expression(index))

    def attribute(self, path: str) -> "Expression":
        """A number in the dotted path is an index: `blocks.0.conv` is `.blocks[0].conv`."""
        found = self
        for part in filter(None, path.split(".")):
            found = found[int(part)] if part.isdigit() else Attribute(found, part)
        return found

    def method(self, name: str, /, *positional: object, **named: object) -> "Expression":
        return call(Attribute(self, name), *positional, **named)


@dataclass(frozen=True)
class Name(Expression):
    """A name as it is printed. It may be dotted, as `F.relu` is."""

    text: str


@dataclass(frozen=True, eq=False)
class Variable(Expression):
    """A result that has no name yet. Each is assigned once, and equals only itself."""

    hint: str = ""  # what it might be called


@dataclass(frozen=True)
class Literal(Expression):
    value: bool | int | float | str | None
    is_axis: bool = False  # and so part of the code's structure, never a parameter
    kind: type = field(init=False, repr=False)  # since 1 == 1.0 == True

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", type(self.value))

    @property
    def is_number(self) -> bool:
        return self.kind in (int, float) and not self.is_axis


@dataclass(frozen=True)
class Attribute(Expression):
    owner: Expression
    name: str


@dataclass(frozen=True)
class Subscript(Expression):
    owner: Expression
    index: Expression


@dataclass(frozen=True)
class Length(Expression):
    """`shape[axis]`, which gets a name where it is used more than once."""

    shape: Expression
    axis: int
    hint: str = field(default="size", compare=False, repr=False)


@dataclass(frozen=True)
class Slice(Expression):
    start: Expression | None
    stop: Expression | None
    step: Expression | None


@dataclass(frozen=True)
class Operation(Expression):
    operator: str  # as Python spells it
    operands: tuple[Expression, ...]  # one or two


@dataclass(frozen=True)
class Argument(Code):
    name: str  # known even for some that are passed by position
    value: Expression
    positional: bool = False
    default: Expression | None = None  # at which it is not printed

    @property
    def is_omitted(self) -> bool:
        return self.value == self.default


@dataclass(frozen=True)
class Call(Expression):
    function: Expression
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Tuple(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class List(Expression):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Dict(Expression):
    keys: tuple[Expression, ...]
    values: tuple[Expression, ...]


@dataclass(frozen=True)
class Starred(Expression):
    """`*value`; as the value of an argument without a name that is not positional, `**value`."""

    value: Expression


@dataclass(frozen=True)
class Comprehension(Expression):
    item: Expression
    target: Expression
    iterable: Expression
    is_list: bool = True  # and else a generator
    condition: Expression | None = None


@dataclass(frozen=True)
class DictComprehension(Expression):
    key: Expression
    value: Expression
    target: Expression
    iterable: Expression
    condition: Expression | None = None


@dataclass(frozen=True)
class Conditional(Expression):
    chosen: Expression
    condition: Expression
    otherwise: Expression


@dataclass(frozen=True)
class FormattedString(Expression):
    parts: tuple[Expression, ...]  # a string literal stands for itself


@dataclass(frozen=True)
class Statement(Code):
    comment: str = field(default="", kw_only=True)  # at the end of its line


Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Comment(Statement):
    """A line of its own."""

    text: str


@dataclass(frozen=True)
class Assign(Statement):
    target: Expression
    value: Expression
    operator: str = ""  # `+` for `+=`


@dataclass(frozen=True)
class Suite(Code):
    """Assignments to variables that nothing else sees, and what they come to."""

    body: tuple[Assign, ...]
    result: Expression


@dataclass(frozen=True)
class Choice(Expression):
    """The result of one of two suites. `statements` makes an `If` of it."""

    condition: Expression
    then: Suite
    otherwise: Suite


@dataclass(frozen=True)
class LocalFunction(Expression):
    """A suite to pass to a call. `statements` makes a `Lambda` of it, or a `Function` before."""

    name: str  # that is wanted
    parameters: tuple[Variable, ...]
    suite: Suite


@dataclass(frozen=True)
class Iteration(Expression):
    """The last values that a Python loop carries. `loop_statements` writes the loop."""

    starts: tuple[Expression, ...]
    carried: tuple[Variable, ...]  # as a turn finds them
    item: Expression  # the target of a `for`
    iterable: Expression | None
    test: Suite | None  # of a `while`
    suite: Suite  # gives the next carried values


@dataclass(frozen=True)
class Lambda(Expression):
    parameters: tuple["Parameter", ...]
    result: Expression


@dataclass(frozen=True)
class Evaluate(Statement):
    value: Expression


@dataclass(frozen=True)
class Return(Statement):
    value: Expression


@dataclass(frozen=True)
class Raise(Statement):
    error: Expression


@dataclass(frozen=True)
class For(Statement):
    target: Expression
    iterable: Expression
    body: Body


@dataclass(frozen=True)
class While(Statement):
    condition: Expression
    body: Body


@dataclass(frozen=True)
class Break(Statement):
    pass


@dataclass(frozen=True)
class If(Statement):
    condition: Expression
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True)
class With(Statement):
    context: Expression
    body: Body
    target: Expression | None = None  # after `as`


@dataclass(frozen=True)
class Parameter(Code):
    name: str  # `**kwargs` has its stars
    annotation: Expression | None = None
    default: Expression | None = None


@dataclass(frozen=True)
class Function(Statement):
    name: str
    parameters: tuple[Parameter, ...]
    body: Body
    returns: Expression | None = None
    docstring: str = ""
    decorators: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class Class(Statement):
    name: str
    base: Expression
    body: Body
    docstring: str = ""
    decorators: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class Omittable:
    value: object
    default: object


def omit_if_default(value: object, default: object) -> Omittable:
    """An argument that is printed only where it differs from the callee's default."""
    return Omittable(value, default)


SELF, NONE = Name("self"), Literal(None)


def expression(value: object) -> Expression:
    """The code for a number, a string, a slice, or a list, tuple or dict of values and code."""
    match value:
        case Expression():
            return value
        case np.ndarray():
            return expression(value[()] if value.ndim == 0 else list(value))
        case list():
            return List(tuple(map(expression, value)))
        case tuple():
            return Tuple(tuple(map(expression, value)))
        case dict():
            return Dict(tuple(map(expression, value)), tuple(map(expression, value.values())))
        case slice():
            ends = value.start, value.stop, value.step
            return Slice(*(None if end is None else expression(end) for end in ends))
        case float() | np.floating():
            return _float(value)
        case np.generic():
            return expression(value.item())
        case bool() | int() | None:
            return Literal(value)
        case str():
            return Literal(str(value))
    if value is ...:
        return Name("...")
    raise TypeError(f"A {type(value).__name__} cannot be written as code.")


def _float(value: float | np.floating) -> Expression:
    if not math.isfinite(value):
        return call("float", str(value))
    if abs(float(value)) == float(np.finfo(np.float32).max):  # whose shortest digits overflow
        return Literal(float(value))
    return Literal(float(str(value)))  # the shortest digits: 0.1, and not 0.10000000149


def argument(name: str, value: object, positional: bool = False) -> Argument:
    if isinstance(value, Omittable):
        return Argument(name, expression(value.value), positional, expression(value.default))
    return Argument(name, expression(value), positional)


def call(function: str | Expression, /, *positional: object, **named: object) -> Call:
    arguments = [argument("", value, positional=True) for value in positional]
    arguments += (argument(name, value) for name, value in named.items())
    return Call(Name(function) if isinstance(function, str) else function, tuple(arguments))


def operation(operator: str, *operands: object) -> Operation:
    return Operation(operator, tuple(map(expression, operands)))


def guarded(condition: Expression, body: Body) -> If:
    """One `if` with both conditions, where the body is only another."""
    match body:
        case (If(inner, statements, ()),):
            return If(operation("and", condition, inner), statements)
    return If(condition, body)


def one_or_tuple(items: Sequence[Expression]) -> Expression:
    return items[0] if len(items) == 1 else Tuple(tuple(items))


def axis_numbers(axes: Iterable[int]) -> tuple[Expression, ...]:
    return tuple(Literal(axis, is_axis=True) for axis in axes)


def compact(values: tuple[Any, ...]) -> Any:
    """One number where every axis has the same."""
    return values[0] if len(set(values)) == 1 else values


def variables_in(code: Code) -> list[Variable]:
    """In order, and once for each use. Those that a suite in it assigns are left out."""
    if isinstance(code, Variable):
        return [code]
    found = [variable for child in code.children for variable in variables_in(child)]
    if isinstance(code, Suite):
        own = {variable for line in code.body for variable in variables_in(line.target)}
        return [variable for variable in found if variable not in own]
    if isinstance(code, Iteration):
        own = {*code.carried, *variables_in(code.item)}
        return [variable for variable in found if variable not in own]
    if isinstance(code, LocalFunction):
        return [variable for variable in found if variable not in code.parameters]
    return found


def has_suite(code: Code) -> bool:
    return any(isinstance(node, Suite) for node in code.walk())


def reads_values(code: Code) -> Iterator[Variable]:
    """The variables of which it uses more than their sizes."""
    if isinstance(code, Variable):
        yield code
    elif not isinstance(code, Length):
        for child in code.children:
            yield from reads_values(child)


def substituted(code: AnyCode, replacements: "dict[Any, Any]") -> AnyCode:
    """With each of these variables and names replaced."""
    return rewritten(
        code, lambda node: replacements.get(node) if isinstance(node, Variable | Name) else None
    )


def with_variables(code: AnyCode, variables: Iterable[Variable]) -> AnyCode:
    """With these in place of its variables, one for each use."""
    remaining = iter(variables)
    return rewritten(code, lambda node: next(remaining) if isinstance(node, Variable) else None)


def global_names(*codes: Code) -> list[str]:
    """The names that the code mentions: `F` for `F.relu`."""
    names = (node for code in codes for node in code.walk() if isinstance(node, Name))
    return list(dict.fromkeys(name.text.partition(".")[0] for name in names))

"""One piece of code for all instances of a class.

Each instance is a row, and each place in the code a column. A column that is constant stays a
literal. One that varies is a formula in the instances' own settings, or else a new parameter.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.fitting import Column, Fitter
from ports.codegen.names import Namespace, identifier, unnumbered
from ports.codegen.printer import printed
from ports.codegen.tree import AnyCode, Argument, Code, Expression, Literal, Name

# Such parameters come first, and are passed by position.
SIZE_NAME = re.compile(r"^(?!kernel|pool).*(channels|features|filters|units|size|dim|shape)")
OPERAND_NAMES = {"*": "scale", "/": "divisor", "+": "offset", "-": "offset", "**": "power"}

Settings = dict[str, int | float]
OPERAND_NAMES |= dict.fromkeys(("<", "<=", ">", ">="), "threshold")


class UnfollowedError(Exception):
    """The code varies with the model's hyper-parameters in a way that no formula gives."""

    def __init__(self, rows: Sequence[int] = ()) -> None:
        self.rows = rows  # in which it differs from the first


class UnlikeError(UnfollowedError):
    """The code takes other steps at other values of the hyper-parameters."""


@dataclass(frozen=True)
class Setting(Name):
    """A parameter of the constructor, where code uses it."""


@dataclass(frozen=True)
class Hyperparameter(Name):
    """One of the model's own settings, which each class on the way to its use hands down."""


@dataclass
class Parameter:
    name: str
    values: tuple[Expression, ...]  # for each row
    positional: bool

    @property
    def annotation(self) -> Expression:
        kinds = sorted({_type_name(value) for value in self.values})
        return Name("Any" if "Any" in kinds else " | ".join(kinds))


class Table:
    def __init__(
        self,
        settings: list[Settings],
        reserved: set[str],
        of_models: Sequence[Settings] = ({},),
        is_closed: bool = False,
    ) -> None:
        """`of_models` are the hyper-parameters of each row's model.

        A table that `is_closed` is the model's own: nobody could pass it a new parameter.
        """
        self._hyperparameters: dict[tuple[Code, ...], str] = {
            tuple(Literal(row[name]) for row in of_models): name for name in of_models[0]
        }
        self.is_closed, self._namespace = is_closed, Namespace(reserved)
        self._settings: dict[Expression, Column] = {}
        for name in settings[0]:
            if all(name in row for row in settings):
                column = tuple(row[name] for row in settings)
                if len({*column}) > 1 or is_closed:
                    self._settings[Setting(self._namespace.claim(identifier(name, "n")))] = column
        self._used: set[Code] = set()
        self._added: dict[tuple[Code, ...], Parameter] = {}
        self._fitter = Fitter(self._settings)

    @contextmanager
    def allowing(self, lengths: dict[Expression, Column]) -> Iterator[None]:
        """Within this, formulas may also use these sizes of the inputs."""
        usual, self._fitter = self._fitter, Fitter(self._settings | lengths)
        yield
        self._fitter = usual

    @property
    def parameters(self) -> list[Parameter]:
        """The input's width, as in PyTorch; the source's own; other sizes; rates; the rest."""
        own = [
            Parameter(printed(setting), tuple(map(Literal, column)), positional=True)
            for setting, column in self._settings.items()
            if setting in self._used or self.is_closed
        ]
        added = list(self._added.values())

        def place(parameter: Parameter) -> int:
            if not parameter.positional:
                return 3
            if added and parameter.annotation == Name("float"):
                return 2
            return 0 if parameter in added and parameter.name.startswith("in_") else 1

        return sorted(own + added, key=place)

    def common(self, column: Sequence[AnyCode], name: str = "size") -> AnyCode:
        """The code that gives each row's. Variables are those of the first row."""
        first = column[0]
        if isinstance(first, Hyperparameter):
            return self._handed_down(column, first.text)  # type: ignore[return-value]
        if isinstance(first, tree.Variable) or _is_constant(column):
            return first
        if isinstance(first, Argument):
            arguments: Any = column
            return self._argument(arguments, name)  # type: ignore[return-value]
        found: Any = self._formula(column)
        if found is None and (_is_data(first) or not _have_one_shape(column)):
            found = self._parameter(column, name)
        if found is not None:
            self._used.update(found.walk())
            return found
        if isinstance(first, tree.Operation):
            name = OPERAND_NAMES.get(first.operator, name)
        columns = zip(*(code.children for code in column), strict=True)
        return first.with_children([self.common(children, name) for children in columns])

    def has_formula(self, numbers: Sequence[float]) -> bool:
        return self._formula([*map(Literal, numbers)]) is not None

    @property
    def used_settings(self) -> list[str]:
        return [printed(setting) for setting in self._settings if setting in self._used]

    def common_body(self, bodies: Sequence[Sequence[AnyCode]]) -> list[AnyCode]:
        if len({*map(len, bodies)}) > 1:
            raise UnlikeError
        return [self.common(column) for column in zip(*bodies, strict=True)]

    def _handed_down(self, column: Sequence[Code], name: str) -> Setting:
        if not self.is_closed:
            return self._parameter(column, name)
        self._used.add(Setting(name))
        return Setting(name)

    def _argument(self, column: Sequence[Argument], name: str) -> Argument:
        first = column[0]
        if all(argument.is_omitted for argument in column):
            return first
        value = self.common([argument.value for argument in column], first.name or name)
        return Argument(first.name, value, first.positional)

    def _formula(self, column: Sequence[Code]) -> Code | None:
        """For numbers, and for tuples and lists in which every number has one."""
        first = column[0]
        if _is_constant(column):
            return first
        numbers: list[Any] = [c.value for c in column if isinstance(c, Literal) and c.is_number]
        if len(numbers) == len(column):
            added = self._added.get(tuple(column))
            return Setting(added.name) if added else self._fitter.fit(tuple(numbers))
        if not (_is_data(first) and _have_one_shape(column)):
            return None
        items = [*map(self._formula, zip(*(code.children for code in column), strict=True))]
        return first.with_children([item for item in items if item]) if all(items) else None

    def _parameter(self, column: Sequence[Code], name: str) -> Setting:
        values = tuple(code for code in column if isinstance(code, Expression))
        if self.is_closed:
            raise UnfollowedError([row for row, code in enumerate(column) if code != column[0]])
        if len(values) < len(column) or any(map(tree.variables_in, values)):
            raise UnlikeError
        if values not in self._added:
            if name == "size" and isinstance(values[0], tree.Tuple):
                name = "shape"
            handed_down = self._hyperparameters.get(values)
            claimed = self._namespace.claim(identifier(handed_down or unnumbered(name), "n"))
            positional = bool(handed_down or SIZE_NAME.search(claimed))
            self._added[values] = Parameter(claimed, values, positional)
        return Setting(self._added[values].name)

    def name_inner_widths(self) -> dict[Setting, Setting]:
        """Of several `out_channels`, all but the last are `mid_channels`. Gives the changes."""
        widths = [added for added in self._added.values() if added.name.startswith("out_")]
        if len(widths) < 2:
            return {}
        names = [
            self._namespace.claim(unnumbered(w.name).replace("out_", "mid_")) for w in widths[:-1]
        ]
        last = unnumbered(widths[-1].name)
        names.append(last if last in (width.name for width in widths) else widths[-1].name)
        changes = {}
        for width, name in zip(widths, names, strict=True):
            changes[Setting(width.name)], width.name = Setting(name), name
        return changes


def _is_constant(column: Sequence[Code]) -> bool:
    first = column[0]
    is_open = any(isinstance(node, Hyperparameter) for node in first.walk())
    return not is_open and all(code == first for code in column)


def _is_data(code: Code) -> bool:
    return all(isinstance(node, Literal | tree.Tuple | tree.List) for node in code.walk())


def _have_one_shape(column: Sequence[Code]) -> bool:
    """Whether they differ only in their children."""
    first = column[0]
    return bool(first.children) and all(
        len(code.children) == len(first.children)
        and code.with_children(list(first.children)) == first
        for code in column
    )


def _type_name(value: Expression) -> str:
    if isinstance(value, Literal):
        return "None" if value.value is None else value.kind.__name__
    if isinstance(value, Hyperparameter):
        return "int"
    is_flat = all(isinstance(item, Literal) and item.kind is int for item in value.children)
    return "tuple[int, ...]" if isinstance(value, tree.Tuple) and is_flat else "Any"

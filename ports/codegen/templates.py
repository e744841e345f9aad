"""The classes and functions of a port: one template for all the blocks of a form."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ports.codegen import tree
from ports.codegen.fitting import Column
from ports.codegen.names import (
    Namespace,
    class_name,
    identifier,
    list_item,
    short_name,
    snake_case,
    unnumbered,
)
from ports.codegen.program import MEMBER, Block, Member, Stack, Step, joined
from ports.codegen.progressions import INDEX, Series
from ports.codegen.table import Parameter, Setting, Table
from ports.codegen.tree import (
    AnyCode,
    Argument,
    Code,
    Comprehension,
    Expression,
    Literal,
    Name,
    Variable,
)

LOCAL_NAMES = {"self", "name", "kwargs", "i", "x", "y", "z"}


@dataclass(frozen=True)
class Dialect:
    """What naming and generalising must know of the target framework."""

    taken_names: set[str]  # at the top of the file
    taken_attributes: set[str]  # that every module or layer has
    shape: Expression  # of the tensor MEMBER


@dataclass(eq=False)
class Template:
    instances: list[Block]
    name: str = ""
    parameters: list[Parameter] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    shapes: dict[Variable, Expression] = field(default_factory=dict)  # of `Block.stated`
    # These have the members of the first instance as their keys.
    constructions: dict[Member, Expression] = field(default_factory=dict)
    epilogues: dict[Member, list[tree.Statement]] = field(default_factory=dict)
    attributes: dict[Member, str] = field(default_factory=dict)

    @property
    def block(self) -> Block:
        return self.instances[0]

    def is_loop(self, member: Member) -> bool:
        return isinstance(self.constructions[member], Comprehension)


class Templates:
    def __init__(self, models: list[Block], dialect: Dialect) -> None:
        """The first model is the source. Any others are the same at other hyper-parameters."""
        self.dialect = dialect
        self._by_form: dict[str, Template] = {}
        self._model_of = {member: model for model in models for member in model.walk()}
        for model in models:
            self._collect(model)
        self.root = self.of(models[0])
        self.inner = [template for template in self._by_form.values() if template is not self.root]
        self._name_templates()
        self._arguments: dict[Member, tuple[Argument, ...]] = {}
        for template in (*self.inner, self.root):  # each after those that it uses
            self.table = self._generalise(template)
            self._name_members(template)

    def of(self, block: Block) -> Template:
        return self._by_form[block.form]

    @property
    def names(self) -> set[str]:
        return {*self.dialect.taken_names, *(template.name for template in self._by_form.values())}

    def children(self, block: Block) -> Iterator[tuple[str, Member]]:
        """Its members by their paths within it. The items of a stack stand in its place."""
        template = self.of(block)
        for (model, name), member in zip(template.attributes.items(), block.members, strict=True):
            if not (isinstance(model, Stack) and isinstance(member, Stack)):
                yield name, member
            elif not template.is_loop(model):
                yield name, member.items[0]
            elif block.is_class:
                yield from ((f"{name}.{index}", item) for index, item in enumerate(member.items))
            else:
                numbered = enumerate(member.items, model.first_index or 0)
                yield from ((f"{name}{index}", item) for index, item in numbered)

    def walk(self, member: Member, path: str = "") -> Iterator[tuple[str, Member]]:
        """The member and all that is inside it, with dotted paths."""
        yield path, member
        if isinstance(member, Block):
            for name, child in self.children(member):
                yield from self.walk(child, joined(path, name))

    def _collect(self, member: Member) -> None:
        if isinstance(member, Stack):
            for item in member.items:
                self._collect(item)
        elif isinstance(member, Block):
            for child in member.members:
                self._collect(child)
            self._by_form.setdefault(member.form, Template([])).instances.append(member)

    def _name_templates(self) -> None:
        taken = self.dialect.taken_names
        namespace, plainest = Namespace(taken, separator=""), dict[str, Block]()
        by_size = sorted(self.inner, key=lambda template: _size(template.block))
        for template in (self.root, *by_size):
            block = template.block
            name = class_name(block.kind, "Model" if template is self.root else "Block")
            if name in taken or snake_case(name) in taken:
                name = f"{name}Block"
            if block.is_module:
                name += _what_it_adds(block, plainest.setdefault(block.kind, block))
            is_function = not block.is_class and template is not self.root
            template.name = namespace.claim(snake_case(name) if is_function else name)

    def _generalise(self, template: Template) -> Table:
        rows = template.instances
        table = Table(
            [row.settings for row in rows],
            self.names | LOCAL_NAMES,
            [self._model_of[row].settings for row in rows],
            is_closed=template is self.root,
        )
        for column in zip(*(row.members for row in rows), strict=True):
            template.constructions[column[0]] = self._common_construction(column, table)
            template.epilogues[column[0]] = table.common_body(
                [member.epilogue for member in column]
            )
        with table.allowing(self._input_lengths(rows)):
            for steps in zip(*(row.steps for row in rows), strict=True):
                value = table.common([step.value for step in steps])
                template.steps.append(dataclasses.replace(steps[0], value=value))
            for stated in zip(*(row.stated for row in rows), strict=True):
                template.shapes[stated[0]] = _common_shape(rows, stated, table)
        if changes := table.name_inner_widths():
            _rename(template, changes)
        template.parameters = table.parameters
        for place, row in enumerate(rows):
            self._arguments[row] = tuple(
                Argument(parameter.name, parameter.values[place], parameter.positional)
                for parameter in template.parameters
            )
        return table

    def _construction(self, member: Member) -> tree.Call:
        if isinstance(member, Block):
            return tree.Call(Name(self.of(member).name), self._arguments[member])
        return member.construction

    def _common_construction(self, column: Sequence[Member], table: Table) -> Expression:
        stacks = [member for member in column if isinstance(member, Stack)]
        if not stacks:
            return table.common([*map(self._construction, column)])
        count = table.common([tree.expression(len(stack.items)) for stack in stacks], "depth")
        rows: list[list[Expression]] = [[*map(self._construction, s.items)] for s in stacks]
        item = _progression(rows, table, count)
        return (
            item if count == Literal(1) else Comprehension(item, INDEX, tree.call("range", count))
        )

    def _input_lengths(self, rows: list[Block]) -> dict[Expression, Column]:
        """The sizes of the inputs' fixed axes, which a step can read where they vary."""
        found: dict[Expression, Column] = {}
        for inputs in zip(*(row.inputs for row in rows), strict=True) if rows[0].is_class else ():
            specs = [row.specs.get(variable) for row, variable in zip(rows, inputs, strict=True)]
            shapes = [spec.shape if spec else () for spec in specs]
            if len({*map(len, shapes)}) > 1:
                continue
            shape = tree.substituted(self.dialect.shape, {MEMBER: inputs[0]})
            names = specs[0].axis_names if specs[0] else ()
            for axis, sizes in enumerate(zip(*shapes, strict=True)):
                if all(sizes):
                    found[tree.Length(shape, axis, names[axis])] = sizes
        return found

    def _name_members(self, template: Template) -> None:
        if not template.block.is_class:
            self._name_layers(template)
            return
        namespace = Namespace(self.dialect.taken_attributes)
        for place, member in enumerate(template.block.members):
            name = _wanted_name(template, place)
            template.attributes[member] = self._attribute(template, member, name, namespace)

    def _name_layers(self, template: Template) -> None:
        """Those that a function makes. A loop's names end in the index, whatever the depth."""
        namespace, stems = Namespace(("input",)), set[str]()
        for place, member in enumerate(template.block.members):
            column = [row.members[place] for row in template.instances]
            name = "_".join(re.findall(r"[A-Za-z0-9]+", _wanted_name(template, place)))
            if template is self.root and not name[:1].isalpha():
                name = f"layer_{name}".rstrip("_")
            if f"{name}_" in stems:  # another `name_2` could be one of that loop's
                name = f"last_{name}"
            if isinstance(member, Stack) and template.is_loop(member):
                stem = name.rstrip("0123456789")
                starts = {stack.first_index for stack in column if isinstance(stack, Stack)}
                if None in starts or len(starts) > 1:
                    member.first_index, stem = None, f"{namespace.claim(name)}_"
                stems.add(name := stem)
            elif member.has_weights:
                name = namespace.claim(name)
            template.attributes[member] = name

    def _attribute(self, template: Template, member: Member, name: str, taken: Namespace) -> str:
        if isinstance(member, Stack) and template.is_loop(member):
            name = _stack_name(template, member, name)
        elif name.isdecimal():  # a place in a container says nothing
            name = _kind_name(member)
        name = identifier(name, "layer")
        return taken.claim(f"{name}_layer" if name in self.dialect.taken_attributes else name)


def _progression(
    rows: Sequence[Sequence[AnyCode]], table: Table, count: Expression, name: str = "size"
) -> AnyCode:
    """The code of item `i` of each stack, from that of all their items."""
    model: Code = rows[0][0]
    if all(item == row[0] for row in rows for item in row):
        return table.common([row[0] for row in rows], name)
    if isinstance(model, Literal):
        series = Series([[item.value for item in row] for row in rows], table, name, count)  # type: ignore[attr-defined]
        return series.formula() or series.listed()  # type: ignore[return-value]
    name = model.name or name if isinstance(model, Argument) else name
    columns = zip(
        *(zip(*(item.children for item in row), strict=True) for row in rows), strict=True
    )
    return rows[0][0].with_children([_progression(part, table, count, name) for part in columns])


def _common_shape(rows: list[Block], variables: Sequence[Variable], table: Table) -> Expression:
    """Its sizes, or the input that always has the same."""
    shapes = [row.specs[variable].shape for row, variable in zip(rows, variables, strict=True)]
    for inputs in zip(*(row.inputs for row in rows), strict=True):
        specs = (row.specs.get(variable) for row, variable in zip(rows, inputs, strict=True))
        if shapes == [spec and spec.shape for spec in specs]:
            return inputs[0]
    return table.common([*map(tree.expression, shapes)])


def _rename(template: Template, changes: dict[Setting, Setting]) -> None:
    for member, code in template.constructions.items():
        template.constructions[member] = tree.substituted(code, changes)
        template.epilogues[member] = [
            tree.substituted(s, changes) for s in template.epilogues[member]
        ]
    template.shapes = {v: tree.substituted(code, changes) for v, code in template.shapes.items()}
    for step in template.steps:
        step.value = tree.substituted(step.value, changes)


def _size(block: Block) -> int:
    """Of the forms of one class, the smallest gets its plain name."""
    return len(block.members) + len(block.inputs) if block.is_module else 0


def _what_it_adds(block: Block, plainest: Block) -> str:
    """`WithDownsample`, for the form of a class that has a member or an input more."""
    known = {member.name for member in plainest.members}
    added = (member.name for member in block.members if member.name not in known and member.named)
    taken = {plainest.names.get(variable) for variable in plainest.inputs}
    inputs = (block.names.get(variable) for variable in block.inputs)
    more = (name for name in inputs if name and name not in taken)
    name = next(itertools.chain(added, more), "").partition(".")[0]
    return f"With{class_name(name, '')}" if name[:1].isalpha() and name.isascii() else ""


def _wanted_name(template: Template, place: int) -> str:
    """A member's name inside its class, which must suit all instances."""
    several = len({row.prefix or row for row in template.instances}) > 1
    names = [_relative(row.members[place], row.prefix, several) for row in template.instances]
    if len({*names}) == 1:
        return names[0]
    if list_item(names[0]) or names[0].isdecimal():  # its place in a list varies
        return _kind_name(template.block.members[place])
    return unnumbered(names[0])


def _relative(member: Member, prefix: str, several: bool) -> str:
    name = member.name
    if prefix and re.match(re.escape(prefix) + r"[_/.-].", name):
        return name[len(prefix) + 1 :]
    if several and (name == prefix or not member.named):
        return member.part or _kind_name(member)
    return name


def _kind_name(member: Member) -> str:
    return short_name(member.items[0].kind if isinstance(member, Stack) else member.kind) or "block"


def _stack_name(template: Template, stack: Stack, first: str) -> str:
    """`block2_to_5` for numbered blocks, unless their count varies."""
    if listed := list_item(first):
        return listed[0]
    item, place = stack.items[0], template.block.members.index(stack)
    if isinstance(item, Block) and item.is_module and first == snake_case(item.kind):
        return f"{first}s"
    ending = re.search(r"\d+[a-z]?$", stack.items[-1].name)
    if not (ending and stack.named):
        return "blocks"
    stacks = (row.members[place] for row in template.instances)
    counts = {len(each.items) for each in stacks if isinstance(each, Stack)}
    if len(counts) == 1 and stack.items[1:]:
        return f"{first}_to_{ending[0]}"
    container, dot, _ = first.partition(".")
    stem = re.sub(r"_?\d+[a-z]?$", "", first)
    if dot or not stem:
        return container if dot else "blocks"
    return f"{stem}s" if stem.endswith(("layer", "block")) else f"{stem}_layers"

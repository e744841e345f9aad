"""A block as the source of a function that makes and calls Keras layers."""

import re
from collections import Counter

from ports.codegen import loops
from ports.codegen.names import Namespace, identifier, input_names
from ports.codegen.program import MEMBER, Block, Member, Step
from ports.codegen.statements import Statement, write_body


def has_weights(member: Member) -> bool:
    return any(part.tensors for _, part in member.walk())


class FunctionWriter:
    """Also settles `block.attributes`, which the layers' names follow."""

    def __init__(self, block: Block, reserved: set[str], is_root: bool) -> None:
        self.block, self.is_root = block, is_root
        self.reserved = {*reserved, *block.parameters, "name", "i"}
        self.shared: list[str] = []  # lines that make the layers that are called more than once
        self.statements: list[Statement] = []
        self._places = {member: place for place, member in enumerate(block.members)}
        self._variables: dict[Member, str] = {}
        self._calls = Counter(step.member for step in block.steps)
        self._name_members()
        for run in loops.runs(block):
            steps = [block.steps[index] for index in run]
            if not self._add_loop(steps):
                for step in steps:
                    self._add_step(step)

    def _name_members(self) -> None:
        taken = Namespace(("input",) if self.is_root else ())
        for place, member in enumerate(self.block.members):
            name = "_".join(re.findall(r"[A-Za-z0-9]+", self.block.attributes[place]))
            if self.is_root and not name[:1].isalpha():
                name = f"layer_{name}".rstrip("_")
            self.block.attributes[place] = taken.claim(name) if has_weights(member) else name

    def _arguments(self, member: Member, name: str | None = None) -> list[str]:
        place = self._places[member]
        written = [argument.written() for argument in self.block.arguments[place]]
        name = self.block.attributes[place] if name is None else name
        name = name if self.is_root else f"{{name}}_{name}".rstrip("_")
        code = "name" if name == "{name}" else f'{"f" * ("{" in name)}"{name}"'
        return [*filter(None, written), *[f"name={code}"] * has_weights(member)]

    def _add_step(self, step: Step) -> None:
        code, member = step.code, step.member
        if member and isinstance(member.kind, Block):
            code = f"{member.kind.name}({', '.join([*step.inputs, *self._arguments(member)])})"
        elif member:
            made = f"{member.kind}({', '.join(self._arguments(member))})"
            if self._calls[member] > 1 and member not in self._variables:
                wanted = identifier(self.block.attributes[self._places[member]], "layer")
                self._variables[member] = Namespace({*self.reserved, *"xyz"}).claim(wanted)
                self.reserved.add(self._variables[member])
                self.shared.append(f"{self._variables[member]} = {made}")
            code = code.replace(MEMBER, self._variables.get(member, made))
        hint = (step.origin.attribute or step.origin.name).rpartition(".")[2]
        hint = self.block.attributes[self._places[member]] if member else hint
        role = "layer" if step.role in ("norm", "noise") else step.role
        self.statements.append(Statement(step.targets, code, role, hint, modules=int(bool(member))))

    def _add_loop(self, steps: list[Step]) -> bool:
        """For equal blocks whose names count up."""
        members = [step.member for step in steps if step.member]
        if len(members) < 2 or not isinstance(block := members[0].kind, Block):
            return False
        names = [self.block.attributes[self._places[member]] for member in members]
        stem = names[0].rstrip("0123456789")
        start = int(names[0][len(stem) :] or 0)
        alike = len({str(self._arguments(member, "")) for member in members}) == 1
        if not alike or names != [f"{stem}{start + turn}" for turn in range(len(names))]:
            return False
        arguments = [*steps[0].inputs, *self._arguments(members[0], f"{stem}{{i}}")]
        loop = f"for i in range({f'{start}, ' * bool(start)}{start + len(names)}):"
        code = f"{block.name}({', '.join(arguments)})"
        self.statements.append(Statement(steps[-1].targets, code, "block", stem, loop=loop))
        return True

    def body(self, names: list[str], result: str) -> list[str]:
        inputs = dict(zip(self.block.inputs, names, strict=True))
        return [*self.shared, *write_body(self.statements, inputs, result, self.reserved)]

    def source(self) -> list[str]:
        """The function of an inner block."""
        block, names = self.block, input_names(len(self.block.inputs))
        named = any(map(has_weights, block.members))
        head = f"def {block.name}({', '.join([*names, *block.parameters, *['name'] * named])}):"
        return [head, *(f"    {line}" for line in self.body(names, ", ".join(block.outputs)))]

"""What the classes and functions of both frameworks have in common, as code."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeGuard

from ports.codegen import tree
from ports.codegen.names import Namespace
from ports.codegen.program import MEMBER, Block, Member, Role, Stack, Step
from ports.codegen.progressions import INDEX
from ports.codegen.statements import Body, Line, Loop
from ports.codegen.table import Setting
from ports.codegen.templates import Template, Templates
from ports.codegen.tree import SELF, AnyCode, Comprehension, Expression, Name, Variable

USUAL_INPUT_NAMES = ("x", "y", "z")


class Definition:
    """One template on its way to code. A subclass says how its framework calls a member."""

    def __init__(self, templates: Templates, template: Template) -> None:
        self.templates, self.template, self.block = templates, template, template.block
        self.reserved = templates.names | {"self", "training", INDEX.text}
        self._turn_names: set[str] = set()  # which each loop may use again
        if not self.block.is_class:
            self.reserved |= {"name", *(parameter.name for parameter in template.parameters)}

    @functools.cached_property
    def input_names(self) -> list[str]:
        block, namespace = self.block, Namespace(self.reserved)
        named = (v for v in block.inputs if block.names.get(v, "self") not in self.reserved)
        chosen = {variable: namespace.claim(block.names[variable]) for variable in named}
        for variable in block.inputs:
            if variable not in chosen:
                spec = block.specs.get(variable)
                usual = (name for name in USUAL_INPUT_NAMES if name not in chosen.values())
                name = next(usual, "x")
                if spec is not None and spec.dtype == "bool":
                    name = "mask" if spec.shape else "condition"
                chosen[variable] = namespace.claim(name)
        return [chosen[variable] for variable in block.inputs]

    def parameters(self) -> list[tree.Parameter]:
        """Of its constructor. The model's own have the source's values as their defaults."""
        is_root = self.template is self.templates.root
        return [
            tree.Parameter(each.name, each.annotation, each.values[0] if is_root else None)
            for each in self.template.parameters
        ]

    @functools.cached_property
    def kept_settings(self) -> dict[Expression, Expression]:
        """The attributes for what a class needs of its parameters after it is made."""
        if not self.block.is_class:
            return {}
        codes = [*(step.value for step in self.template.steps), *self.template.shapes.values()]
        counts = Counter(node for code in codes for node in code.walk() if _is_formula(node))
        repeated = [formula for formula, count in counts.items() if count > 1]
        used = dict.fromkeys(part for code in codes for part in _kept_parts(code, repeated))
        settings = (Setting(parameter.name) for parameter in self.template.parameters)
        wanted: dict[Expression, str] = {each: each.text for each in settings if each in used}
        wanted |= {formula: _formula_name(formula) for formula in repeated if formula in used}
        taken = {*self.templates.dialect.taken_attributes, *self.template.attributes.values()}
        namespace = Namespace(taken)
        return {code: SELF.attribute(namespace.claim(name)) for code, name in wanted.items()}

    def constructor(self) -> list[tree.Statement]:
        """The statements that follow `super().__init__()`."""
        found: list[tree.Statement] = [
            tree.Assign(attribute, setting) for setting, attribute in self.kept_settings.items()
        ]
        for member, name in self.template.attributes.items():
            found.append(self.making(member, name, self.construction(member)))
            epilogue = self.template.epilogues[member]
            found += (tree.substituted(line, {MEMBER: SELF.attribute(name)}) for line in epilogue)
        return found

    def construction(self, member: Member) -> Expression:
        code = self.template.constructions[member]
        if isinstance(code, Comprehension) and INDEX not in code.item.walk():
            return Comprehension(code.item, Name("_"), code.iterable)
        return code

    def making(self, member: Member, name: str, code: Expression) -> tree.Statement:
        return tree.Assign(SELF.attribute(name), code)

    def body(self, result: Expression | None = None) -> list[tree.Statement]:
        """The statements of its call."""
        block = self.block
        own = itertools.takewhile(lambda step: step.role is not Role.ENTRY, self.template.steps)
        lines = [*map(self.line, own)]
        inputs = dict(zip(block.inputs, self.input_names, strict=True))
        has_locals = any(variable not in inputs for variable in block.names)
        follows_author = block.is_class and (block.is_module or has_locals)
        body = Body(inputs, block.names, block.specs, self.reserved, follows_author)
        return body.statements(lines, result or tree.one_or_tuple(block.outputs))

    def line(self, step: Step) -> Line:
        value, member = self.with_attributes(step.value), step.member
        if not member:
            hint = (step.origin.attribute or step.origin.name).rpartition(".")[2]
            return Line(step.target, value, step.role, "" if step.origin.is_scope else hint)
        name = self.template.attributes[member]
        callee, loop = SELF.attribute(name), None
        if isinstance(member, Stack) and self.template.is_loop(member):
            callee, loop = self.looping(step, member, callee)
        if isinstance(member, Block) and member.head:
            callee = callee.attribute("logits")
        value = tree.substituted(value, {MEMBER: callee})
        if step.role is Role.STORE:
            return Line(tree.substituted(step.target, {MEMBER: callee}), value, stores=callee)
        return Line(step.target, value, step.role, name, 0 if member.is_bare else 1, loop)

    def looping(
        self, step: Step, stack: Stack, items: Expression
    ) -> tuple[Expression, Loop | None]:
        """What a step calls for a stack, and the loop around it."""
        is_block = "block" in self.template.attributes[stack]
        taken = {*self.reserved, *self.input_names} - self._turn_names
        turn = Name(Namespace(taken).claim("block" if is_block else "layer"))
        self._turn_names.add(turn.text)
        self.reserved.add(turn.text)
        return turn, Loop(turn, items, carried(step, stack), stack.skip)

    def with_attributes(self, code: AnyCode) -> AnyCode:
        kept: dict[Any, Expression] = self.kept_settings
        return tree.rewritten(code, kept.get) if kept else code


def carried(step: Step, stack: Stack) -> tuple[Variable, ...]:
    return tuple(step.inputs[place] for place in stack.carried)


def _is_formula(code: tree.Code) -> TypeGuard[tree.Operation]:
    """Whether it computes with the constructor's parameters alone."""
    kinds = {type(node) for node in code.walk()}
    return {tree.Operation, Setting} <= kinds <= {tree.Operation, Setting, tree.Literal}


def _kept_parts(code: tree.Code, formulas: list[tree.Operation]) -> Iterator[tree.Code]:
    if isinstance(code, Setting) or code in formulas:
        yield code
    else:
        for child in code.children:
            yield from _kept_parts(child, formulas)


def _formula_name(formula: tree.Operation) -> str:
    last = formula.operands[-1]
    if formula.operator == "//" and isinstance(last, Setting) and "head" in last.text:
        first = formula.operands[0]
        return "groups" if isinstance(first, Setting) and "heads" in first.text else "head_dim"
    return "scale" if isinstance(last, tree.Literal) and last.kind is float else "size"

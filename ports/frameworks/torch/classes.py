"""A block as the source of an `nn.Module` class."""

import re

from ports.codegen import loops
from ports.codegen.names import Namespace, identifier, input_names
from ports.codegen.program import BUFFER, MEMBER, PARAMETER, Argument, Block, Member, Step
from ports.codegen.statements import Statement, write_body

# What a module has already, and what generated classes add.
MODULE_ATTRIBUTES = """
    T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict logits modules mtia named_buffers named_children
    named_modules named_parameters parameters register_backward_hook register_buffer
    register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ initialize
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad
"""


def annotation(count: int) -> str:
    return "torch.Tensor" if count == 1 else f"tuple[{', '.join(['torch.Tensor'] * count)}]"


def method(name: str, parameters: list[str], returns: str, body: list[str]) -> list[str]:
    head = f"def {name}({', '.join(['self', *parameters])}) -> {returns}:"
    return ["", *(f"    {line}" for line in (head, *(f"    {line}" for line in body)))]


def construct(member: Member, arguments: list[Argument]) -> str:
    kind = member.kind.name if isinstance(member.kind, Block) else member.kind
    written = ", ".join(filter(None, (argument.written() for argument in arguments)))
    return f"nn.Parameter(torch.zeros({written}))" if kind == PARAMETER else f"{kind}({written})"


class ClassWriter:
    """Also settles `block.attributes`, which the weights' names follow."""

    def __init__(self, block: Block, reserved: set[str]) -> None:
        self.block, self.reserved = block, reserved
        self.constructor: list[str] = []
        self.statements: list[Statement] = []
        self._namespace = Namespace(MODULE_ATTRIBUTES.split())
        self._places = {member: place for place, member in enumerate(block.members)}
        self._attributes: dict[Member, str] = {}
        for run in loops.runs(block):
            steps = [block.steps[index] for index in run]
            rows = [block.arguments[self._places[s.member]] for s in steps if s.member]
            if len(steps) > 2 or (len(steps) == 2 and rows[0] == rows[1]):
                self._add_loop(steps, rows)
            else:
                for step in steps:
                    self._add_step(step)
        block.attributes = [self._attributes[member] for member in block.members]

    def _name(self, member: Member) -> str:
        return identifier(self.block.attributes[self._places[member]], "layer")

    def _add_step(self, step: Step) -> None:
        code, member, hint = step.code, step.member, step.origin.name
        if member and member not in self._attributes:
            name = self._attributes[member] = self._namespace.claim(self._name(member))
            arguments = self.block.arguments[self._places[member]]
            if member.kind == BUFFER:
                line = f"self.register_buffer({name!r}, {arguments[0].code}, persistent=False)"
            else:
                line = f"self.{name} = {construct(member, arguments)}"
            self.constructor.append(line)
            self.constructor += [line.format(f"self.{name}") for line in member.epilogue]
        if member:
            code, hint = (
                code.replace(MEMBER, f"self.{self._attributes[member]}"),
                self._attributes[member],
            )
        modules = int(bool(member) and step.role != "cheap")
        self.statements.append(Statement(step.targets, code, step.role, hint, modules=modules))

    def _add_loop(self, steps: list[Step], rows: list[list[Argument]]) -> None:
        members = [step.member for step in steps if step.member]
        first, last = self._name(members[0]), self._name(members[-1])
        ending = re.search(r"\d+[a-z]?$", last)
        name = f"{first}_to_{ending[0]}" if ending and members[0].named else "blocks"
        name = self._namespace.claim(name)
        self._attributes.update((member, f"{name}.{index}") for index, member in enumerate(members))
        arguments, loop = list(rows[0]), f"_ in range({len(rows)})"
        place, stride = loops.stride(rows[0], rows[1]) or (0, 0)
        if stride:
            start = int(arguments[place].code)
            arguments[place] = Argument(arguments[place].name, "n", arguments[place].positional)
            loop = f"n in range({start}, {start + stride * len(rows)}, {stride})"
        self.constructor.append(
            f"self.{name} = nn.Sequential(*({construct(members[0], arguments)} for {loop}))"
        )
        call = f"self.{name}({steps[0].inputs[0]})"
        self.statements.append(Statement(steps[-1].targets, call, "block", name, modules=1))

    def body(self, names: list[str], result: str) -> list[str]:
        inputs = dict(zip(self.block.inputs, names, strict=True))
        return write_body(self.statements, inputs, result, self.reserved)

    def source(self) -> list[str]:
        """The class of an inner block."""
        block = self.block
        names = input_names(len(block.inputs))
        types = {a.code: a.kind for arguments in block.arguments for a in arguments}
        parameters = [f"{name}: {types[name]}" for name in block.parameters]
        lines = [f"class {block.name}(nn.Module):"]
        if self.constructor:
            lines += method(
                "__init__", parameters, "None", ["super().__init__()", *self.constructor]
            )
        body = self.body(names, ", ".join(block.outputs))
        inputs = [f"{name}: torch.Tensor" for name in names]
        return lines + method("forward", inputs, annotation(len(block.outputs)), body)

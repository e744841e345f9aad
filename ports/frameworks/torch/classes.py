"""A template as an `nn.Module` class."""

import functools
from collections.abc import Sequence

from ports.codegen import tree
from ports.codegen.definitions import Definition
from ports.codegen.program import BUFFER, MEMBER, PARAMETER, Member, Stack, Step
from ports.codegen.state import Resetting
from ports.codegen.statements import Loop
from ports.codegen.templates import Dialect
from ports.codegen.tree import NONE, SELF, Comprehension, Expression, Name, call
from ports.graph.text import TEXT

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
    zero_grad reset_state
"""
TENSOR, MODULE = Name("torch.Tensor"), Name("nn.Module")
SHAPE = MEMBER.attribute("shape")


def dialect(taken_names: set[str]) -> Dialect:
    return Dialect(taken_names, set(MODULE_ATTRIBUTES.split()), SHAPE)


def _resetting(tensor: Expression, start: Expression | None) -> tree.Statement:
    return tree.Assign(tensor, start.method("clone") if start else call("torch.zeros_like", tensor))


class ModuleClass(Definition):
    @functools.cached_property
    def state(self) -> Resetting:
        return Resetting(self.templates, self.template)

    def reset_methods(self) -> list[tree.Function]:
        return self.state.methods(_resetting)

    def constructor(self) -> list[tree.Statement]:
        found = super().constructor()
        for member, name in self.state.starts.items():
            start = SELF.attribute(self.template.attributes[member]).method("clone")
            found.append(
                tree.Evaluate(SELF.method("register_buffer", name, start, persistent=False))
            )
        return found

    def code(self) -> tree.Class:
        methods = [self.method("forward", self.body()), *self.reset_methods()]
        if self.block.head:
            logits = SELF.method("logits", *map(Name, self.input_names))
            result = tree.Return(tree.substituted(self.block.head, {MEMBER: logits}))
            methods[:1] = self.method("logits", self.body()), self.method("forward", [result])
        if constructor := self.constructor():
            methods.insert(0, self.initializer(constructor))
        return tree.Class(self.template.name, MODULE, tuple(methods))

    def initializer(self, body: Sequence[tree.Statement]) -> tree.Function:
        parameters = tree.Parameter("self"), *self.parameters()
        first = tree.Evaluate(call("super").method("__init__"))
        return tree.Function("__init__", parameters, (first, *body), NONE)

    def method(
        self, name: str, body: Sequence[tree.Statement], docstring: str = ""
    ) -> tree.Function:
        """One that takes the block's inputs and gives its results."""
        parameters = map(tree.Parameter, self.input_names, map(self.type_of, self.block.inputs))
        return tree.Function(
            name, (tree.Parameter("self"), *parameters), tuple(body), self.returns(), docstring
        )

    def returns(self) -> Expression:
        types = tuple(map(self.type_of, self.block.outputs))
        return types[0] if len(types) == 1 else Name("tuple")[types]

    def type_of(self, variable: tree.Variable) -> Expression:
        spec = self.block.specs.get(variable)
        return Name("Strings") if spec and spec.dtype == TEXT else TENSOR

    def making(self, member: Member, name: str, code: Expression) -> tree.Statement:
        if isinstance(code, Comprehension):
            items = Comprehension(code.item, code.target, code.iterable, is_list=False)
            if self._is_sequential(member):
                code = call("nn.Sequential", tree.Starred(items))
            else:
                code = call("nn.ModuleList", items)
        elif isinstance(code, tree.Call) and member.kind == BUFFER:
            persistent = tree.omit_if_default(bool(member.tensors), True)
            value = code.arguments[0].value
            return tree.Evaluate(SELF.method("register_buffer", name, value, persistent=persistent))
        elif isinstance(code, tree.Call) and member.kind == PARAMETER:
            shape = code.arguments[0].value
            sizes = shape.items if isinstance(shape, tree.Tuple) and shape.items else (shape,)
            code = call("nn.Parameter", call("torch.zeros", *sizes))
        return super().making(member, name, code)

    def looping(
        self, step: Step, stack: Stack, items: Expression
    ) -> tuple[Expression, Loop | None]:
        return (items, None) if self._is_sequential(stack) else super().looping(step, stack, items)

    def _is_sequential(self, stack: Member) -> bool:
        (step,) = (step for step in self.block.steps if step.member is stack)
        return len(step.inputs) == len(step.outputs) == 1

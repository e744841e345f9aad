"""A template as a function that makes Keras layers and calls them, as `build` does."""

import functools
from collections import Counter

from ports.codegen import tree
from ports.codegen.definitions import Definition, carried
from ports.codegen.names import Namespace, identifier
from ports.codegen.plan import Plan
from ports.codegen.program import MEMBER, Block, Member, Role, Stack, Step
from ports.codegen.progressions import INDEX
from ports.codegen.source_file import HERE
from ports.codegen.statements import SHORT_NAMES, Line, Loop
from ports.codegen.templates import Template, Templates
from ports.codegen.tree import Assign, Evaluate, Expression, Literal, Name, Return, call
from ports.frameworks import writing
from ports.frameworks.keras import initializers

NAME, MODEL = Name("name"), Name("model")
UNNAMED_INPUTS = ("", "input", "args")


class LayerFunction(Definition):
    def __init__(self, templates: Templates, template: Template) -> None:
        super().__init__(templates, template)
        calls = Counter(step.member for step in self.block.steps)
        namespace = Namespace({*self.reserved, *SHORT_NAMES, *self.input_names})
        self.shared = {
            member: Name(namespace.claim(identifier(name, "layer")))
            for member, name in template.attributes.items()
            if calls[member] > 1 and not _is_function(member)
        }
        self.reserved |= {variable.text for variable in self.shared.values()}

    def code(self) -> tree.Function:
        names = [*self.input_names, *(parameter.name for parameter in self.parameters())]
        if self.block.has_weights:
            names.append(NAME.text)
        parameters = tuple(map(tree.Parameter, names))
        return tree.Function(self.template.name, parameters, tuple(self.body()))

    def body(self, result: Expression | None = None) -> list[tree.Statement]:
        made = [Assign(variable, self._made(member)) for member, variable in self.shared.items()]
        return [*made, *super().body(result)]

    def line(self, step: Step) -> Line:
        member = step.member
        if not member:
            return super().line(step)
        role = Role.LAYER if step.role in (Role.NORM, Role.NOISE) else step.role
        made, loop = self._made(member), None
        if _is_function(member):
            assert isinstance(step.value, tree.Call)
            value: Expression = tree.Call(made.function, step.value.arguments + made.arguments)
        else:
            value = tree.substituted(step.value, {MEMBER: self.shared.get(member, made)})
        code = self.template.constructions[member]
        if isinstance(member, Stack) and isinstance(code, tree.Comprehension):
            loop = Loop(
                INDEX if member.has_weights or INDEX in code.item.walk() else Name("_"),
                _range(member, code),
                carried(step, member),
                member.skip,
            )
        return Line(step.target, value, role, self.template.attributes[member], 1, loop)

    def _made(self, member: Member) -> tree.Call:
        code = self.template.constructions[member]
        parts: list[Expression] = [Literal(self.template.attributes[member])]
        if isinstance(member, Stack) and isinstance(code, tree.Comprehension):
            start = member.first_index
            code = tree.substituted(code.item, {INDEX: INDEX - start} if start else {})
            parts.append(INDEX)
        assert isinstance(code, tree.Call)
        if not member.has_weights:
            return code
        return tree.Call(
            code.function, (*code.arguments, tree.argument("name", self.layer_name(parts)))
        )

    def layer_name(self, parts: list[Expression]) -> Expression:
        if parts == [Literal("")]:
            return NAME
        return tree.FormattedString((NAME, Literal("_"), *parts))


def _is_function(member: Member) -> bool:
    first = member.items[0] if isinstance(member, Stack) else member
    return isinstance(first, Block) and not first.is_class


def _range(stack: Stack, items: tree.Comprehension) -> Expression:
    """It counts as the names of the source's modules do."""
    assert isinstance(items.iterable, tree.Call)
    start, count = stack.first_index, items.iterable.arguments[0].value
    if not start:
        return items.iterable
    match count:
        case Literal(int(number)):
            return call("range", start, start + number)
        case tree.Operation("-", (total, Literal(number))) if number == start:
            return call("range", start, total)
    return call("range", start, start + count)


class BuildFunction(LayerFunction):
    """The Functional model."""

    def __init__(self, templates: Templates, plans: list[Plan]) -> None:
        self.plans, self.graph = plans, plans[0].graph
        super().__init__(templates, templates.root)
        self.reserved.add(MODEL.text)
        self.model_class = "StatefulModel" if self.graph.states else "keras.Model"
        starts = [initializers.rules(each) for each in self.template.instances]
        self.initialize = initializers.function(templates.table.common_body(starts))

    @functools.cached_property
    def input_names(self) -> list[str]:
        """One that is called `x` leaves that name to the steps."""
        names = [value.name for value in self.graph.inputs]
        if len(names) == 1 and names[0] in (*UNNAMED_INPUTS, *SHORT_NAMES):
            names = ["inputs"]
        namespace = Namespace({*self.reserved, MODEL.text})
        return [namespace.claim(identifier(name, "inputs")) for name in names]

    def layer_name(self, parts: list[Expression]) -> Expression:
        return tree.FormattedString(tuple(parts)) if parts[1:] else parts[0]

    def code(self) -> tree.Function:
        block, keys = self.block, self.graph.output_keys
        inputs = self._inputs()
        if len(block.outputs) == 1 and block.names.get(block.outputs[0], "x") in SHORT_NAMES:
            block.names[block.outputs[0]] = "outputs"
        outputs = writing.packed(block.outputs, keys) if keys else _one_or_list(block.outputs)
        given = _one_or_list(block.inputs)
        if self.graph.input_keys:
            given = writing.packed(block.inputs, self.graph.input_keys)
        model = call(self.model_class, given, outputs, name=self.template.name)
        *body, last = self.body(model)
        assert isinstance(last, Return)
        parameters = self.parameters()
        if self.initialize:
            passed = (Name(parameter.name) for parameter in self.initialize.parameters)
            start: tree.Statement = Evaluate(call(self.initialize.name, *passed))
            body += Assign(MODEL, last.value), start
            last = Return(MODEL)
        about = f"A new model: {writing.signature(self.plans[0], self.input_names)}."
        return tree.Function(
            "build", tuple(parameters), (*inputs, *body, last), Name(self.model_class), about
        )

    def _inputs(self) -> list[tree.Statement]:
        taken, found = Namespace(self.template.attributes.values()), list[tree.Statement]()
        models = self.template.instances
        for place, (variable, value) in enumerate(
            zip(self.input_names, self.graph.inputs, strict=True)
        ):
            shapes = [
                tree.expression(model.specs[model.inputs[place]].shape[1:]) for model in models
            ]
            name = taken.claim(
                variable if value.name in UNNAMED_INPUTS else identifier(value.name, variable)
            )
            dtype = tree.omit_if_default(value.dtype, "float32")
            shape = self.templates.table.common(shapes)
            batch = tree.omit_if_default(value.shape[0], None)
            made = call("keras.Input", shape, batch_size=batch, dtype=dtype, name=name)
            found.append(Assign(Name(variable), made))
        return found

    def loader(self) -> tree.Function:
        """Not by `load_weights`, which reads the archive again from its start for each layer."""
        body = (Return(call("keras.saving.load_model", HERE / "model.keras")),)
        return tree.Function("load", (), body, Name(self.model_class), "The trained model.")


def _one_or_list(items: list[tree.Variable]) -> Expression:
    return items[0] if len(items) == 1 else tree.List(tuple(items))

"""A template as a `Layer` subclass."""

import dataclasses
import functools
from collections.abc import Sequence

from ports.codegen import tree
from ports.codegen.definitions import Definition
from ports.codegen.program import BUFFER, MEMBER, PARAMETER, Member, Role
from ports.codegen.state import Resetting
from ports.codegen.templates import Dialect
from ports.codegen.tree import SELF, Argument, Evaluate, Expression, Name, Variable, call
from ports.frameworks.keras.stated_shapes import built_from, needs_no_building
from ports.ops.in_training import TRAINING

LAYER_ATTRIBUTES = """
    activity_regularizer add_loss add_metric add_variable add_weight autocast build
    build_from_config built call compute_dtype compute_mask compute_output_shape
    compute_output_spec count_params dtype dtype_policy from_config get_build_config get_config
    get_weights input input_dtype input_spec load_own_variables lora_enabled losses metrics
    metrics_variables name non_trainable_variables non_trainable_weights output path
    quantization_config quantization_mode quantize quantized_build quantized_call
    rematerialized_call save_own_variables set_weights stateless_call supports_jit
    supports_masking symbolic_call trainable trainable_variables trainable_weights variable_dtype
    variables weights reset_state
"""
SHAPE = call("ops.shape", MEMBER)
SCAN = Name("scan")
KWARGS = Argument("", tree.Starred(Name("kwargs")))


def dialect(taken_names: set[str]) -> Dialect:
    return Dialect(taken_names, set(LAYER_ATTRIBUTES.split()), SHAPE)


def method(name: str, parameters: Sequence[str], body: Sequence[tree.Statement]) -> tree.Function:
    return tree.Function(name, tuple(map(tree.Parameter, ("self", *parameters))), tuple(body))


def _resetting(tensor: Expression, start: Expression | None) -> tree.Statement:
    return Evaluate(tensor.method("assign", start or call("ops.zeros_like", tensor)))


class LayerClass(Definition):
    @functools.cached_property
    def state(self) -> Resetting:
        return Resetting(self.templates, self.template)

    def constructor(self) -> list[tree.Statement]:
        found = super().constructor()
        for member, name in self.state.starts.items():
            variable = SELF.attribute(self.template.attributes[member])
            found.append(tree.Assign(SELF.attribute(name), variable.method("numpy")))
        if any(SCAN in step.value.walk() for step in self.block.steps):
            elsewhere = tree.operation("!=", call("keras.backend.backend"), "tensorflow")
            found.append(tree.Comment("TensorFlow cannot compile the gradient of `ops.scan`."))
            found.append(tree.Assign(SELF.attribute("supports_jit"), elsewhere))
        return found

    def code(self) -> tree.Class:
        methods = []
        if constructor := self.constructor():
            keywords = tree.Parameter("**kwargs", Name("Any"))
            parameters = tree.Parameter("self"), *self.parameters(), keywords
            first = Evaluate(tree.Call(call("super").attribute("__init__"), (KWARGS,)))
            methods.append(tree.Function("__init__", parameters, (first, *constructor), tree.NONE))
        if self.block.stated and (building := self._building()):
            methods.append(tree.Function("build", self._build_parameters(), tuple(building)))
        methods.append(self._call())
        if set(self.block.outputs) <= set(self.block.stated):
            methods.append(method("compute_output_spec", self.input_names, self._output_spec()))
        methods += self.state.methods(_resetting)
        return tree.Class(self.template.name, Name("layers.Layer"), tuple(methods))

    def making(self, member: Member, name: str, code: Expression) -> tree.Statement:
        if isinstance(code, tree.Call) and member.kind == PARAMETER:
            arguments = *code.arguments, tree.argument("name", name)
            code = tree.Call(SELF.attribute("add_weight"), arguments)
        elif isinstance(code, tree.Call) and member.kind == BUFFER:
            code = call("keras.Variable", code.arguments[0].value, trainable=False, name=name)
        return super().making(member, name, code)

    def _call(self) -> tree.Function:
        code = method("call", self.input_names, self.body(self._result()))
        if TRAINING not in code.walk():
            return code
        mode = tree.Parameter(TRAINING.text, default=tree.expression(False))
        return dataclasses.replace(code, parameters=(*code.parameters, mode))

    def _result(self) -> Expression:
        """A layer must give tensors, and not its own variables."""
        bare = {step.target for step in self.block.steps if step.role is Role.BARE}
        outputs = self.block.outputs
        return tree.one_or_tuple(
            [call("ops.convert_to_tensor", y) if y in bare else y for y in outputs]
        )

    def _shape(self, variable: Variable, inputs: Sequence[Expression]) -> Expression:
        """`inputs` is the code for the shape of each input."""
        shapes = dict(zip(self.block.inputs, inputs, strict=True))

        def known(node: tree.Code) -> Expression | None:
            if isinstance(node, tree.Length):
                return shapes[tree.variables_in(node)[0]][node.axis]
            return shapes[node] if isinstance(node, Variable) else None

        return self.with_attributes(tree.rewritten(self.template.shapes[variable], known))

    def _build_parameters(self) -> tuple[tree.Parameter, ...]:
        """Keras does not pass the shapes of masks."""
        found, default = [tree.Parameter("self")], None
        for name in self.input_names:
            if name == "mask" or name.endswith("_mask"):
                default = tree.NONE
            found.append(tree.Parameter(f"{name}_shape", default=default))
        return tuple(found)

    def _building(self) -> list[tree.Statement]:
        inputs = [Name(f"{name}_shape") for name in self.input_names]
        found: dict[Member, tree.Statement] = {}
        for step in self.block.steps:
            member, given = step.member, built_from(step)
            if not (member and (given or needs_no_building(member))):
                continue
            held = SELF.attribute(self.template.attributes[member])
            layer = Name("layer") if self.template.is_loop(member) else held
            # `quantize` refuses a model in which any layer is not built.
            statement: tree.Statement = tree.Assign(layer.attribute("built"), tree.Literal(True))
            if given:
                shapes = [self._shape(variable, inputs) for variable in given]
                statement = Evaluate(layer.method("build", *shapes))
            found.setdefault(
                member, statement if layer is held else tree.For(layer, held, (statement,))
            )
        return list(found.values())

    def _output_spec(self) -> list[tree.Statement]:
        inputs = [Name(name).attribute("shape") for name in self.input_names]
        specs = []
        for output in self.block.outputs:
            dtype = self.block.specs[output].dtype
            kind = SELF.attribute("compute_dtype") if dtype == "float32" else dtype
            specs.append(call("keras.KerasTensor", self._shape(output, inputs), kind))
        return [tree.Return(tree.one_or_tuple(specs))]

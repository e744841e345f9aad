"""The class of the whole model, and the functions that make it."""

import builtins
import functools
import re

from ports.codegen import tree
from ports.codegen.conditions import SizeChecks
from ports.codegen.names import Namespace, identifier
from ports.codegen.plan import Plan
from ports.codegen.source_file import HERE
from ports.codegen.table import Setting
from ports.codegen.templates import Templates
from ports.codegen.tree import NONE, SELF, Assign, Evaluate, Expression, Name, Return, call
from ports.frameworks import writing
from ports.frameworks.torch import initializers
from ports.frameworks.torch.classes import MODULE, SHAPE, TENSOR, ModuleClass
from ports.graph.core import Node, Value
from ports.graph.orders import channels_first
from ports.graph.text import has_text
from ports.ops.activation import Activation
from ports.ops.conv import Conv

DEEP_CNN = 16  # convolutions
NARROW = 16  # channels
UNNAMED_INPUT = re.compile(r"((input(_layer)?|keras_tensor)(_\d+)?)?")
# Those that its loops and checks of sizes may use.
BUILTINS_OF_A_CALL = ("ValueError", "enumerate", "len", "max", "min", "range", "reversed", "zip")
LOSSES = {"softmax": "`CrossEntropyLoss`", "sigmoid": "`BCEWithLogitsLoss`"}


def head_of(output: Value) -> Node | None:
    """The softmax or sigmoid that ends an output."""
    op = output.node and output.node.op
    return output.node if isinstance(op, Activation) and op.name in LOSSES else None


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not name.startswith("__")


def _is_narrow_shortcut(conv: Conv) -> bool:
    """With the channels last, PyTorch's backward pass of such a layer can corrupt its memory."""
    *window, inputs, _ = conv.kernel.array.shape
    return max(window) == 1 and max(conv.strides) > 1 and inputs < NARROW


class ModelClass(ModuleClass):
    def __init__(self, templates: Templates, plan: Plan) -> None:
        super().__init__(templates, templates.root)
        self.plan, self.graph = plan, plan.graph

    @functools.cached_property
    def input_names(self) -> list[str]:
        """Callers pass them as keywords, so one may hide a builtin that the method does not use."""
        keys = self.graph.input_keys
        names = keys or [value.name for value in self.graph.inputs]
        if not keys and len(names) == 1 and UNNAMED_INPUT.fullmatch(names[0]):
            return ["x"]
        used = {*BUILTINS_OF_A_CALL, *tree.global_names(*(s.value for s in self.template.steps))}
        namespace = Namespace(self.reserved - ({*dir(builtins)} - used))
        return [namespace.claim(n if _is_plain(n) else identifier(n, "x")) for n in names]

    def returns(self) -> Expression:
        if not self.graph.output_keys:
            return super().returns()
        return Name("dict")[Name("str"), Name("Any") if has_text(self.graph.outputs) else TENSOR]

    def code(self) -> tree.Class:
        templates, models = self.templates, self.templates.root.instances
        starts = templates.table.common_body(
            [initializers.initialize(templates, m) for m in models]
        )
        frozen = templates.table.common_body([initializers.freezing(templates, m) for m in models])
        constructor, methods = self.constructor(), list[tree.Function]()
        if {weight.array.dtype.name for weight in self.graph.weights()} == {"float64"}:
            constructor.append(Evaluate(SELF.method("double")))
        if starts:
            used = {node for statement in starts for node in statement.walk()}
            needed = [each for each in self.parameters() if Setting(each.name) in used]
            given = (Name(each.name) for each in needed)
            constructor.append(Evaluate(SELF.method("initialize", *given)))
            own = tree.Parameter("self"), *(tree.Parameter(p.name, p.annotation) for p in needed)
            about = "Keras's initial weights."
            methods.append(tree.Function("initialize", own, tuple(starts), NONE, about))
        methods = [self.initializer([*constructor, *frozen]), *methods, *self._calls()]
        methods += self.reset_methods()
        about = writing.signature(self.plan, self.input_names)
        return tree.Class(self.template.name, MODULE, tuple(methods), about)

    def functions(self) -> list[tree.Function]:
        kind, model, parameters = Name(self.template.name), Name("model"), self.parameters()
        made = call(kind, *(Name(parameter.name) for parameter in parameters))
        weights = call("load_file", HERE / "weights.safetensors")
        loading = (
            Assign(model, call("build")),
            Evaluate(model.method("load_state_dict", weights)),
            Return(model.method("eval")),
        )
        return [
            tree.Function(
                "build", tuple(parameters), (Return(made),), kind, "A new, untrained model."
            ),
            tree.Function("load", (), loading, kind, "The trained model, ready for inference."),
        ]

    def _calls(self) -> list[tree.Function]:
        """`forward`; and `logits`, where the model ends in probabilities."""
        result = writing.packed(self.block.outputs, self.graph.output_keys)
        body = [*self._size_checks(), *self._memory_format(), *self.body(result)]
        ops = [head and head.op for head in map(head_of, self.graph.outputs)]
        heads = [op if isinstance(op, Activation) else None for op in ops]
        kinds = sorted({head.name for head in heads if head})
        if not kinds:
            return [self.method("forward", body)]
        losses = " or ".join(LOSSES[kind] for kind in kinds)
        about = f"The scores before {' or '.join(kinds)}: what {losses} expects."
        return [self.method("logits", body, about), self.method("forward", self._finishing(heads))]

    def _finishing(self, heads: list[Activation | None]) -> list[tree.Statement]:
        keys, logits = self.graph.output_keys, SELF.method("logits", *map(Name, self.input_names))
        found: list[tree.Statement] = []
        scores = [logits]
        if keys or len(heads) > 1:
            found.append(Assign(Name("scores"), logits))
            scores = [Name("scores")[key] for key in keys or range(len(heads))]
        ends = zip(scores, heads, self.plan.outputs, strict=True)
        results = [head.code(score, end.order) if head else score for score, head, end in ends]
        return [*found, Return(writing.packed(results, keys))]

    def _size_checks(self) -> list[tree.Statement]:
        checks = SizeChecks(self.plan, self.input_names, SHAPE, self.reserved)
        found = checks.lengths()
        for condition, message in checks.checks():
            raising = tree.Raise(call("ValueError", message))
            found.append(tree.If(tree.operation("not", condition), (raising,)))
        return found

    def _memory_format(self) -> list[tree.Statement]:
        """For a deep CNN with flat outputs, so that the format shows nowhere outside."""
        convolutions = [node.op for node in self.graph.all_nodes() if isinstance(node.op, Conv)]
        takes_an_image = [end.order for end in self.plan.inputs] == [channels_first(4)]
        is_flat = all(output.rank <= 2 for output in self.graph.outputs)
        is_float = self.graph.inputs[0].dtype == "float32"
        if not (takes_an_image and is_flat and is_float and len(convolutions) >= DEEP_CNN):
            return []
        if any(map(_is_narrow_shortcut, convolutions)):
            return []
        x = Name(self.input_names[0])
        moved = x.method("contiguous", memory_format=Name("torch.channels_last"))
        return [Assign(x, moved, comment="quicker convolutions")]

"""The code that starts a Keras port as its source starts.

`initialize` has a rule for each kind of layer, or for each name of a weight, which holds at any
width and depth. A layer that starts otherwise has an initializer among its arguments, and the
rule passes it by.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.program import PARAMETER, Block, Member, Tensor
from ports.codegen.table import Setting
from ports.codegen.tree import Expression, Literal, Name, call, operation
from ports.frameworks.keras import distributions
from ports.frameworks.keras.distributions import LAYER, WEIGHT, Start
from ports.graph.core import Note
from ports.report.causes import Cause

MODEL = Name("model")
FUNCTION = "initialize"
ABOUT = "Draw the weights as the PyTorch model does."
ABOUT_WITH_EXCEPTIONS = "Draw the weights as PyTorch did, unless a layer was given an initializer."
DIFFERS = "Keras has no initializer for how it is drawn, so `build()` starts it otherwise."
FIX = "None is needed for `load()`. To train from scratch, draw it in model.py."
CLASSES = {
    "glorot_uniform": "GlorotUniform",
    "uniform": "RandomUniform",
    "zeros": "Zeros",
    "ones": "Ones",
}


@dataclass(frozen=True)
class Slot:
    """One of the weights that a kind of layer has."""

    path: str
    default: str = ""  # the name of Keras's initializer for it
    argument: str = ""  # that takes another


BIAS = Slot("bias", "zeros", "bias_initializer")
RULED_NAMES = "kernel", "bias", "embeddings"  # of weights that a rule may find by name alone
PROJECTIONS = "query_dense", "key_dense", "value_dense", "output_dense"


@dataclass(frozen=True)
class Use:
    member: Member
    start: Start


def add_arguments(members: Iterable[Member]) -> list[Note]:
    """Give an initializer to each bare parameter, and to each layer that its rule does not suit."""
    members, differing = list(members), []
    for member in members:
        if member.kind == PARAMETER:
            start = distributions.start_of(member.tensors[""], PARAMETER, "")
            initializer = start.argument or start.nearest_argument
            member.arguments.insert(1, tree.argument("initializer", initializer))
            if not (start.argument and start.is_exact):
                differing.append(member)
    for (_, slot), uses in _uses(members).items():
        rule = _rule(slot, uses)
        for use in uses:
            is_exception = _statements(slot, use.start) != rule
            if is_exception and slot.argument:
                initializer = _told_apart(use.start.argument or use.start.nearest_argument, slot)
                use.member.arguments.append(tree.argument(slot.argument, initializer))
            if not use.start.is_exact or (is_exception and not _can_be_argument(slot, use)):
                differing.append(use.member)
    return [Note(Cause.INITIALIZER, member.source, DIFFERS, FIX) for member in differing]


def function(body: list[tree.Statement]) -> tree.Function | None:
    """`initialize`, which takes any of the model's settings that its rules have come to use."""
    if not body:
        return None
    nodes = [node for statement in body for node in statement.walk()]
    settings = dict.fromkeys(node.text for node in nodes if isinstance(node, Setting))
    parameters = [tree.Parameter(MODEL.text, Name("keras.Model"))]
    parameters += (tree.Parameter(name, Name("float")) for name in settings)
    has_exceptions = any(
        isinstance(node, tree.Attribute) and node.name.endswith("_initializer") for node in nodes
    )
    about = ABOUT_WITH_EXCEPTIONS if has_exceptions else ABOUT
    return tree.Function(FUNCTION, tuple(parameters), tuple(body), tree.NONE, about)


def rules(model: Block) -> list[tree.Statement]:
    """The body of `initialize`. It is empty where Keras's defaults are the source's."""
    members = list(dict.fromkeys(model.walk()))
    uses = _uses(members)
    kinds_by_body: dict[tree.Body, list[str]] = {}
    for kind in sorted({kind for kind, _ in uses}):
        own = {slot: each for (other, slot), each in uses.items() if other == kind}
        count = sum(_kind(member) == kind for member in members)
        if body := _body(own, count):
            kinds_by_body.setdefault(body, []).append(kind)
    if not kinds_by_body:
        return []

    cases = []
    for body, kinds in kinds_by_body.items():
        classes = tree.one_or_tuple([Name(f"layers.{kind}") for kind in kinds])
        cases.append(tree.guarded(call("isinstance", LAYER, classes), body))
    is_nested = any(
        member.kind == "layers.Bidirectional" or (isinstance(member, Block) and member.is_class)
        for member in members
        if member is not model
    )
    if is_nested and (by_name := _rules_by_name(members)):
        return [tree.For(WEIGHT, MODEL.attribute("weights"), by_name)]
    layers = call("layers_in", MODEL) if is_nested else MODEL.attribute("layers")
    return [tree.For(LAYER, layers, tuple(cases))]


def _rules_by_name(members: list[Member]) -> tree.Body:
    """Where a weight's name settles how it starts, the port need not find the inner layers."""
    if not all(map(_has_telling_names, members)):
        return ()
    found: dict[str, set[tree.Body]] = {}
    for (_, slot), uses in _uses(members).items():
        found.setdefault(slot.path, set()).update(_statements(slot, use.start) for use in uses)
    if any(len(starts) > 1 for starts in found.values()):
        return ()
    return _cases_by_name({name: start for name, (start,) in found.items() if start})


def _has_telling_names(member: Member) -> bool:
    """Whether a rule by name would take none of its weights for another's."""
    if member.is_bare:
        return not any(name in member.name.lower() for name in RULED_NAMES)
    if member.tensors and not _kind(member):
        return False
    return all(tensor.initializers and "." not in slot.path for slot, tensor in _slots(member))


def _cases_by_name(starts: dict[str, tree.Body]) -> tree.Body:
    """Nothing if a start needs more of its layer than the shape of the kernel."""
    name_of_weight, kernel_shape = WEIGHT.attribute("name"), LAYER.attribute("kernel.shape")
    sizes, _ = _sizes_and_rest(starts.get("kernel", ()))
    cases = []
    if sizes:
        own_sizes: tree.Body = tuple(
            tree.rewritten(line, lambda code: distributions.SHAPE if code == kernel_shape else None)
            for line in sizes
        )
        if _sizes_and_rest(starts.get("bias", ()))[0]:
            own_sizes = tree.Comment("This holds for the bias too, which comes next."), *own_sizes
        cases.append(tree.If(operation("==", name_of_weight, "kernel"), own_sizes))
    names_by_body: dict[tree.Body, list[str]] = {}
    for name, start in sorted(starts.items(), reverse=True):
        needed, body = _sizes_and_rest(start)
        # A bias comes right after its kernel, so the kernel's sizes still hold.
        if name not in RULED_NAMES or (needed and (needed != sizes or name == "embeddings")):
            return ()
        names_by_body.setdefault(body, []).append(name)
    for body, names in names_by_body.items():
        test = operation("in", name_of_weight, tuple(names))
        if len(names) == 1:
            test = operation("==", name_of_weight, names[0])
        if cases and cases[-1].condition == test:
            body = cases.pop().body + body
        cases.append(tree.If(test, body))
    return () if LAYER.text in tree.global_names(*cases) else tuple(cases)


def _sizes_and_rest(start: tree.Body) -> tuple[tree.Body, tree.Body]:
    sizes = tuple(line for line in start if isinstance(line, tree.Assign))
    return sizes, start[len(sizes) :]


def _kind(member: Member) -> str:
    """The class of the layer that holds its weights."""
    if member.kind == "layers.Bidirectional":
        inner = member.arguments[0].value
        assert isinstance(inner, tree.Call) and isinstance(inner.function, Name)
        return inner.function.text.removeprefix("layers.")
    if member.kind == "layers.ReversibleEmbedding":
        return "Embedding"  # its base class
    return member.kind.removeprefix("layers.") if member.kind.startswith("layers.") else ""


def _slots(member: Member) -> Iterator[tuple[Slot, Tensor]]:
    kind, tensors = _kind(member), list(member.tensors.values())
    if kind in distributions.RECURRENT:
        slots = [Slot("cell.kernel", "glorot_uniform"), Slot("cell.recurrent_kernel", "orthogonal")]
        directions = 2 if member.kind == "layers.Bidirectional" else 1
        if len(tensors) == 3 * directions:
            slots.append(Slot("cell.bias", "" if kind == "LSTM" else "zeros"))  # its forget gate
        yield from zip(slots * directions, tensors, strict=True)
    elif kind == "MultiHeadAttention":
        defaults = {"kernel": "", "bias": "zeros"} if len(tensors) == 8 else {"kernel": ""}
        slots = [Slot(f"{p}.{name}", defaults[name]) for p in PROJECTIONS for name in defaults]
        yield from zip(slots, tensors, strict=True)
    elif kind == "RMSNormalization":
        yield from ((Slot("scale", "ones"), tensor) for tensor in tensors)
    elif kind:
        kernel = "depthwise" if kind.startswith("Depthwise") else "kernel"
        by_name = {
            "kernel": Slot("kernel", "glorot_uniform", f"{kernel}_initializer"),
            "embeddings": Slot("embeddings", "uniform", "embeddings_initializer"),
            "gamma": Slot("gamma", "ones", "gamma_initializer"),
            "beta": Slot("beta", "zeros", "beta_initializer"),
            "alpha": Slot("alpha", "zeros", "alpha_initializer"),
            "bias": BIAS,
        }
        yield from ((by_name[n], tensor) for n, tensor in member.tensors.items() if n in by_name)


def _uses(members: Iterable[Member]) -> dict[tuple[str, Slot], list[Use]]:
    found: dict[tuple[str, Slot], list[Use]] = {}
    for member in members:
        for slot, tensor in _slots(member):
            if tensor.initializers:
                kernel = next(iter(member.tensors.values())).array.shape
                start = distributions.start_of(tensor, _kind(member), slot.path, kernel)
                found.setdefault((_kind(member), slot), []).append(Use(member, start))
    return found


def _statements(slot: Slot, start: Start) -> tree.Body:
    return () if start.argument == Literal(slot.default) else start.statements


def _can_be_argument(slot: Slot, use: Use) -> bool:
    """An embedding's default is a `RandomUniform`, so a rule would not pass another one by."""
    argument = use.start.argument
    is_uniform = isinstance(argument, tree.Call) and argument.function == distributions.UNIFORM
    return bool(slot.argument and argument) and not (slot.default == "uniform" and is_uniform)


def _rule(slot: Slot, uses: list[Use]) -> tree.Body:
    """The commonest start, among those that only a rule can give if there are any."""
    uses = [use for use in uses if not _can_be_argument(slot, use)] or uses
    # The blocks of a stack count once, so that the rule is the same at any depth.
    places = dict.fromkeys(
        (re.sub(r"\d+\.", "", use.member.source), _statements(slot, use.start))
        for use in sorted(uses, key=lambda use: use.member.source)
    )
    counts = Counter(statements for _, statements in places)
    return max(counts, key=lambda statements: (counts[statements], not statements))


def _told_apart(initializer: Expression, slot: Slot) -> Expression:
    """In a form whose class is not that of Keras's default, which is how a rule knows it."""
    if initializer == Literal(slot.default) == Literal("glorot_uniform"):
        return call("keras.initializers.VarianceScaling", 1.0, "fan_avg", "uniform")
    if initializer == Literal(slot.default) and slot.default in ("zeros", "ones"):
        return call("keras.initializers.Constant", float(slot.default == "ones"))
    return initializer


def _body(slots: dict[Slot, list[Use]], layer_count: int) -> tree.Body:
    """The rules for one kind of layer. Weights that start alike share a loop."""
    rules = {slot: _rule(slot, uses) for slot, uses in slots.items()}
    conditions = {slot: _conditions(slot, uses, layer_count) for slot, uses in slots.items()}
    has_exceptions = any(_has_exceptions(slot, uses) for slot, uses in slots.items())
    has_statistics = any(slot.path in ("gamma", "beta") for slot in slots)
    first, *others = rules.values()
    if first and {*others} == {first} and not (has_exceptions or has_statistics):
        return _for_each(first, LAYER.attribute("weights"))

    groups: dict[tuple[tree.Body, tuple[Expression, ...]], list[Expression]] = {}
    for slot, rule in rules.items():
        if rule:
            groups.setdefault((rule, conditions[slot]), []).append(LAYER.attribute(slot.path))
    body: list[tree.Statement] = []
    latest: tree.Body = ()
    for (rule, tests), weights in groups.items():
        if len(weights) > 1:
            statements = _for_each(rule, tree.Tuple(tuple(weights)))
        else:
            statements = tuple(tree.substituted(line, {WEIGHT: weights[0]}) for line in rule)
        sizes, statements = _sizes_and_rest(statements)
        if sizes and sizes != latest:
            body += sizes
            latest = sizes
        if tests:
            test = tests[0] if len(tests) == 1 else operation("and", *tests)
            statements = (tree.If(test, statements),)
        body += statements
    return tuple(body)


def _has_exceptions(slot: Slot, uses: list[Use]) -> bool:
    return bool(slot.argument) and len({_statements(slot, use.start) for use in uses}) > 1


def _conditions(slot: Slot, uses: list[Use], layer_count: int) -> tuple[Expression, ...]:
    tests: list[Expression] = []
    if len({use.member for use in uses}) < layer_count:
        tests.append(operation("is not", LAYER.attribute(slot.path), None))
    if _has_exceptions(slot, uses):
        default = Name(f"keras.initializers.{CLASSES[slot.default]}")
        tests.append(call("isinstance", LAYER.attribute(slot.argument), default))
    return tuple(tests)


def _for_each(rule: tree.Body, weights: Expression) -> tree.Body:
    sizes, rest = _sizes_and_rest(rule)
    return *sizes, tree.For(WEIGHT, weights, rest)

"""The code that starts a port as its source starts: initial weights, and what is frozen."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.program import MEMBER, PARAMETER, Block, Member, Tensor, joined
from ports.codegen.templates import Templates
from ports.codegen.tree import (
    SELF,
    Evaluate,
    Expression,
    For,
    If,
    Name,
    call,
    guarded,
    omit_if_default,
    operation,
    substituted,
)
from ports.graph.core import Initializer

CUT_AT_TWO = 0.87962566  # the deviation of a unit normal that is cut at two
# What PyTorch's modules do already.
OWN_DEFAULTS = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}

MODULE = Name("module")
MIN_LOOPED = 3  # tensors that start alike

Start = tuple[Expression, ...]  # the calls that fill a tensor, with MEMBER for it
Starts = dict[str, Start]  # for each tensor of a module


@dataclass(frozen=True)
class Rule:
    """How a tensor starts in most modules of a kind."""

    tensor: str
    start: Start


def _by_fan(scale: float, mode: str, form: str) -> Expression:
    """PyTorch's own function, where it has one."""
    if form == "truncated_normal":
        return call("variance_scaling_", MEMBER, scale=scale, mode=mode)
    distribution = "uniform" if form == "uniform" else "normal"
    gain = operation("**", scale, 0.5)
    if mode == "fan_avg":
        option = omit_if_default(None if scale == 1 else gain, None)
        return call(f"nn.init.xavier_{distribution}_", MEMBER, gain=option)
    filling = call(
        f"nn.init.kaiming_{distribution}_",
        MEMBER,
        mode=omit_if_default(mode, "fan_in"),
        nonlinearity="relu" if scale == 2 else "linear",
    )
    return filling if scale in (1, 2) else filling.attribute("data").method("mul_", gain)


def _variance(shape: tuple[int, ...], scale: float, mode: str, form: str, fan: float) -> Expression:
    """By name where PyTorch's view of the fans gives Keras's variance, and else in numbers."""
    if len(shape) > 1:
        window = math.prod(shape[2:])
        fan_in, fan_out = shape[1] * window, shape[0] * window
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        if name := next((name for name in (mode, *fans) if fans[name] == fan), None):
            return _by_fan(round(scale, 7), name, form)
    std = math.sqrt(scale / fan)
    if form == "uniform":
        return _filling(Initializer("uniform", (-std * 3**0.5, std * 3**0.5)), shape)
    if form == "truncated_normal":
        return _filling(Initializer(form, (0.0, std / CUT_AT_TWO)), shape)
    return _filling(Initializer("normal", (0.0, std)), shape)


def _filling(initializer: Initializer, shape: tuple[int, ...]) -> Expression:
    if initializer.kind == "variance":
        return _variance(shape, *initializer.arguments)
    if initializer.kind == "fourier":
        side, window, periodic, norm = initializer.arguments
        return call("fourier_basis_", MEMBER, side, window, periodic=periodic, norm=norm)
    numbers = [float(f"{number:.7g}") for number in initializer.arguments]
    match initializer.kind, numbers:
        case "constant", [0 | 1 as value]:
            return call("nn.init.ones_" if value else "nn.init.zeros_", MEMBER)
        case "truncated_normal", [mean, std]:
            ends = (float(f"{mean + side * std:.7g}") for side in (-2, 2))
            return call("nn.init.trunc_normal_", MEMBER, mean, std, *ends)
        case "orthogonal", [gain, longer_side]:
            # Where PyTorch sees another matrix in the tensor, this keeps the variance.
            gain = round(gain * math.sqrt(max(shape[0], math.prod(shape[1:])) / longer_side), 5)
            return call("nn.init.orthogonal_", MEMBER, gain=omit_if_default(gain, 1.0))
        case "identity", [gain]:
            eye = call("nn.init.eye_", MEMBER)
            return eye if gain == 1 else eye.attribute("data").method("mul_", gain)
        case "forget_gate", _:
            return call("nn.init.ones_", MEMBER.method("chunk", 4)[1])
    return call(f"nn.init.{initializer.kind}_", MEMBER, *numbers)


def _start(member: Member, name: str, tensor: Tensor) -> Start:
    """Nothing where PyTorch's module starts it so by itself."""
    own = OWN_DEFAULTS.get(name) if "Norm" in member.kind else None
    if tensor.initializers == (
        Initializer("constant", (0.0 if member.kind == PARAMETER else own,)),
    ):
        return ()
    return tuple(_filling(initializer, tensor.array.shape) for initializer in tensor.initializers)


def _applied(start: Start, tensor: Expression) -> tree.Body:
    return tuple(Evaluate(substituted(code, {MEMBER: tensor})) for code in start)


def epilogue(member: Member) -> tree.Body:
    """A bare parameter starts where it is made, and one that Keras lacks is frozen there."""
    if member.is_bare:
        return _applied(_start(member, "", member.tensors[""]), MEMBER) if member.tensors else ()
    return tuple(
        Evaluate(
            MEMBER.attribute(name).method("requires_grad_", False), comment="Keras's layer has none"
        )
        for name, tensor in member.tensors.items()
        if not (tensor.sources or tensor.statistic)
    )


def _is_grouped(member: Member) -> bool:
    return any(a.name == "groups" and a.default and not a.is_omitted for a in member.arguments)


def _rules(modules: list[Starts]) -> tuple[Rule, ...]:
    """The commonest start of each tensor that a loop over these modules can set."""
    rules = []
    for name in dict.fromkeys(name for starts in modules for name in starts):
        counts = Counter(starts[name] for starts in modules if name in starts)
        is_in_all = counts.total() == len(modules)  # a module without a bias has it as None
        if () not in counts and (is_in_all or name == "bias"):
            rules.append(Rule(name, counts.most_common(1)[0][0]))
    return tuple(rules)


def _groups(
    alike: list[Member], starts: dict[Member, Starts]
) -> Iterator[tuple[list[Member], str]]:
    """Depthwise kernels often start otherwise, or have other fans. Each comes with its test."""
    grouped = [member for member in alike if _is_grouped(member)]
    plain = [member for member in alike if not _is_grouped(member)]
    kernels = {
        _rules([starts[member] for member in group])[:1] for group in (plain, grouped) if group
    }
    yield from ((plain, "=="), (grouped, ">")) if len(kernels) > 1 else ((alike, ""),)


def _for_modules(cases: list[If]) -> list[tree.Statement]:
    return [For(MODULE, SELF.method("modules"), tuple(cases))] if cases else []


def _is_instance(kinds: Sequence[str]) -> Expression:
    either: Expression = Name(kinds[0])
    for kind in kinds[1:]:
        either = operation("|", either, Name(kind))
    return call("isinstance", MODULE, either)


def _case(rules: tuple[Rule, ...], modules: list[Member], groups_test: str) -> If:
    kinds = list(dict.fromkeys(module.kind for module in modules))
    condition, body = _is_instance(kinds), list[tree.Statement]()
    if groups_test:
        condition = operation(
            "and", condition, operation(groups_test, MODULE.attribute("groups"), 1)
        )
    for rule in rules:
        tensor = MODULE.attribute(rule.tensor)
        filling = _applied(rule.start, tensor)
        is_in_all = all(rule.tensor in module.tensors for module in modules)
        body += filling if is_in_all else [If(operation("is not", tensor, None), filling)]
    return guarded(condition, tuple(body))


def initialize(templates: Templates, model: Block) -> list[tree.Statement]:
    """A loop for what most modules of a kind share, then the exceptions."""
    parts = {member: _modules_in(member) for member in model.walk() if not member.is_bare}
    starts = {
        module: {name: _start(module, name, tensor) for name, tensor in module.tensors.items()}
        for modules in parts.values()
        for module in modules.values()
    }
    by_kind: dict[str, list[Member]] = {}
    for module in starts:
        by_kind.setdefault(module.kind, []).append(module)
    cases: dict[tuple[tuple[Rule, ...], str], list[Member]] = {}
    for alike in by_kind.values():
        for group, groups_test in list(_groups(alike, starts)):
            if rules := _rules([starts[module] for module in group]):
                cases.setdefault((rules, groups_test), []).extend(group)
            for module, rule in itertools.product(group, rules):
                if starts[module].get(rule.tensor) == rule.start:
                    del starts[module][rule.tensor]
    left = {
        member: {
            joined(path, name): start
            for path, module in modules.items()
            for name, start in starts[module].items()
        }
        for member, modules in parts.items()
    }
    usual = [_case(rules, group, groups_test) for (rules, groups_test), group in cases.items()]
    return [*_for_modules(usual), *_exceptions(templates, model, left)]


def _modules_in(member: Member) -> dict[str, Member]:
    """By path. A tensor such as `query.weight` is that of an attention layer's own `nn.Linear`."""
    found: dict[str, Member] = {}
    for name, tensor in member.tensors.items():
        path, _, own_name = name.rpartition(".")
        found.setdefault(path, _module_at(member, path)).tensors[own_name] = tensor
    return found


def _module_at(member: Member, path: str) -> Member:
    if not path:
        return Member(member.kind, member.arguments)
    for argument in member.arguments:
        match argument:
            case tree.Argument(name, tree.Call(Name(kind), arguments)) if name == path:
                return Member(kind, list(arguments))  # one that it wraps
    return Member("nn.Linear")


def _exceptions(
    templates: Templates, model: Block, left: dict[Member, Starts]
) -> list[tree.Statement]:
    """By class where all its instances agree, which holds at any depth; and else by path."""
    by_class: dict[str, dict[str, Starts]] = {}
    for path, block in templates.walk(model):
        if isinstance(block, Block):
            children = ((name, left.get(child, {})) for name, child in templates.children(block))
            own = {
                joined(name, t): start
                for name, starts in children
                for t, start in starts.items()
                if start
            }
            by_class.setdefault(templates.of(block).name, {})[path] = own
    cases, by_start = list[If](), dict[Start, list[str]]()
    for kind, instances in by_class.items():
        first, *others = instances.values()
        if first and "" not in instances and all(other == first for other in others):
            body = (
                s for path, start in first.items() for s in _applied(start, MODULE.attribute(path))
            )
            cases.append(If(_is_instance([kind]), tuple(body)))
            continue
        for path, own in instances.items():
            for name, start in own.items():
                by_start.setdefault(start, []).append(joined(path, name))
    single = (s for start, paths in by_start.items() for s in _for_each("weight", paths, start))
    return [*_for_modules(cases), *single]


def _for_each(variable: str, paths: list[str], start: Start) -> list[tree.Statement]:
    items = tuple(map(SELF.attribute, paths))
    if len(items) < MIN_LOOPED:
        return [statement for item in items for statement in _applied(start, item)]
    return [For(Name(variable), tree.Tuple(items), _applied(start, Name(variable)))]


def freezing(templates: Templates, model: Block) -> list[tree.Statement]:
    """Freezes the largest parts that hold nothing trainable."""

    def frozen(member: Member, path: str) -> tuple[list[str], bool]:
        """The frozen parts of a member, and whether anything in it trains."""
        own = {name: t for name, t in member.tensors.items() if t.sources and not t.statistic}
        trains = any(tensor.trainable for tensor in own.values())
        parts = [joined(path, name) for name, tensor in own.items() if not tensor.trainable]
        for name, child in templates.children(member) if isinstance(member, Block) else ():
            inner, child_trains = frozen(child, joined(path, name))
            parts, trains = parts + inner, trains or child_trains
        return parts if trains or not parts else [path], trains

    return _for_each("frozen", frozen(model, "")[0], (MEMBER.method("requires_grad_", False),))

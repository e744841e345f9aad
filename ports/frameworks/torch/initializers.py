"""The code that starts a port as its source starts: initial weights, and what is frozen."""

import math
import re
from collections import Counter

from ports.codegen.program import PARAMETER, Member, Tensor, invoke, joined
from ports.codegen.tree import omit_if_default
from ports.graph.core import Initializer

CUT_AT_TWO = 0.87962566  # the deviation of a unit normal that is cut at two
# What PyTorch's modules do already.
OWN_DEFAULTS = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}

Statements = tuple[str, ...]
Starts = dict[str, Statements]  # for each tensor of a module
Rule = tuple[tuple[str, Statements, bool], ...]  # a tensor, its start, and whether it may be None


def access(path: str, root: str = "self") -> str:
    """The code for a dotted path: blocks.0.conv is self.blocks[0].conv."""
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", joined(root, path))


def _variance(shape: tuple[int, ...], scale: float, mode: str, form: str, fan: float) -> str:
    """By name where PyTorch's view of the fans gives Keras's variance, and else in numbers."""
    if len(shape) > 1:
        window = math.prod(shape[2:])
        fans = {"fan_in": shape[1] * window, "fan_out": shape[0] * window}
        fans["fan_avg"] = sum(fans.values()) / 2  # type: ignore[assignment]
        for name in (mode, *fans):
            if fans[name] == fan and (scale, name, form) == (1, "fan_avg", "uniform"):
                return "nn.init.xavier_uniform_({0})"
            if fans[name] == fan:
                distribution = omit_if_default(form, "truncated_normal")
                return invoke(
                    "variance_scaling_",
                    "{0}",
                    scale=round(scale, 7),
                    mode=name,
                    distribution=distribution,
                )
    std = math.sqrt(scale / fan)
    if form == "uniform":
        return _code(Initializer("uniform", (-std * 3**0.5, std * 3**0.5)), shape)
    if form == "truncated_normal":
        return _code(Initializer(form, (0.0, std / CUT_AT_TWO)), shape)
    return _code(Initializer("normal", (0.0, std)), shape)


def _code(initializer: Initializer, shape: tuple[int, ...]) -> str:
    """A statement, with {0} for the tensor."""
    if initializer.kind == "variance":
        return _variance(shape, *initializer.arguments)
    numbers = [float(f"{number:.6g}") for number in initializer.arguments]
    match initializer.kind, numbers:
        case "constant", [0 | 1 as value]:
            return f"nn.init.{'ones' if value else 'zeros'}_({{0}})"
        case "truncated_normal", [mean, std]:
            ends = (float(f"{mean + side * std:.6g}") for side in (-2, 2))
            return invoke("nn.init.trunc_normal_", "{0}", mean, std, *ends)
        case "orthogonal", [gain, longer_side]:
            # Where PyTorch sees another matrix in the tensor, this keeps the variance.
            gain = round(gain * math.sqrt(max(shape[0], math.prod(shape[1:])) / longer_side), 5)
            return invoke("nn.init.orthogonal_", "{0}", gain=omit_if_default(gain, 1.0))
        case "identity", [gain]:
            return "nn.init.eye_({0})" + f".data.mul_({gain})" * (gain != 1)
        case "forget_gate", _:
            return "nn.init.ones_({0}.chunk(4)[1])"
        case _:
            return invoke(f"nn.init.{initializer.kind}_", "{0}", *numbers)


def _statements(member: Member, name: str, tensor: Tensor) -> tuple[str, ...]:
    start = (
        0.0
        if member.kind == PARAMETER
        else OWN_DEFAULTS.get(name)
        if "Norm" in str(member.kind)
        else None
    )
    if tensor.initializers == (Initializer("constant", (start,)),):
        return ()
    return tuple(_code(initializer, tensor.array.shape) for initializer in tensor.initializers)


def epilogue(member: Member) -> Statements:
    """A bare parameter starts where it is made, and one that Keras lacks is frozen there."""
    if member.kind == PARAMETER:
        return _statements(member, "", member.tensors[""])
    lacking = (name for name, tensor in member.tensors.items() if not tensor.sources)
    return tuple(
        f"{{0}}.{name}.requires_grad_(False)  # Keras's layer has none" for name in lacking
    )


def _is_grouped(member: Member) -> bool:
    return any(a.name == "groups" and a.default and a.written() for a in member.arguments)


def _rule(modules: list[Starts]) -> Rule:
    """The commonest start of each tensor that a loop over these modules can set."""
    rule = []
    for name in dict.fromkeys(name for starts in modules for name in starts):
        counts = Counter(starts[name] for starts in modules if name in starts)
        optional = counts.total() < len(modules)  # a module without a bias has it as None
        if () not in counts and (name == "bias" or not optional):
            rule.append((name, counts.most_common(1)[0][0], optional))
    return tuple(rule)


def initialize(model: Member) -> list[str]:
    """A loop for what most modules of a kind share, then the exceptions."""
    members = {
        path: member for path, member in model.walk() if member.tensors and member.kind != PARAMETER
    }
    starts = {
        path: {name: _statements(member, name, tensor) for name, tensor in member.tensors.items()}
        for path, member in members.items()
    }
    by_kind: dict[str, list[str]] = {}
    for path, member in members.items():
        by_kind.setdefault(str(member.kind), []).append(path)

    tests: dict[tuple[Rule, str], list[str]] = {}
    applied: dict[str, dict[str, Statements]] = {}
    for kind, paths in by_kind.items():
        # Depthwise kernels often start otherwise, or have other fans.
        grouped = [path for path in paths if _is_grouped(members[path])]
        plain = [path for path in paths if not _is_grouped(members[path])]
        groups = [(plain, " and module.groups == 1"), (grouped, " and module.groups > 1")]
        weights = {_rule([starts[path] for path in group])[:1] for group, _ in groups if group}
        for group, condition in groups if len(weights) > 1 else [(paths, "")]:
            if rule := _rule([starts[path] for path in group]):
                tests.setdefault((rule, condition), []).append(kind)
                applied |= {
                    path: {name: statements for name, statements, _ in rule} for path in group
                }

    lines = ["for module in self.modules():"] if tests else []
    for (rule, condition), kinds in tests.items():
        lines.append(f"    if isinstance(module, {' | '.join(kinds)}){condition}:")
        for name, statements, optional in rule:
            lines += [f"        if module.{name} is not None:"] * optional
            lines += [
                "    " * (2 + optional) + code.format(f"module.{name}") for code in statements
            ]
    exceptions: dict[Statements, list[str]] = {}
    for path, tensors in starts.items():
        for name, statements in tensors.items():
            if statements and statements != applied.get(path, {}).get(name):
                exceptions.setdefault(statements, []).append(access(joined(path, name)))
    for statements, items in exceptions.items():
        lines += _for_each("weight", items, statements)
    return lines


def _for_each(variable: str, items: list[str], statements: tuple[str, ...]) -> list[str]:
    if len(items) < 3:
        return [code.format(item) for item in items for code in statements]
    return [
        f"for {variable} in ({', '.join(items)}):",
        *(f"    {code.format(variable)}" for code in statements),
    ]


def freezing(model: Member) -> list[str]:
    """Lines that freeze the largest parts that hold nothing trainable."""

    def frozen(member: Member, path: str) -> tuple[list[str], bool]:
        """The frozen parts of a member, and whether anything in it trains."""
        parts: list[str] = []
        own = {name: t for name, t in member.tensors.items() if t.sources and not t.statistic}
        trains = any(tensor.trainable for tensor in own.values())
        parts += [joined(path, name) for name, tensor in own.items() if not tensor.trainable]
        for attribute, child in zip(
            getattr(member.kind, "attributes", ()), member.children, strict=True
        ):
            inner, child_trains = frozen(child, joined(path, attribute))
            parts, trains = parts + inner, trains or child_trains
        return parts if trains or not parts else [path], trains

    parts = [access(path) for path in frozen(model, "")[0]]
    return _for_each("frozen", parts, ("{0}.requires_grad_(False)",))

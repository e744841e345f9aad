"""Which sides of its branches a written port takes, seen while it runs.

A branch is an `if` statement in a PyTorch port, and a call of `ops.cond` in a Keras port.
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any, TypeGuard

METHODS = ("forward", "logits", "call")
COND_FUNCTIONS = ("cond", "cond_on_size", "cond_with_state")


@dataclass(frozen=True, order=True)
class Side:
    module: str  # its path in the port: each instance of a class has weights of its own
    line: int
    condition: str
    outcome: bool

    @property
    def opposite(self) -> "Side":
        return replace(self, outcome=not self.outcome)


@contextmanager
def sides_taken(file: Path, classes: list[str]) -> Iterator[list[Side]]:
    """Within these classes, in the order in which they are taken."""
    watcher, earlier = Watcher(file, classes), sys.gettrace()
    sys.settrace(watcher.on_call)
    try:
        yield watcher.sides
    finally:
        sys.settrace(earlier)


@dataclass
class Watcher:
    file: Path
    classes: list[str]
    sides: list[Side] = field(default_factory=list)
    modules: list[Any] = field(default_factory=list)  # whose methods are running, outermost first
    testing: dict[FrameType, ast.If] = field(default_factory=dict)

    def __post_init__(self) -> None:
        nodes = list(ast.walk(ast.parse(self.file.read_text(encoding="utf-8"))))
        self.ifs = {line: node for node in filter(_is_branch, nodes) for line in _lines(node.test)}
        self.conds = {node.lineno: node.args[0] for node in nodes if _is_cond(node)}

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        code, caller = frame.f_code, frame.f_back
        if code.co_name in COND_FUNCTIONS and caller and self._is_generated(caller):
            condition = frame.f_locals[code.co_varnames[0]]
            self._add(caller.f_lineno, self.conds[caller.f_lineno], bool(condition))
        if not (self._is_generated(frame) and code.co_name in METHODS):
            return None
        self.modules.append(frame.f_locals["self"])
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        line, branch = frame.f_lineno, self.testing.pop(frame, None)
        if event == "line" and line in self.ifs:
            self.testing[frame] = self.ifs[line]
        if branch and self.testing.get(frame) is not branch:
            test, outcome = branch.test, event == "line" and line in _lines(branch.body[0])
            if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, outcome = test.operand, not outcome
            self._add(branch.lineno, test, outcome)
        if event == "return":
            self.modules.pop()
        return self._on_line

    def _is_generated(self, frame: FrameType) -> bool:
        owner = frame.f_code.co_qualname.partition(".")[0]
        return frame.f_globals.get("__file__") == str(self.file) and owner in self.classes

    def _add(self, line: int, condition: ast.expr, outcome: bool) -> None:
        model, module = self.modules[0], self.modules[-1]
        if hasattr(model, "named_modules"):
            path = next(path for path, part in model.named_modules() if part is module)
        else:
            path = ".".join(layer.name for layer in self.modules)
        self.sides.append(Side(path, line, ast.unparse(condition), outcome))


def _is_branch(node: ast.AST) -> TypeGuard[ast.If]:
    """Not a check of sizes, the end of a loop, or the mode, which the inputs do not choose."""
    if not isinstance(node, ast.If) or isinstance(node.body[0], ast.Raise | ast.Break):
        return False
    return ast.unparse(node.test).removeprefix("not ") not in ("self.training", "training")


def _is_cond(node: ast.AST) -> TypeGuard[ast.Call]:
    if not isinstance(node, ast.Call):
        return False
    return ast.unparse(node.func).removeprefix("ops.") in COND_FUNCTIONS


def _lines(code: ast.expr | ast.stmt) -> range:
    return range(code.lineno, (code.end_lineno or code.lineno) + 1)

"""Which sides of its `if` statements a written port takes, seen from the lines that run."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any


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
def sides_taken(file: Path, classes: list[str]) -> Iterator[set[Side]]:
    """Within these classes of a PyTorch port. The set is filled when the block ends."""
    calls: dict[FrameType, set[int]] = {}  # with the lines that ran, the outermost call first

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        calls[frame].add(frame.f_lineno)
        return on_line

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        owner, _, method = frame.f_code.co_qualname.partition(".")
        if frame.f_globals.get("__file__") != str(file) or owner not in classes:
            return None
        if method not in ("forward", "logits"):
            return None
        calls[frame] = set()
        return on_line

    found, earlier = set[Side](), sys.gettrace()
    sys.settrace(on_call)
    try:
        yield found
    finally:
        sys.settrace(earlier)
    if not calls:
        return
    model = next(iter(calls)).f_locals["self"]
    paths = {module: path for path, module in model.named_modules()}
    for branch in _branches(file):
        for frame, lines in calls.items():
            if _ran(branch.test, lines):
                module, outcome = paths[frame.f_locals["self"]], _ran(branch.body[0], lines)
                found.add(Side(module, branch.lineno, ast.unparse(branch.test), outcome))


def _branches(file: Path) -> list[ast.If]:
    """Without the checks of sizes, which only raise."""
    nodes = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
    return [n for n in nodes if isinstance(n, ast.If) and not isinstance(n.body[0], ast.Raise)]


def _ran(code: ast.expr | ast.stmt, lines: set[int]) -> bool:
    return not lines.isdisjoint(range(code.lineno, (code.end_lineno or code.lineno) + 1))

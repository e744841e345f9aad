"""Whether the loops of a written PyTorch port run their bodies, seen while it runs."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from ports.checking.coverage import Side, Watcher


@contextmanager
def turns_taken(file: Path, classes: list[str]) -> Iterator[list[Side]]:
    """A false side for each loop that is reached, and a true one too if it ends a turn."""
    watcher, earlier = TurnWatcher(file, classes), sys.gettrace()
    sys.settrace(watcher.on_call)
    try:
        yield watcher.sides
    finally:
        sys.settrace(earlier)


class TurnWatcher(Watcher):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.marks: dict[int, list[tuple[ast.For | ast.While, bool]]] = {}
        for node in ast.walk(ast.parse(self.file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.For | ast.While):
                for statement, has_turned in ((node, False), (node.body[-1], True)):
                    for line in _first_lines(statement):
                        self.marks.setdefault(line, []).append((node, has_turned))

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        for loop, has_turned in self.marks.get(frame.f_lineno, ()) if event == "line" else ():
            self._add(loop.lineno, _header(loop), has_turned)
        if event == "return":
            self.modules.pop()
        return self._on_line


def _header(loop: ast.For | ast.While) -> ast.expr:
    return loop.iter if isinstance(loop, ast.For) else loop.test


def _first_lines(statement: ast.stmt) -> range:
    """Without those of a loop's body."""
    part = _header(statement) if isinstance(statement, ast.For | ast.While) else statement
    return range(statement.lineno, (part.end_lineno or part.lineno) + 1)

"""Rules in the source's code that may act only at values that were not tried.

`min(2 * width, 512)` and `2 ** (i % 10)` look like plain formulas until they cap or wrap round. So
the source is watched as it is made and run, and an argument that feeds such a rule is not followed.
"""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

from ports.frameworks.slots import LIBRARIES

PURE_CALLS = ("int", "float", "len", "round", "abs", "min", "max")
OUR_PACKAGE = __name__.partition(".")[0]
PLUMBING = re.compile(r"huggingface_hub|transformers\.(?!models\.)")  # which defines no model

Operands = set[tuple[CodeType, float]]  # each with every number that it came to


@contextmanager
def watching_rules() -> Iterator[Operands]:
    found: Operands = set()
    in_file = functools.cache(_operands_by_line)

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        for code in in_file(frame.f_code.co_filename).get(frame.f_lineno, ()):
            with suppress(Exception):  # its variables may have no values yet
                if type(value := eval(code, frame.f_globals | frame.f_locals)) in (int, float):
                    found.add((code, value))
        return on_line

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in (*LIBRARIES, OUR_PACKAGE) or PLUMBING.match(module):
            return None
        return on_line if in_file(frame.f_code.co_filename) else None

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield found
    finally:
        sys.settrace(earlier)


def _operands_by_line(file: str) -> dict[int, list[CodeType]]:
    found: dict[int, list[CodeType]] = {}
    linecache.checkcache(file)
    with suppress(SyntaxError):
        for rule in _unless_a_check(ast.parse("".join(linecache.getlines(file)))):
            for operand in filter(_is_pure, _operands(rule)):
                code = compile(ast.Expression(operand), file, "eval")
                found.setdefault(operand.lineno, []).append(code)
    return found


def _unless_a_check(node: ast.AST) -> Iterator[ast.AST]:
    """Every node, but for those that only reject a value."""
    if isinstance(node, ast.Assert):
        return
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
        children = node.orelse
    for child in children:
        yield from _unless_a_check(child)


def _operands(node: ast.AST) -> list[ast.expr]:
    """A limit of zero or one only keeps a size positive, or tells the first turn from the rest."""
    match node:
        case ast.Call(ast.Name("max"), operands) if any(map(_is_zero_or_one, operands)):
            return []
        case ast.Call(ast.Name("min" | "max"), operands):
            return operands
        case ast.BinOp(left, ast.Mod(), right) if not isinstance(left, ast.Constant):
            return [left, right]
        case ast.Compare(left, _, others):
            limits = [each for each in (left, *others) if isinstance(each, ast.Constant)]
            return [] if all(map(_is_zero_or_one, limits)) else [left, *others]
    return []


def _is_zero_or_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value in (0, 1, None)


def _is_pure(operand: ast.expr) -> bool:
    """Whether it can be worked out once more, and nothing changes."""
    for node in ast.walk(operand):
        is_pure_call = isinstance(node, ast.Call) and ast.unparse(node.func) in PURE_CALLS
        if isinstance(node, ast.NamedExpr | ast.Yield | ast.Await | ast.Call) and not is_pure_call:
            return False
    return not isinstance(operand, ast.Constant | ast.Starred)

"""Lists that grow with a loop. Their length is the one thing that tells its turns apart.

No tracer sees what Python does with a list, so this reads the function's source. Such a list may
be appended to, asked for the item at an end, and stacked.
"""

import ast
import dis
import inspect
import math
import textwrap
from collections.abc import Iterator, Sequence
from types import FrameType

from ports.frameworks.torch.events import Event
from ports.frameworks.torch.loops.turns import JOINS, PythonLoop

ADVICE = "Only append to the list, and stack or concatenate it in the same function."
# `outputs[::-1]` and its like, which keep an item for each turn or but one.
WHOLE_SLICES = ("::-1", "1:", ":-1")

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def axis_of_join(event: Event) -> int:
    given = (
        event.args[1] if event.args[1:] else event.kwargs.get("dim", event.kwargs.get("axis", 0))
    )
    return given % len(event.results[0].shape)


def check_uses(loop: PythonLoop, frames: Sequence[FrameType], names: list[str]) -> None:
    """`frames` are those of the `for`, and of the comprehension if it is one."""
    code, is_comprehension = frames[0].f_code, frames[0] is not frames[1]
    if code.co_flags & inspect.CO_GENERATOR:
        loop.refuse("yields its turns one by one")
    if not (names or is_comprehension or _has_comprehension(frames[0])):
        return
    try:
        function = Function(frames[0])
    except (OSError, SyntaxError):
        loop.refuse("fills a list, in a function whose source cannot be read")
    line = int(loop.place.rpartition(":")[2])
    statements = list(function.loops_at(line))
    if not statements:
        loop.refuse("fills a list, in a function whose source has changed")
    for statement in statements:
        listed = list(names)
        if not isinstance(statement, ast.For) and not function.is_joined(statement):
            match function.parents[statement]:
                case ast.Assign([ast.Name(name)]) if isinstance(statement, ast.ListComp):
                    listed.append(name)
                case _:
                    loop.refuse("does not stack the items that it makes", ADVICE)
        for name in listed:
            if name not in (*code.co_varnames[code.co_argcount :], *code.co_cellvars):
                loop.refuse(f"fills {name}, which is not a list of its own", ADVICE)
            for use in function.uses(name, statement):
                if not function.is_harmless(use):
                    loop.refuse(f"uses the list {name} in line {use.lineno}", ADVICE)


def _has_comprehension(frame: FrameType) -> bool:
    """From Python 3.12 on, one has no frame of its own."""
    return any(step.opname == "LIST_APPEND" for step in dis.get_instructions(frame.f_code))


class Function:
    def __init__(self, frame: FrameType) -> None:
        lines, first = inspect.getsourcelines(frame.f_code)
        self.tree = ast.parse(textwrap.dedent("".join(lines)))
        ast.increment_lineno(self.tree, max(first, 1) - 1)
        nodes = ast.walk(self.tree)
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    def loops_at(self, line: int) -> Iterator[ast.stmt | ast.expr]:
        """Each that a frame at this line may be starting."""
        for node in self.parents:
            if isinstance(node, ast.For | Comprehension):
                header = node.iter if isinstance(node, ast.For) else node
                if node.lineno <= line <= _last_line(header):
                    yield node

    def uses(self, name: str, loop: ast.stmt | ast.expr) -> Iterator[ast.Name]:
        """From the list's making until the name is given to something else."""
        around = {self.parents[node] for node in self._from_inside(loop)}
        assignments = [
            node
            for node in self.parents
            if isinstance(node, ast.Assign) and self.parents[node] in around
            if any(_is_name(part, name) for target in node.targets for part in ast.walk(target))
            if self._is_beside(node, loop)
        ]
        start = max((_last_line(n) for n in assignments if n.lineno <= loop.lineno), default=0)
        later = (_last_line(node) for node in assignments if node.lineno > _last_line(loop))
        stop = min(later, default=math.inf)
        for node in self.parents:
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
                is_deferred = self._is_in_inner_function(node)
                if start < node.lineno <= stop or is_deferred:
                    yield node

    def _from_inside(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield node
            node = self.parents[node]

    def _is_beside(self, statement: ast.stmt, loop: ast.AST) -> bool:
        """In a block that the loop is in, and so not on the other side of an `if`."""
        parent, around = self.parents[statement], set(self._from_inside(loop))
        blocks = (getattr(parent, part, ()) for part in ("body", "orelse"))
        return any(statement in block and not around.isdisjoint(block) for block in blocks)

    def _is_in_inner_function(self, node: ast.AST) -> bool:
        kinds = (isinstance(each, ast.FunctionDef | ast.Lambda) for each in self._from_inside(node))
        return sum(kinds) > 1

    def is_harmless(self, use: ast.Name) -> bool:
        match self.parents[use]:
            case ast.Attribute(_, "append" | "reverse"):
                return True
            case ast.Attribute(_, "insert") as method:
                return ast.unparse(self.parents[method]).startswith(f"{use.id}.insert(0,")
            case ast.Subscript(_, index) if ast.unparse(index) in ("0", "-1"):
                return True
            case ast.If(test) | ast.IfExp(test) | ast.UnaryOp(ast.Not(), test) if test is use:
                return True
        return self.is_joined(use)

    def is_joined(self, items: ast.AST) -> bool:
        match parent := self.parents[items]:
            case ast.Call(ast.Attribute(_, name) | ast.Name(name), [first, *_]) if first is items:
                if name in ("list", "tuple", "reversed") and not isinstance(
                    items, ast.GeneratorExp
                ):
                    return self.is_joined(parent)
                return name in (*JOINS, "sum")
            case ast.Subscript(owner, index) if owner is items:
                return ast.unparse(index) in WHOLE_SLICES and self.is_joined(parent)
            case ast.BinOp(op=ast.Add()) | ast.Starred():
                return self.is_joined(parent)
            case ast.List() | ast.Tuple() if isinstance(items, ast.Starred):
                return self.is_joined(parent)
        return False


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)


def _last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno

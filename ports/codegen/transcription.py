"""A plain Python function of numbers, such as a schedule of epochs, read into the code tree.

Its branches and loops stay as they were written. What it takes from around it is written out.
"""

import ast
import builtins
import functools
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ports.codegen import printer, tree
from ports.codegen.names import Namespace, identifier
from ports.codegen.tree import Expression, Name, Statement
from ports.graph.training import UnportableError

OPERATORS = {
    kind: text
    for table in (printer.UNARY, printer.BINARY, printer.COMPARISONS, printer.BOOLEAN)
    for text, kind in table.items()
}
BUILTINS = (abs, enumerate, float, int, len, max, min, pow, range, round, sorted, sum, zip)
# Of NumPy, Keras or TensorFlow, which agree on them.
NUMERIC = (
    "abs", "absolute", "ceil", "clip", "cos", "exp", "floor", "interp", "log", "log10", "log2",
    "maximum", "minimum", "mod", "pow", "power", "sin", "sqrt", "tanh",
)  # fmt: skip
METHODS = ("get", "items", "keys", "values")
NOT_CONSTANT = object()


def transcribed(
    function: Callable[..., Any], fallback: str, count: int, taken: Collection[str]
) -> list[tree.Function]:
    """The function, with `count` parameters, after those that it calls.

    It is called `fallback` if it has no name. Raises `UnportableError`.
    """
    done: dict[object, tree.Function | None] = {}
    Transcriber(function, Namespace({*taken, "math", "np"}), done).function(fallback, count)
    return [code for code in reversed(done.values()) if code]


class Transcriber:
    def __init__(
        self, given: Any, names: Namespace, done: dict[object, tree.Function | None]
    ) -> None:
        """`done` has the functions so far, and None for one that is being read."""
        self.given, self.names, self.done = given, names, done
        self.fixed: dict[str, Any] = {}  # arguments that no caller passes
        positional: tuple[Any, ...] = ()
        if isinstance(given, functools.partial):
            given, positional, self.fixed = given.func, given.args, dict(given.keywords)
        if not inspect.isroutine(given):
            given = given.__call__
        if inspect.ismethod(given):
            given, positional = given.__func__, (given.__self__, *positional)
        self.node, self.parameters = _source_of(given), inspect.signature(given).parameters
        self.fixed |= dict(zip(self.parameters, positional, strict=False))
        cells = (cell.cell_contents for cell in given.__closure__ or ())
        closure = dict(zip(given.__code__.co_freevars, cells, strict=True))
        self.constants = vars(builtins) | given.__globals__ | closure
        names_here = (node for node in ast.walk(self.node) if isinstance(node, ast.Name))
        self.assigned = {node.id for node in names_here if isinstance(node.ctx, ast.Store)}
        for name in (*self.assigned, *self.parameters):
            self.constants.pop(name, None)

    def function(self, fallback: str, count: int) -> Name:
        self.done[self.given] = None
        name = self.names.claim(identifier(getattr(self.node, "name", fallback), fallback))
        free = [each for each in self.parameters.values() if each.name not in self.fixed]
        if any(each.default is each.empty for each in free[count:]) or self.node.args.vararg:
            raise UnportableError(f"{name} takes other arguments than it is given")
        self.fixed |= {each.name: each.default for each in free[count:]}
        self.constants |= {key: x for key, x in self.fixed.items() if key not in self.assigned}
        starts = [key for key in self.fixed if key in self.assigned]
        body: tree.Body = tuple(tree.Assign(Name(key), _data(self.fixed[key])) for key in starts)
        if isinstance(self.node, ast.Lambda):
            body += (tree.Return(self.expression(self.node.body)),)
        else:
            body += self.body(self.node.body)
        parameters = [each.name for each in free[:count]] + ["*_"] * (len(free) < count)
        self.done[self.given] = tree.Function(name, tuple(map(tree.Parameter, parameters)), body)
        return Name(name)

    def body(self, nodes: list[ast.stmt]) -> tree.Body:
        statements = tuple(filter(None, map(self.statement, nodes)))
        return statements or (tree.Evaluate(Name("...")),) * bool(nodes)

    def statement(self, node: ast.stmt) -> Statement | None:
        code = self.expression
        match node:
            case ast.Pass() | ast.Expr(ast.Constant() | ast.Call(ast.Name("print"))):
                return None
            case ast.Return(ast.expr() as value):
                return tree.Return(code(value))
            case ast.Assign([ast.Name() | ast.Tuple() as target], value):
                return tree.Assign(code(target), code(value))
            case ast.AugAssign(ast.Name() as target, op, value) if type(op) in OPERATORS:
                return tree.Assign(code(target), code(value), OPERATORS[type(op)])
            case ast.If(test, body, otherwise):
                return tree.If(code(test), self.body(body), self.body(otherwise))
            case ast.For(target, iterable, body, []):
                return tree.For(code(target), code(iterable), self.body(body))
            case ast.Break():
                return tree.Break()
        raise _unread(node)

    def expression(self, node: ast.expr) -> Expression:
        code = self.expression
        if (value := self.constant(node)) is not NOT_CONSTANT:
            return _data(value, ast.unparse(node))
        match node:
            case ast.Name(name) if name in self.assigned or name in self.parameters:
                return Name(name)
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return tree.operation(OPERATORS[type(op)], code(operand))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return tree.operation(OPERATORS[type(op)], code(left), code(right))
            case ast.BoolOp(op, values):
                return tree.operation(OPERATORS[type(op)], *map(code, values))
            case ast.Compare(left, ops, others):
                links = zip(ops, [left, *others], others, strict=False)
                tests = [
                    tree.operation(OPERATORS[type(op)], code(a), code(b)) for op, a, b in links
                ]
                return tree.operation("and", *tests) if tests[1:] else tests[0]
            case ast.IfExp(test, chosen, otherwise):
                return tree.Conditional(code(chosen), code(test), code(otherwise))
            case ast.Tuple(items):
                return tree.Tuple(tuple(map(code, items)))
            case ast.List(items):
                return tree.List(tuple(map(code, items)))
            case ast.Dict(keys, values) if all(keys):
                return tree.Dict(tuple(map(code, filter(None, keys))), tuple(map(code, values)))
            case ast.Subscript(owner, index):
                return code(owner)[code(index)]
            case ast.GeneratorExp(item, [ast.comprehension(target, iterable, [] | [_] as tests)]):
                kept = code(tests[0]) if tests else None
                return tree.Comprehension(code(item), code(target), code(iterable), False, kept)
            case ast.Call(ast.Attribute(tensor, "numpy"), [], []):
                return code(tensor)
            case ast.Call(ast.Attribute(owner, method), arguments, []) if method in METHODS:
                return code(owner).method(method, *map(code, arguments))
            case ast.Call(function, arguments, []):
                return tree.call(self.callee(function, len(arguments)), *map(code, arguments))
        raise _unread(node)

    def constant(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.constants.get(name, NOT_CONSTANT)
            case ast.Attribute(owner, name) if (found := self.constant(owner)) is not NOT_CONSTANT:
                return getattr(found, name, NOT_CONSTANT)
        return NOT_CONSTANT

    def callee(self, node: ast.expr, count: int) -> Name:
        function = self.constant(node)
        name = getattr(function, "__name__", "")
        package = str(getattr(function, "__module__", "numpy")).partition(".")[0]
        if function in BUILTINS:
            return Name(name)
        if function is getattr(math, name, None):
            return Name(f"math.{name}")
        if package in ("numpy", "keras", "tf_keras", "tensorflow"):
            if name in NUMERIC:
                return Name(f"np.{name}")
        elif function not in self.done and inspect.isroutine(function):
            return Transcriber(function, self.names, self.done).function("function", count)
        elif (code := self.done.get(function)) and len(code.parameters) == count:
            return Name(code.name)
        raise _unread(node)


def _source_of(function: Any) -> ast.FunctionDef | ast.Lambda:
    try:
        lines, _ = inspect.findsource(function)
        nodes = ast.walk(ast.parse("".join(lines)))
    except (OSError, TypeError, SyntaxError):
        nodes = iter(())
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            code, names = function.__code__, [each.arg for each in node.args.args]
            if (node.lineno, *names) == (
                code.co_firstlineno,
                *code.co_varnames[: code.co_argcount],
            ):
                return node
    raise UnportableError(f"the source of {function.__name__} cannot be read")


def _data(value: Any, text: str = "an argument") -> Expression:
    if value is math.pi or value is np.pi:
        return Name("math.pi")
    try:
        return tree.expression(value)
    except TypeError:
        raise UnportableError(f"it reads {text}, which is not plain data") from None


def _unread(node: ast.AST) -> UnportableError:
    return UnportableError(f"`{ast.unparse(node).splitlines()[0]}` is more than arithmetic")

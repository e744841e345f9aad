"""The one place where the code tree becomes text. Python's `ast` sets the parentheses."""

import ast
from typing import Any

from ports.codegen import tree

UNARY = {"-": ast.USub, "~": ast.Invert, "not": ast.Not}
BINARY = {
    "+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod,
    "**": ast.Pow, "@": ast.MatMult, "&": ast.BitAnd, "|": ast.BitOr,
}  # fmt: skip
COMPARISONS = {
    "==": ast.Eq, "!=": ast.NotEq, "<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE,
    "is": ast.Is, "is not": ast.IsNot, "in": ast.In, "not in": ast.NotIn,
}  # fmt: skip
BOOLEAN = {"and": ast.And, "or": ast.Or}


def printed(code: tree.Expression | tree.Statement) -> str:
    node = _statement(code) if isinstance(code, tree.Statement) else _expression(code)
    return ast.unparse(ast.fix_missing_locations(node))


def _expression(code: tree.Expression | None) -> Any:
    match code:
        case None:
            return None
        case tree.Name(text):
            return ast.Name(text)
        case tree.Variable(hint):  # only in messages, and to measure a line
            return ast.Name(hint or "x")
        case tree.Literal(int() | float() as number) if str(number).startswith("-"):
            return ast.UnaryOp(ast.USub(), _expression(tree.Literal(-number)))
        case tree.Literal(float(number)) if number >= 1e6 and float(f"{number:.0e}") == number:
            return ast.Name(f"{number:.0e}".replace("e+0", "e"))  # 1e9
        case tree.Literal(value):
            return ast.Constant(value)
        case tree.Attribute(owner, name):
            return ast.Attribute(_expression(owner), name)
        case tree.Subscript(owner, index):
            return ast.Subscript(_expression(owner), _expression(index))
        case tree.Length(shape, axis):
            return _expression(shape[axis])
        case tree.Slice(start, stop, step):
            return ast.Slice(*map(_expression, (start, stop, step)))
        case tree.Operation(operator, operands):
            return _operation(operator, [*map(_expression, operands)])
        case tree.Call(function, arguments):
            return _call(function, [item for item in arguments if not item.is_omitted])
        case tree.Tuple(items):
            return ast.Tuple([*map(_expression, items)])
        case tree.List(items):
            return ast.List([*map(_expression, items)])
        case tree.Dict(keys, values):
            return ast.Dict([*map(_expression, keys)], [*map(_expression, values)])
        case tree.Starred(value):
            return ast.Starred(_expression(value))
        case tree.Comprehension(item, target, iterable, is_list, condition):
            loop = _loop(target, iterable, condition)
            return (ast.ListComp if is_list else ast.GeneratorExp)(_expression(item), [loop])
        case tree.DictComprehension(key, value, target, iterable, condition):
            loop = _loop(target, iterable, condition)
            return ast.DictComp(_expression(key), _expression(value), [loop])
        case tree.Conditional(chosen, condition, otherwise):
            return ast.IfExp(*map(_expression, (condition, chosen, otherwise)))
        case tree.Choice(condition):  # only in messages, and to measure a line
            return _expression(tree.Conditional(tree.Name("..."), condition, tree.Name("...")))
        case tree.LocalFunction(name):  # likewise
            return ast.Name(name)
        case tree.Iteration(starts):  # likewise
            return _expression(tree.call("loop", *starts))
        case tree.Lambda(parameters, result):
            return ast.Lambda(_parameters(parameters), _expression(result))
        case tree.FormattedString(parts):
            return ast.JoinedStr([*map(_formatted, parts)])
    raise TypeError(f"{type(code).__name__} has no text.")


def _loop(
    target: tree.Expression, iterable: tree.Expression, condition: tree.Expression | None
) -> ast.comprehension:
    conditions = [_expression(condition)] if condition else []
    return ast.comprehension(_expression(target), _expression(iterable), conditions, 0)


def _operation(operator: str, operands: list[ast.expr]) -> ast.expr:
    if len(operands) == 1:
        return ast.UnaryOp(UNARY[operator](), operands[0])
    if operator in BOOLEAN:
        return ast.BoolOp(BOOLEAN[operator](), operands)
    left, right = operands
    if operator in COMPARISONS:
        return ast.Compare(left, [COMPARISONS[operator]()], [right])
    return ast.BinOp(left, BINARY[operator](), right)


def _call(function: tree.Expression, arguments: list[tree.Argument]) -> ast.Call:
    match arguments:
        case [tree.Argument(_, tree.Comprehension(is_list=False) as generator, True)]:
            return ast.Call(_expression(function), [_without_parentheses(generator)], [])
    positional, keywords = [], []
    for item in arguments:
        if item.positional:
            positional.append(_expression(item.value))
        elif isinstance(item.value, tree.Starred):
            keywords.append(ast.keyword(None, _expression(item.value.value)))
        else:
            keywords.append(ast.keyword(item.name, _expression(item.value)))
    return ast.Call(_expression(function), positional, keywords)


def _without_parentheses(code: tree.Comprehension | tree.Tuple) -> ast.expr:
    """`ast` puts them around a generator or a tuple even where nobody would write them."""
    return ast.Name(printed(code)[1:-1])


def _value(code: tree.Expression) -> ast.expr:
    """What is assigned or returned."""
    if isinstance(code, tree.Tuple) and len(code.items) > 1:
        return _without_parentheses(code)
    return _expression(code)


def _formatted(part: tree.Expression) -> ast.expr:
    if isinstance(part, tree.Literal) and isinstance(part.value, str):
        return ast.Constant(part.value)
    return ast.FormattedValue(_expression(part), -1)


def _statement(code: tree.Statement) -> ast.stmt:
    node = _without_comment(code)
    if not code.comment:
        return node
    # `ast` has no comments, but prints a name as it is.
    line = ast.unparse(ast.fix_missing_locations(node))
    return ast.Expr(ast.Name(f"{line}  # {code.comment}"))


def _without_comment(code: tree.Statement) -> ast.stmt:
    match code:
        case tree.Comment(text):
            return ast.Expr(ast.Name(f"# {' '.join(text.split())}"))  # a line break would end it
        case tree.Assign(target, value, ""):
            return ast.Assign([_expression(target)], _value(value))
        case tree.Assign(target, value, operator):
            return ast.AugAssign(_expression(target), BINARY[operator](), _expression(value))
        case tree.Evaluate(value):
            return ast.Expr(_expression(value))
        case tree.Return(value):
            return ast.Return(_value(value))
        case tree.Raise(error):
            return ast.Raise(_expression(error))
        case tree.For(target, iterable, body):
            return ast.For(_expression(target), _expression(iterable), _body(body), [])
        case tree.While(condition, body):
            return ast.While(_expression(condition), _body(body), [])
        case tree.Break():
            return ast.Break()
        case tree.If(condition, body, otherwise):
            return ast.If(_expression(condition), _body(body), _body(otherwise))
        case tree.With(context, body, name):
            item = ast.withitem(_expression(context), _expression(name) if name else None)
            return ast.With([item], _body(body))
        case tree.Function(name, parameters, body, returns, docstring, decorators):
            return ast.FunctionDef(
                name,
                _parameters(parameters),
                _body(body, docstring),
                [*map(_expression, decorators)],
                _expression(returns),
            )
        case tree.Class(name, base, body, docstring, decorators):
            inside = _body(body, docstring)
            return ast.ClassDef(
                name, [_expression(base)], [], inside, [*map(_expression, decorators)]
            )
    raise TypeError(f"{type(code).__name__} has no text.")


def _body(statements: tree.Body, docstring: str = "") -> list[ast.stmt]:
    first: list[ast.stmt] = [ast.Expr(ast.Constant(docstring))] if docstring else []
    return [*first, *map(_statement, statements)]


def _parameters(parameters: tuple[tree.Parameter, ...]) -> ast.arguments:
    found = ast.arguments([], [], None, [], [], None, [])
    by_keyword = False
    for parameter in parameters:
        name = ast.arg(parameter.name.lstrip("*"), _expression(parameter.annotation))
        if parameter.name.startswith("**"):
            found.kwarg = name
        elif parameter.name.startswith("*"):
            found.vararg, by_keyword = name if name.arg else None, True
        elif by_keyword:
            found.kwonlyargs.append(name)
            found.kw_defaults.append(_expression(parameter.default))
        else:
            found.args.append(name)
            if parameter.default:
                found.defaults.append(_expression(parameter.default))
    return found


def printed_docstring(text: str) -> str:
    """For the top of a file."""
    return ast.unparse(ast.Module(_body((), text), []))

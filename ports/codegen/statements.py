"""From steps to lines of Python: short steps are nested, and variables are reused."""

import ast
from collections import Counter
from dataclasses import dataclass

from ports.codegen.names import Namespace, identifier
from ports.codegen.program import VARIABLE

WIDTH = 68  # of an expression, so that most statements fit on a line


@dataclass
class Statement:
    targets: str
    code: str
    role: str
    hint: str  # a name for its result
    has_layer: bool = False
    modules: int = 0
    loop: str = ""  # a `for` header; each turn takes the result of the one before


def nest(statements: list[Statement], outputs: list[str]) -> list[Statement]:
    """Put a result that is used once into its user, while that stays short and has one layer."""
    uses = Counter(v for statement in statements for v in VARIABLE.findall(statement.code))
    uses.update(outputs)
    waiting: dict[str, Statement] = {}
    nested = set()
    for statement in statements:
        statement.has_layer = statement.role in ("layer", "block")
        for variable in dict.fromkeys(VARIABLE.findall(statement.code)):
            inner = waiting.get(variable)
            if inner and not statement.loop and (inner.role == "cheap" or uses[variable] == 1):
                code = substitute(statement.code, {variable: f"({inner.code})"})
                if inner.role == "cheap" or _reads_well(inner, statement, code):
                    statement.code = code
                    statement.has_layer |= inner.has_layer
                    statement.modules += inner.modules
                    if variable not in outputs:
                        nested.add(variable)
        waiting[statement.targets] = statement
    return [statement for statement in statements if statement.targets not in nested]


def _reads_well(inner: Statement, outer: Statement, code: str) -> bool:
    if (inner.has_layer and outer.has_layer) or inner.modules + outer.modules > 2 + (
        inner.role == "prelude"
    ):
        return False
    if (
        outer.role in ("move", "prelude") and inner.modules
    ):  # it belongs on the line of what comes next
        return False
    # A layer takes a reshaped or padded tensor in its stride, but not the end of another line.
    if outer.role in ("layer", "block") and (
        (inner.modules and inner.role != "prelude")
        or inner.role == "activation"
        or inner.code.count("(") > 2
    ):
        return False
    return inner.role != "block" and len(tidy(VARIABLE.sub("x", code))) <= WIDTH


def substitute(code: str, replacements: dict[str, str]) -> str:
    return VARIABLE.sub(lambda match: replacements.get(match[0], match[0]), code)


def tidy(code: str) -> str:
    """Without the parentheses that nesting added for safety."""
    return ast.unparse(ast.parse(code))


def write_body(
    statements: list[Statement], inputs: dict[str, str], result: str, reserved: set[str]
) -> list[str]:
    """The lines of a function with these input names, which returns the code `result`."""
    *statements, final = nest([*statements, Statement("", result, "", "")], [])
    if statements and statements[-1].targets == final.code and not statements[-1].loop:
        final = statements.pop()
    everything = [*statements, final]
    last_use = {v: index for index, s in enumerate(everything) for v in VARIABLE.findall(s.code)}

    names, lines = dict(inputs), []
    namespace = Namespace({*reserved, *inputs.values(), "x", "y", "z"})
    holder = {name: variable for variable, name in inputs.items()}
    for index, statement in enumerate(statements):
        code = substitute(statement.code, names)
        dying = [names[v] for v in VARIABLE.findall(statement.code) if last_use[v] == index]
        for variable in VARIABLE.findall(statement.targets):
            if variable not in last_use:
                names[variable] = "_"
                continue
            candidates = ["x", "y", "z"]
            candidates += [name for name in dying if name not in inputs.values()]
            free = (n for n in candidates if last_use.get(holder.get(n, ""), -1) <= index)
            name = next(free, None) or namespace.claim(identifier(statement.hint, "value").lower())
            names[variable], holder[name] = name, variable
        targets = substitute(statement.targets, names)
        if statement.loop:
            (start,) = VARIABLE.findall(statement.code)
            lines += [f"{targets} = {names[start]}"] * (targets != names[start]) + [statement.loop]
            code = substitute(statement.code, {start: targets})
        lines.append("    " * bool(statement.loop) + tidy(f"{targets} = {code}"))
    return [*lines, tidy(f"return {substitute(final.code, names)}")]

"""The imports and helper source that generated code needs. No framework is imported for them."""

import ast
import functools
import inspect
import symtable
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files

from ports.errors import explained


@dataclass(frozen=True)
class Definition:
    source: str
    is_import: bool = False
    is_class: bool = False

    @functools.cached_property
    def uses(self) -> list[str]:
        """The global names, and so not a parameter that is called as another helper is."""
        used = _globals(symtable.symtable(self.source, "helper", "exec"))
        names = (node.id for node in ast.walk(ast.parse(self.source)) if isinstance(node, ast.Name))
        return [name for name in dict.fromkeys(names) if name in used]


def _globals(scope: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals, scope.get_children()))


def _top_level(source: str) -> dict[str, Definition]:
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        text = "\n".join(lines[node.lineno - 1 : node.end_lineno])  # without decorators
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found[node.name] = Definition(text, is_class=isinstance(node, ast.ClassDef))
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            found[node.targets[0].id] = Definition(text)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in list(node.names):
                node.names = [alias]
                found[(alias.asname or alias.name).partition(".")[0]] = Definition(
                    ast.unparse(node), True
                )
    return found


@functools.cache
def compat(package: str) -> dict[str, Definition]:
    """What the `compat` folder of `torch_impl` or `keras_ref` defines."""
    sources = (file for file in (files(package) / "compat").iterdir() if file.name.endswith(".py"))
    found = (item for file in sources for item in _top_level(file.read_text("utf-8")).items())
    return {name: definition for name, definition in found if not definition.is_import}


def available(
    package: str, imports: dict[str, str], ports: Sequence[Callable[..., object]]
) -> dict[str, Definition]:
    """Everything that generated code may name, with the user's registered ports and their files."""
    found = dict(compat(package))
    for port in ports:
        with explained(f"The source of {port.__name__} cannot be read", "Define it in a file."):
            own = _top_level(textwrap.dedent(inspect.getsource(port)))
            module = sys.modules[port.__module__]
            around = _top_level(inspect.getsource(module)) if hasattr(module, "__file__") else {}
        pending = [name for definition in own.values() for name in definition.uses]
        while pending:
            if (name := pending.pop()) in around and name not in own:
                own[name] = around[name]
                pending += around[name].uses
        found |= own
    return {name: Definition(line, True) for name, line in imports.items()} | found


def needed(names: list[str], definitions: dict[str, Definition]) -> list[Definition]:
    """What code that mentions these names needs, each helper after those that it uses."""
    found, seen = list[Definition](), set[str]()

    def need(name: str) -> None:
        if name in definitions and name not in seen:
            seen.add(name)
            for other in definitions[name].uses:
                need(other)
            found.append(definitions[name])

    for name in names:
        need(name)
    return found

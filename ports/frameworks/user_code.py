"""Python that the user names: `file.py`, `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ports.errors import PortsError, explained
from ports.frameworks import projects

REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")

_numbers = itertools.count(1)  # two files may have one name


def run_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise PortsError(f"{path} is not a Python file.")
    name = f"ports_user_{next(_numbers)}_{path.stem.replace('.', '_')}"
    loader = projects.Loader(name, str(path.absolute()))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec
    with projects.running(path.parent) as spec.loader_state, _failing(f"{path} failed to run"):
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    return module


def definitions(path: Path) -> dict[str, Any]:
    """The classes and functions that a file defines or imports, but for Python's own."""
    return {
        name: item
        for name, item in vars(run_file(path)).items()
        if callable(item) and not name.startswith("__") and not _is_standard(item)
    }


def look_up(reference: str) -> tuple[ModuleType, Any]:
    """The module that `reference` names, and the item in it, uncalled."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        module = run_file(Path(place))
    else:
        with projects.running(Path.cwd()), _failing(f"{place} cannot be imported"):
            module = importlib.import_module(place)
    if not hasattr(module, name):
        raise PortsError(f"{place} has no {name}.")
    return module, getattr(module, name)


def call(reference: str, maker: Any, arguments: dict[str, Any], flag: str) -> Any:
    """The model that the class or function under `reference` makes."""
    place = reference.rpartition(":")[0]
    with (
        projects.running(Path(place).parent if place.endswith(".py") else Path.cwd()),
        _failing(f"{reference} failed to build a model", f"Pass its arguments with {flag}."),
    ):
        return maker(**arguments)


def _is_standard(item: object) -> bool:
    """A Keras file can call whatever is among its custom objects, such as `subprocess.run`."""
    if not (inspect.isclass(item) or inspect.isroutine(item)):
        return False
    return str(item.__module__).partition(".")[0] in sys.stdlib_module_names


@contextmanager
def _failing(problem: str, *advice: str) -> Iterator[None]:
    with explained(problem, *advice):
        try:
            yield
        except SystemExit as stop:
            raise PortsError(
                f"{problem}: it called sys.exit({stop.code!r}), or parsed the command line.",
                'Move that part under `if __name__ == "__main__":`.',
            ) from stop

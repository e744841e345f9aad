"""Python that the user names: `file.py`, `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ports.errors import PortsError, explained

SIDES = {"torch": "torch", "keras": "keras", "tf_keras": "keras", "tensorflow": "keras"}
REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"ports_user_{path.stem}", path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise PortsError(f"{path} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with explained(f"{path} failed to run"), _importing_from(path.absolute().parent):
        # Compiled here, so that no __pycache__ appears beside the user's file.
        exec(compile(path.read_bytes(), str(path.absolute()), "exec"), vars(module))
    return module


def definitions(path: Path) -> dict[str, Any]:
    """The classes and functions that a file defines or imports."""
    found = vars(run_file(path)).items()
    return {name: item for name, item in found if callable(item) and not name.startswith("__")}


def look_up(reference: str) -> tuple[ModuleType, Any]:
    """The module that `reference` names, and the item in it, uncalled."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py"):
        module = run_file(Path(place))
    else:
        with explained(f"{place} cannot be imported"), _importing_from(Path.cwd()):
            module = importlib.import_module(place)
    if not hasattr(module, name):
        raise PortsError(f"{place} has no {name}.")
    return module, getattr(module, name)


def build(reference: str, arguments: Callable[[str], dict[str, Any] | None]) -> Any:
    """What `reference` names; if that is a class or a function, what it gives when called.

    `arguments` gives those for "keras" or "torch", whichever the code seems written in.
    """
    module, item = look_up(reference)
    names = [base.__module__ for base in getattr(item, "__mro__", ())]
    names += (
        getattr(used, "__name__", "") for used in vars(module).values() if inspect.ismodule(used)
    )
    packages = (name.partition(".")[0] for name in names)
    side = next((SIDES[package] for package in packages if package in SIDES), "torch")
    with explained(f"{reference} failed to build a model", "Pass its arguments with --args."):
        return (
            item(**arguments(side) or {})
            if inspect.isclass(item) or inspect.isroutine(item)
            else item
        )

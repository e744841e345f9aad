"""The modules that a user's file imports from its own folder.

Each folder has its own, so two models may each have a `blocks.py`. They are read from their source
once in each call of the library, and are in `sys.modules` only until that call returns.
"""

import os
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from ports.errors import PortsError
from ports.frameworks.host import borrowed, reset_torch_modes

NEVER_SHADOWED = {*sys.stdlib_module_names, "__main__", "ports", "keras_ref", "torch_impl"}


@dataclass
class Project:
    folder: Path
    search_path: list[str]  # the folder, and what its code has added to `sys.path`
    modules: dict[str, ModuleType] = field(default_factory=dict)

    def locate(self, name: str) -> ModuleSpec | None:
        """A top-level module of this project. Python's own and the installed ones come first."""
        spec = None if name in NEVER_SHADOWED else _find(name, self.search_path)
        if spec is None:
            return None
        # A plain folder counts as a package only where there is no real one.
        installed = [*site.getsitepackages(), site.getusersitepackages()]
        rival = PathFinder.find_spec(name, installed if spec.origin else sys.path)
        return None if rival and rival.origin else spec


class Loader(SourceFileLoader):
    """Neither reads nor writes a `__pycache__`, which can miss an edit within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class Finder:
    """In `sys.meta_path`, for the projects of one call of the library."""

    def __init__(self) -> None:
        self.projects: dict[Path, Project] = {}
        self.running: Project | None = None
        self.callers_path: list[str] = []
        self.callers_modules = set(sys.modules)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if path is None:
            project = self._provider(name)
            spec = project.locate(name) if project else None
        else:
            project = _project_of(sys.modules.get(name.rpartition(".")[0]))
            spec = _find(name, path) if project else None
        if project and spec:
            spec.loader_state = project
            if spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = Loader(name, spec.origin)
        return spec

    def _provider(self, name: str) -> Project | None:
        if self.running:
            self.note_search_path(self.running)
            return self.running
        # An import inside a function, such as `forward`, comes after its file was run.
        providers = [project for project in self.projects.values() if project.locate(name)]
        if len(providers) > 1:
            raise PortsError(
                f"{name} is imported inside a function, and is in both {providers[0].folder} and "
                f"{providers[1].folder}. Import it at the top of the file."
            )
        return providers[0] if providers else None

    def note_search_path(self, project: Project) -> None:
        added = [entry for entry in sys.path if entry not in self.callers_path]
        entries = map(os.path.abspath, [*added, *project.search_path])
        project.search_path = list(dict.fromkeys(entries))

    def withdraw(self) -> None:
        """Take every project's modules out of `sys.modules`."""
        for name, module in list(sys.modules.items()):
            if project := _project_of(module):
                project.modules[name] = sys.modules.pop(name)

    def share(self) -> None:
        """Put back those that only one project has, for `pickle` and `inspect` to find."""
        projects = self.projects.values()
        for project in projects:
            for name, module in project.modules.items():
                package = name.partition(".")[0]
                if not any(other.locate(package) for other in projects if other is not project):
                    sys.modules.setdefault(name, module)


@contextmanager
def running(folder: Path) -> Iterator[Project]:
    """Around running code from this folder. What it does to the process is undone."""
    with borrowed() as call, ExitStack() as stack:
        finder, folder = _finder(call), folder.resolve()
        project = finder.projects.setdefault(folder, Project(folder, [str(folder)]))
        stack.callback(reset_torch_modes)
        stack.callback(os.chdir, Path.cwd())
        stack.callback(finder.share)
        finder.withdraw()
        stack.callback(sys.modules.update, _hide_namesakes(project))
        sys.modules.update(project.modules)
        finder.running, finder.callers_path = project, list(sys.path)
        sys.path.append(str(folder))
        try:
            yield project
        finally:
            finder.note_search_path(project)
            finder.running = None
            sys.path[:] = finder.callers_path
            finder.withdraw()


def imported_files() -> list[Path]:
    """The files that were imported since this call of the library first ran one of the user's."""
    modules: list[ModuleType | None] = []
    for finder in sys.meta_path:
        if isinstance(finder, Finder):
            modules += map(sys.modules.get, sys.modules.keys() - finder.callers_modules)
            modules += (m for project in finder.projects.values() for m in project.modules.values())
    files = (vars(module).get("__file__") for module in modules if type(module) is ModuleType)
    return [Path(file) for file in files if file]


def _finder(call: ExitStack) -> Finder:
    for finder in sys.meta_path:
        if isinstance(finder, Finder):
            return finder
    finder = Finder()
    sys.meta_path.insert(0, finder)
    call.callback(sys.meta_path.remove, finder)
    call.callback(finder.withdraw)
    return finder


def _hide_namesakes(project: Project) -> dict[str, ModuleType]:
    """Take out the caller's modules that have the names of this project's."""
    stems = {entry.name.removesuffix(".py") for entry in project.folder.iterdir()}
    shadowed = {name for name in stems & sys.modules.keys() if project.locate(name)}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in shadowed]
    return {name: sys.modules.pop(name) for name in names}


def _find(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    for folder in folders:
        sys.path_importer_cache.pop(folder, None)  # its listing may be older than a new file
    spec = PathFinder.find_spec(name, list(folders))
    if spec and spec.submodule_search_locations:  # a namespace package would search `sys.path`
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def _project_of(module: object) -> Project | None:
    if type(module) is not ModuleType:  # a lazy module would import itself if it were looked at
        return None
    state = getattr(vars(module).get("__spec__"), "loader_state", None)
    return state if isinstance(state, Project) else None

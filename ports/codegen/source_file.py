"""Writing a generated file, with the imports and the helpers that its code needs."""

import builtins
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ruff.__main__ import find_ruff_bin

from ports.codegen import helpers, tree
from ports.codegen.printer import printed, printed_docstring
from ports.codegen.tree import Name

HERE = Name("HERE")  # the folder of the generated file
CONFUSING_NAMES = ("l", "I", "O")


@dataclass
class SourceFile:
    definitions: dict[str, helpers.Definition]  # all that the code may mention
    # Gives the decorator for the file's classes, from their source.
    decorator: Callable[[list[str]], tree.Expression] | None = None
    offered: list[str] = field(default_factory=list)  # helpers that are there for the user to call

    def __post_init__(self) -> None:
        self.definitions[HERE.text] = helpers.Definition("HERE = Path(__file__).resolve().parent")

    @property
    def taken_names(self) -> set[str]:
        return {*self.definitions, *dir(builtins), *CONFUSING_NAMES, "build", "load"}

    def write(self, path: Path, docstring: str, body: Sequence[tree.Statement]) -> None:
        own = [helpers.Definition(printed(s), is_class=isinstance(s, tree.Class)) for s in body]
        used = {name for part in own for name in part.uses}  # which leaves out local variables
        mentioned = [name for name in tree.global_names(*body) if name in used]
        mentioned.sort(key=lambda name: name != HERE.text)
        parts = helpers.needed([*mentioned, *self.offered], self.definitions)
        imports = [part.source for part in parts if part.is_import]
        parts = [part for part in parts if not part.is_import]
        parts += own
        texts = [printed_docstring(docstring), "\n".join(imports)]
        decorator = self.decorator and self.decorator([p.source for p in parts if p.is_class])
        for part in parts:
            texts.append(
                f"@{printed(decorator)}\n{part.source}"
                if decorator and part.is_class
                else part.source
            )
        write_source(path, "\n\n".join(texts))


def write_source(path: Path, code: str) -> None:
    """With sorted imports and in Ruff's default style, whatever project lies around."""
    path.write_text(code, encoding="utf-8")
    for command in (["check", "--select=I", "--fix-only"], ["format"]):
        ruff = [find_ruff_bin(), *command, "--isolated", "--no-cache", path.name]
        subprocess.run(ruff, cwd=path.parent, capture_output=True, check=True)

"""Writing that never leaves half a file, and never replaces one unasked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ports.errors import PortsError

PARTIAL = ".partial-"


def refuse_overwrite(path: Path, force: bool) -> None:
    if path.is_dir():
        raise PortsError(f"{path} is a folder; name a file to write.")
    if os.path.lexists(path) and not force:
        raise PortsError(f"{path} exists. Choose another name, or pass --force to replace it.")


def leading_bytes(path: Path) -> bytes:
    """The start of a model file, by which its form is known."""
    if not path.exists():
        raise PortsError(f"{path} does not exist.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise PortsError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if not start:
        raise PortsError(f"{path} is empty.")
    return start


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A place to write, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")

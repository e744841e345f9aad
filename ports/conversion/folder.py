"""A converted folder. Its `report.json` records the files that were written, with their hashes."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ports import files
from ports.codegen import vocabularies
from ports.conversion import training
from ports.errors import PortsError
from ports.framework import KERAS_AND_TORCH, Framework
from ports.report.result import Report

REPORT = "report.json"
# In the order of their publishing. The report follows them, and says that the rest is whole.
FILES = (
    "weights.safetensors",
    "constants.safetensors",
    vocabularies.FILE,
    "model.keras",
    "constants.npz",
    *training.FILES,
    "model.py",
)
COPYING_SECONDS = 5  # how much younger than its report a file may be in a copy of the folder


@dataclass
class Destination:
    path: Path
    force: bool
    sources: list[Path]

    @property
    def draft(self) -> Path:
        return self.path / files.PARTIAL / "port"

    def replaceable(self, names: Iterable[str]) -> list[Path]:
        """The files of an earlier port. Raises if they cannot go, or one of `names` is in use."""
        if not (self.force or files.is_empty(self.path)):
            raise PortsError(
                f"{self.path} is not empty. Choose another --out, or pass --force to write into it."
            )
        recorded = _recorded(self.path, self.path)
        for name in [*recorded, *names]:
            path = self.path / name
            files.refuse_source(path, self.sources)
            if os.path.lexists(path) and not recorded.get(name):
                problem = (
                    "was edited after ports wrote it" if name in recorded else "is not a port's"
                )
                raise PortsError(
                    f"{path} {problem}, so it is not replaced. Move it, or choose another --out."
                )
        return [self.path / name for name in recorded]

    def publish(self, report: Report) -> None:
        """At every step, the old report or the new one records each file in the folder."""
        hashes = {name: _hash(self.draft / name) for name in FILES if (self.draft / name).exists()}
        content = json.loads(report.to_json()) | {"files": hashes}
        (self.draft / REPORT).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        names = [*hashes, REPORT]
        for name in names:
            files.flush(self.draft / name)
        for path in self.replaceable(names):
            path.unlink()
        for name in names:
            (self.draft / name).rename(self.path / name)

    def undo_partial_publishing(self) -> None:
        if not (self.path / REPORT).exists():
            for name, unchanged in _recorded(self.draft, self.path).items():
                if unchanged:
                    (self.path / name).unlink()


@contextmanager
def claimed(path: Path, force: bool, sources: Iterable[object]) -> Iterator[Destination]:
    """Around a whole conversion. Nothing in the folder changes before `publish`."""
    destination = Destination(path.absolute(), force, files.source_files(sources))
    with files.locked_folder(destination.path):
        destination.undo_partial_publishing()  # by a command that was killed
        destination.replaceable(["model.py", REPORT])
        with files.scratch(destination.draft.parent, path):
            destination.draft.mkdir()
            try:
                yield destination
            finally:
                destination.undo_partial_publishing()


def _recorded(reporter: Path, folder: Path) -> dict[str, bool]:
    """The files of `folder` that the report in `reporter` lists, and whether each is unchanged.

    They are in the order of their removal: the code first, and the report last.
    """
    try:
        report = json.loads((reporter / REPORT).read_bytes())
    except (OSError, ValueError):
        return {}
    labels = [framework.label for framework in KERAS_AND_TORCH]
    if not isinstance(report, dict) or report.get("source") not in labels:
        return {}
    present = [name for name in (*reversed(FILES), REPORT) if (folder / name).is_file()]
    if "files" not in report:
        names = _implied(report["source"], bool(report.get("training")))
        return {name: _seems_unchanged(folder / name) for name in present if name in names}
    hashes = report["files"]
    return {
        name: name == REPORT or hashes[name] == _hash(folder / name)
        for name in present
        if name in hashes or name == REPORT
    }


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _implied(source: str, with_training: bool) -> list[str]:
    """The files that go with a report of version 0.1, which lists none."""
    if source == Framework.KERAS.label:
        names = ["weights.safetensors", "constants.safetensors"]
    else:
        names = ["model.keras", "constants.npz"]
    if with_training:
        names += training.FILES
    return [*names, "model.py", REPORT]


def _seems_unchanged(path: Path) -> bool:
    """Without a hash, there is only the fact that the report was written last."""
    return path.stat().st_mtime <= path.with_name(REPORT).stat().st_mtime + COPYING_SECONDS

"""Writing that never leaves half a file, never replaces one unasked, and never replaces a source.

A command locks its destination before it starts, works in a draft beside it, and renames the draft
at the end. The system frees the lock of a killed command, and the next one clears its draft.
"""

import errno
import glob
import mimetypes
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ports.errors import Defect, PortsError

PARTIAL = ".partial-"  # starts the name of every draft and lock
NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".h5", ".keras", ".data", ".npy")
# What is read from a folder that is given as a source, by the file that tells its kind.
FOLDER_CONTENTS = {
    "config.yaml": ("metrics.jsonl", "model.onnx", "checkpoints/*"),
    "trials.json": ("study.db", "trial-*/*.*", "trial-*/checkpoints/*"),
    "model.py": ("report.json", "model.keras", "weights.safetensors", "constants.*", "optimizer.*"),
    "saved_model.pb": ("keras_metadata.pb", "variables/*"),
}


class WriteError(PortsError):
    """There is no room for a file. The same command can succeed once there is."""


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
def new_file(
    path: Path, force: bool, sources: Iterable[object], of_weights: bool = False
) -> Iterator[Path]:
    """Around a whole command: a draft, which becomes the file that the user named.

    `sources` are the command's other arguments. Those that name no file are passed over.
    """
    path, read = path.absolute(), source_files(sources)
    _refuse_overwrite(path, force, read)
    if path.suffix in WEIGHTS and path.exists() and not of_weights:  # a model's code may load it
        raise PortsError(f"{path} holds weights, so it is not replaced. Choose another name.")
    with (
        locked(path.with_name(f"{PARTIAL}{path.name}.lock"), f"writing {path}"),
        scratch(path.with_name(f"{PARTIAL}{path.name}"), path) as folder,
    ):
        _refuse_overwrite(path, force, read)  # a writer may have ended before the lock was ours
        draft = folder / path.name
        yield draft
        # A large ONNX file has its weights in a second file, which must be in place first.
        written = [*(file for file in folder.iterdir() if file != draft), draft]
        for file in written:
            _refuse_overwrite(path.with_name(file.name), force, read)
            flush(file)
        for file in written:
            file.replace(path.with_name(file.name))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A draft for a file of our own, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming_lack_of_room(path):
        unique = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=path.parent))
    with scratch(unique, path) as folder:
        draft = folder / path.name
        yield draft
        flush(draft)
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8")


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def is_empty(folder: Path) -> bool:
    """Whether it holds nothing but locks and drafts."""
    names = (entry.name for entry in folder.iterdir()) if folder.exists() else ()
    return all(name.startswith(PARTIAL) or name == ".lock" for name in names)


def source_files(sources: Iterable[object]) -> list[Path]:
    """The files that are read for these arguments: paths, folders and `file.py:name`."""
    found: list[Path] = []
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            continue
        path = Path(source).absolute()
        found += [path, path.parent / path.name.rpartition(":")[0]]
        # The parts of a TensorFlow checkpoint, and the weights of a large ONNX file.
        for ending in (".index", ".data*"):
            found += map(Path, glob.glob(glob.escape(str(path)) + ending))  # noqa: PTH207
        for marker, patterns in FOLDER_CONTENTS.items():
            if os.path.lexists(path / marker):
                found += (file for pattern in (marker, *patterns) for file in path.glob(pattern))
    # Unlike `pathlib`, these functions take text that is too long to be a file's name.
    return [path for path in found if os.path.isfile(path)]  # noqa: PTH113


def refuse_source(path: Path, sources: Iterable[Path]) -> None:
    """By identity, so that no link and no other spelling hides a source."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in sources):
        raise PortsError(f"{path} is read by this command, so it is not replaced. Write elsewhere.")


def _refuse_overwrite(path: Path, force: bool, sources: list[Path]) -> None:
    if not os.path.lexists(path):
        return
    if path.exists() and not path.is_file():
        raise PortsError(f"{path} is a folder or a device; name a file to write.")
    refuse_source(path, sources)
    # These are read without being named: by an import, from a folder, or as a run's data.
    media_type = mimetypes.guess_type(path.name)[0] or ""
    if path.suffix in (".py", ".npz") or media_type.startswith("image/"):
        raise PortsError(f"{path} is code or data, so it is not replaced. Choose another name.")
    if not force:
        raise PortsError(f"{path} exists. Choose another name, or pass --force to replace it.")


@contextmanager
def locked_folder(folder: Path, seconds: float = 0) -> Iterator[None]:
    """Keep every other command from writing into this folder."""
    if folder.exists() and not folder.is_dir():
        raise PortsError(f"{folder} is a file; name a folder to write.")
    with locked(folder / f"{PARTIAL}lock", f"writing into {folder}", seconds):
        yield


@contextmanager
def locked(lock: Path, activity: str, seconds: float = 0) -> Iterator[None]:
    """Waits for up to `seconds`. Afterwards the lock is gone, with any folder made just for it."""
    import filelock  # it imports asyncio, which `--help` can do without

    lock = lock.absolute()
    made = [folder for folder in lock.parents if not folder.exists()]
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock).acquire(timeout=seconds)
        except filelock.Timeout:
            raise PortsError(f"Another process is {activity}. Wait, or write elsewhere.") from None
        with held:
            try:
                yield
            finally:
                with suppress(OSError):  # while it is held, so that no one holds a deleted lock
                    lock.unlink()
    finally:
        for folder in made:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def scratch(folder: Path, destination: Path) -> Iterator[Path]:
    """An empty folder for the drafts of `destination`, which is removed afterwards."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with naming_lack_of_room(destination, folder):
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def naming_lack_of_room(destination: Path, drafts: Path | None = None) -> Iterator[None]:
    """Libraries report a full disk or a size limit with any exception, and some with no reason."""
    try:
        yield
    except (Exception, Defect) as error:
        if cause := _lack_of_room(error) or (drafts and _lack_of_room(_failure_to_grow(drafts))):
            raise WriteError(
                f"{destination} cannot be written: {cause}.",
                "Make room, or raise the limit, and run the command again.",
            ) from error
        raise


def _lack_of_room(error: BaseException | None) -> str | None:
    while error is not None:
        for cause in NO_ROOM:
            if cause in str(error):
                return cause
        error = error.__cause__ or error.__context__
    return None


def _failure_to_grow(drafts: Path) -> OSError | None:
    """Why the drafts, which are about to be removed, cannot take one more block."""
    try:
        for path in [drafts / "probe", *filter(Path.is_file, drafts.rglob("*"))]:
            with path.open("ab") as file:
                file.write(bytes(4096))
    except OSError as error:
        return error
    return None

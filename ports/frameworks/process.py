"""Settings of the whole process, for programs that own theirs: the commands, not the library."""

import atexit
import ctypes
import gc
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
KERAS_EXTRAS = ("jax", "matplotlib", "pandas", "scipy", "sklearn")

_owned = False


def prepare() -> None:
    """Call before a framework is imported."""
    global _owned
    _owned = True
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")  # the frameworks' warnings are for their callers: us
    # The frameworks make millions of lasting objects, which each collection would walk again.
    gc.set_threshold(200_000, 20, 20)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        # By default each step's tensors go back to the kernel, and the next faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
    if sys.platform != "win32":
        import resource

        # Python keeps a .pyc that a size limit cut short, and every later import of it fails.
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
            sys.dont_write_bytecode = True


def prefer_keras_2() -> None:
    """Call before TensorFlow is imported, which then does not import Keras 3 as well."""
    if _owned and "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


@contextmanager
def without_extras() -> Iterator[None]:
    """Around importing Keras, which spends a second on these if they are installed.

    They serve its plots and its input pipelines, which a command's own process never uses.
    """
    hidden = [name for name in KERAS_EXTRAS if name not in sys.modules and _owned]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def use_onednn(wanted: bool) -> None:
    """Call before TensorFlow is imported, which by default chooses by the make of processor.

    oneDNN doubles the speed of a compiled training step, and makes eager calls many times slower.
    """
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(wanted)))


@contextmanager
def silenced() -> Iterator[None]:
    """Drop standard error, where the frameworks' C++ code chatters. Exceptions still pass."""
    if not _owned:
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)

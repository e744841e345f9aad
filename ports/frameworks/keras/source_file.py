"""What a generated Keras file may use."""

import hashlib
from collections.abc import Callable, Sequence

from ports.codegen import helpers
from ports.codegen.source_file import SourceFile
from ports.codegen.tree import Expression, call

IMPORTS = {
    "math": "import math",
    "zlib": "import zlib",
    "Callable": "from collections.abc import Callable",
    "ContextVar": "from contextvars import ContextVar",
    "functools": "import functools",
    "SimpleNamespace": "from types import SimpleNamespace",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "keras": "import keras",
    "ml_dtypes": "import ml_dtypes",
    "np": "import numpy as np",
    "layers": "from keras import layers",
    "ops": "from keras import ops",
}


def source_file(title: str, registered: Sequence[Callable[..., object]] = ()) -> SourceFile:
    """Its classes are registered with Keras, so that a saved model loads."""

    def registration(classes: list[str]) -> Expression:
        # Keras has one registry, where two ports must not replace each other's classes.
        digest = hashlib.sha256("".join(classes).encode()).hexdigest()[:6]
        return call("keras.saving.register_keras_serializable", f"{title}_{digest}")

    return SourceFile(helpers.available("keras_ref", IMPORTS, registered), registration)

"""What a generated PyTorch file may use."""

from collections.abc import Callable, Iterable

from ports.codegen import helpers
from ports.codegen.source_file import SourceFile

IMPORTS = {
    "copy": "import copy",
    "csv": "import csv",
    "os": "import os",
    "warnings": "import warnings",
    "json": "import json",
    "re": "import re",
    "struct": "import struct",
    "math": "import math",
    "Callable": "from collections.abc import Callable",
    "Iterable": "from collections.abc import Iterable",
    "Iterator": "from collections.abc import Iterator",
    "Sequence": "from collections.abc import Sequence",
    "partial": "from functools import partial",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "np": "import numpy as np",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "load_file": "from safetensors.torch import load_file",
    "nn": "from torch import nn",
}


def source_file(registered: Iterable[Callable[..., object]] = ()) -> SourceFile:
    """`registered` are the user's own ports of layers."""
    return SourceFile(helpers.available("torch_impl", IMPORTS, list(dict.fromkeys(registered))))

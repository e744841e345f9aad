"""The frameworks take seconds to import, so each waits until it is needed."""

import subprocess
import sys

import pytest

WRITE = """
import pathlib, sys
from ports.frameworks.adapter import ADAPTERS
from ports.graph.core import Graph, Node, Origin, Value, signature_taking
from ports.ops.activation import Activation

x, y = Value((None, 3), name="x"), Value((None, 3))
y.node = Node(Activation("relu"), (x,), (y,), Origin("relu", "ReLU", 1))
for framework, adapter in ADAPTERS.items():
    folder = pathlib.Path(framework)
    folder.mkdir()
    graph = Graph("net", [x], [y], nodes=[y.node], signature=signature_taking([x]))
    adapter.write_port(adapter.draft_port([graph], keep_layout=False), folder)
    assert (folder / "model.py").is_file()
"""


@pytest.mark.parametrize("code", ["import ports.cli", WRITE], ids=["commands", "writers"])
def test_no_framework_is_imported(code, tmp_path):
    script = f"{code}\nimport sys; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not {"torch", "keras", "tf_keras", "tensorflow"} & set(done.stdout.split())

"""The docs that come from code are current, and their example runs."""

import re
import runpy
from pathlib import Path

import keras

from ports.ops.__main__ import page
from tests.conversion.to_torch.porting import assert_agrees, convert, noise

DOCS = Path(__file__).parents[2] / "docs"


def test_the_list_of_ops_is_current():
    assert (DOCS / "ops.md").read_text() == page()


def test_the_example_of_a_registered_port(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "register.md").read_text(), re.DOTALL)
    (tmp_path / "custom.py").write_text(
        next(block for block in blocks if "@ports.register" in block)
    )
    layer = runpy.run_path(tmp_path / "custom.py")["TopMean"](2)
    model = keras.Sequential([keras.Input((5,)), layer])
    ported = convert(model, custom_objects=tmp_path / "custom.py")
    assert "def top_mean(" in ported.code
    assert_agrees(model, ported, noise(3, 5))

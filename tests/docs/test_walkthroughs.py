"""The guide's pages that move a model from start to end run as they are, with their asserts."""

import sys

import keras
import pytest
import torch

from parity.guide.pages import GUIDE, PYTHON
from ports.checking import worker
from tests.conversion.to_torch.porting import this_process


@pytest.mark.parametrize("page", ["vae", "gan", "text", "tabular"])
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker, "process", this_process)
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    names = {"__name__": page}
    try:
        for code in PYTHON.findall((GUIDE / f"{page}.md").read_text()):
            exec(code, names)
    finally:
        for name in ("port", "port.model", "port.training"):
            sys.modules.pop(name, None)
    assert names["report"].ok

"""The forms that docs/architecture.md shows are the real ones."""

import re
from pathlib import Path
from unittest import mock

import ports
from ports.checking import worker
from ports.conversion.forms import forms
from tests.conversion.to_torch.porting import this_process

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


def test_the_example_goes_through_the_forms_that_are_shown(tmp_path):
    source, gate, build, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "net.py").write_text(source)
    model = f"{tmp_path / 'net.py'}:Net"
    shown = re.findall(r"```text\n(.*?)\n```", PAGE, re.DOTALL)
    assert shown == list(forms(model, "keras", "3,20").values())

    with mock.patch.object(worker, "process", this_process):
        report = ports.convert(model, to="keras", input_shape="3,20", out=tmp_path / "port")
    code = (tmp_path / "port" / "model.py").read_text()
    assert gate in code and build in code
    assert [each.checked_at for each in report.hyperparameters] == [[3, 5, 6], [7, 11, 12]]

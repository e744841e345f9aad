"""Each trap differs by the figure shown, is reported as shown, and is cured by its fix."""

import re

import keras
import pytest

from parity.guide.pages import GUIDE, findings_of, measure, stated, traps
from ports import tolerances

TRAPS = list(traps())
ERROR = re.compile(r"\d\.\de[+-]\d\d")
TWO_DIGITS = 0.1  # figures are rounded to two, and the last may tip


def words_and_errors(text):
    return ERROR.sub("#", text).split(), [float(error) for error in ERROR.findall(text)]


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.link)
def test_a_trap(trap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.backend.clear_session(free_memory=False)  # layers are numbered as in a new process
    names = {"__name__": "__main__"}
    exec(trap.preamble, names)

    gap = measure(trap.wrong, names)
    assert gap > tolerances.UNSTEADY_OUTPUTS
    assert gap == pytest.approx(stated(trap.wrong), rel=TWO_DIGITS)
    report = eval(trap.call, names)
    printed = findings_of(report)
    words, errors = words_and_errors(trap.printed)
    assert not report.ok
    assert words_and_errors(printed) == (words, pytest.approx(errors, rel=TWO_DIGITS)), printed

    assert stated(trap.right) == 0
    assert measure(trap.right, names) <= tolerances.OUTPUTS
    report = eval(trap.call, names)
    assert (report.ok, report.findings) == (True, [])


@pytest.mark.parametrize("page", ["README.md", "causes.md"])
def test_every_trap_is_indexed(page):
    text = (GUIDE / page).read_text()
    assert len(TRAPS) >= 40
    assert [trap.link for trap in TRAPS if f"({trap.link})" not in text] == []

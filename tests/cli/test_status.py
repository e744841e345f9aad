"""Only a finished command exits with 0, and only a measured difference with 1."""

import pytest

from ports import comparison
from ports.errors import Defect, MismatchError


@pytest.mark.parametrize(
    ("error", "status", "ours"),
    [
        (KeyError("x"), 2, True),
        (EOFError(), 2, True),
        (Defect(), 2, True),
        (SystemExit(0), 2, False),
        (SystemExit(1), 2, False),
        (BrokenPipeError(32, "Broken pipe"), 2, False),
        (MemoryError(), 2, False),
        (MismatchError("They differ."), 1, False),
    ],
)
def test_a_failure_has_its_status(ports, monkeypatch, error, status, ours):
    def fail(*models, **options):
        raise error

    monkeypatch.setattr(comparison, "compare", fail)
    outcome = ports("compare", "a", "b")
    assert outcome.status == status
    assert ("Traceback" in outcome.err) == ("a fault of ports" in outcome.err) == ours

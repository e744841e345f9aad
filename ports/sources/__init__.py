"""From what the user names as a model to a live one."""

from ports.frameworks.opened import Opened
from ports.sources.opening import UNTRAINED, Options, file_of, open_model, source_of
from ports.sources.pair import open_two
from ports.sources.runs import export_run, is_run

__all__ = [
    "UNTRAINED",
    "Opened",
    "Options",
    "export_run",
    "file_of",
    "is_run",
    "open_model",
    "open_two",
    "source_of",
]

"""The failures that are told to the user in plain words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

PREAMBLES = ("Exception encountered", "in user code", "Traceback", "File ")


class PortsError(Exception):
    """Bad or unsupported input. Each argument is a line of the message."""

    exit_status = 2
    origin: Any = None  # the `Origin` of the layer that was being traced, if one was

    def __str__(self) -> str:
        return "\n".join(self.args)


class MismatchError(PortsError):
    """A result was checked against its source, and differs."""

    exit_status = 1


class ModelError(Exception):
    """The user's model raised, as it may on any input. The message is the gist of its error."""


class Defect(BaseException):
    """Carries a failure of ours out through the user's code, past every `except Exception`."""


def reason(error: BaseException) -> str:
    """The gist of a library's error, in one line."""
    if isinstance(error, SystemExit):
        return f"it calls sys.exit({'' if error.code is None else error.code})"
    lines = (line.strip() for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines())
    gist = (line for line in lines if line and not line.startswith(PREAMBLES))
    return next(gist, type(error).__name__)[:300]


@contextmanager
def explained(problem: str, *advice: str) -> Iterator[None]:
    """For calls into a framework or the user's code, which reject bad input with any exception."""
    try:
        yield
    except (PortsError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise PortsError(f"{problem}: {reason(error)}", *advice) from error


@contextmanager
def users_code() -> Iterator[None]:
    """Around a call of the user's model or loss, and nothing else: a failure is a `ModelError`."""
    try:
        yield
    except (PortsError, ModelError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(reason(error)) from error


@contextmanager
def our_code() -> Iterator[None]:
    """Inside a listener or a hook, so that its own failure is not taken for the model's."""
    try:
        yield
    except PortsError:
        raise
    except Exception as error:
        raise Defect from error


def listed(problems: Sequence[str], most: int = 10) -> list[str]:
    """Indented lines for an error, cut short where there are many."""
    lines = [f"  {problem}" for problem in problems[:most]]
    return lines if len(problems) <= most else [*lines, f"  and {len(problems) - most:,} more"]

"""The failures that are told to the user in plain words."""

from collections.abc import Sequence


class PortsError(Exception):
    """Bad or unsupported input. Each argument is a line of the message."""

    exit_status = 2

    def __str__(self) -> str:
        return "\n".join(self.args)


class MismatchError(PortsError):
    """A result was checked against its source, and differs."""

    exit_status = 1


def listed(problems: Sequence[str], most: int = 10) -> list[str]:
    """Indented lines for an error, cut short where there are many."""
    lines = [f"  {problem}" for problem in problems[:most]]
    return lines if len(problems) <= most else [*lines, f"  and {len(problems) - most:,} more"]

"""Words that several messages share."""

from ports.errors import PortsError


def brief(value: object) -> str:
    """A setting or a metric, as a table shows it."""
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def missing_extra(what: str, extra: str) -> PortsError:
    return PortsError(
        f"{what} needs the `{extra}` extra.",
        f"In the project's folder, run: pip install '.[{extra}]'",
    )

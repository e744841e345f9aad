"""Flags that belong together reach a command as one record."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_records(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a dataclass parameter as a flag, and give the command the record.

    Typer knows only flat parameters, and several commands share the same groups of them.
    """
    own = inspect.signature(command).parameters
    records: dict[str, Any] = {}  # each one's class, by the name of its parameter
    flat: list[inspect.Parameter] = []
    for name, parameter in own.items():
        if dataclasses.is_dataclass(parameter.annotation):
            records[name] = parameter.annotation
            flat += inspect.signature(records[name]).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        filled = {}
        for name, record in records.items():
            values = {field.name: flags.pop(field.name) for field in dataclasses.fields(record)}
            filled[name] = record(**values)
        command(**flags, **filled)

    # As keywords, those with and without defaults may stand in any order.
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return run

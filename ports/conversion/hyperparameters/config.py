"""Following the sizes of a config, whose names say which values they may take together.

All vary at once, over a few small models. That takes far fewer readings than a `Search`.
"""

from collections.abc import Iterator
from contextlib import suppress

from ports.codegen.table import UnfollowedError
from ports.conversion.hyperparameters.rules import watching_rules
from ports.conversion.hyperparameters.search import Drafter, drafted_with
from ports.conversion.hyperparameters.variants import Maker, Variant
from ports.errors import PortsError
from ports.frameworks.constructor import Trials
from ports.frameworks.writing import Draft


def draft_with_sizes(maker: Maker, drafter: Drafter) -> tuple[Draft, list[Variant]]:
    groups = maker.constructor.trials
    if not _is_plain(maker, groups):
        kept: list[Trials] = []
        for group in groups:
            kept += [group] if _is_plain(maker, [*kept, group]) else []
        groups = kept
    for chosen in _fewer_and_fewer(groups):
        with suppress(UnfollowedError, PortsError):
            return _drafted(maker, drafter, chosen)
    return drafted_with(maker, drafter, [], []), []


def _fewer_and_fewer(groups: list[Trials]) -> Iterator[list[Trials]]:
    """The first two, which are the widths and the depths, are the likeliest to change steps."""
    choices = [groups, groups[:1] + groups[2:], groups[1:], groups[2:]]
    return (each for place, each in enumerate(choices) if each and each not in choices[:place])


def _rows(groups: list[Trials]) -> list[dict[str, int | float]]:
    columns = {name: values for group in groups for name, values in group.items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_plain(maker: Maker, groups: list[Trials]) -> bool:
    """Whether the source takes these values, and none feeds a cap, a cycle or a comparison."""
    operands = []
    for values in _rows(groups)[:2]:
        with watching_rules() as found:
            if not maker.made(values):
                return False
        operands.append(found)
    return all(found == operands[0] for found in operands)


def _drafted(maker: Maker, drafter: Drafter, groups: list[Trials]) -> tuple[Draft, list[Variant]]:
    variants = [variant for values in _rows(groups) if (variant := maker.made(values))]
    if len(variants) < len(_rows(groups)):
        raise UnfollowedError
    names = [name for name in maker.usual if name in variants[0].values]
    draft = drafted_with(maker, drafter, names, variants)
    used = draft.templates.table.used_settings
    # One that changed nothing here would be ignored at the values where it does.
    return draft if used == names else drafted_with(maker, drafter, used, variants), variants

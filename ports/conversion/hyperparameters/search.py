"""Finding the arguments that one piece of code can follow."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress

from ports.codegen.table import UnfollowedError, UnlikeError
from ports.conversion.hyperparameters.trial_values import (
    AROUND,
    LARGER,
    SMALLER,
    TRIALS,
    Chooser,
    Range,
)
from ports.conversion.hyperparameters.variants import Maker, Variant
from ports.errors import PortsError
from ports.frameworks.writing import Draft
from ports.graph.core import Graph

LARGE_MODEL = 5_000_000  # weights, past which it is tried at smaller sizes if it can be
MAX_ARGUMENTS = 24

Drafter = Callable[[list[Graph]], Draft]


class Search:
    def __init__(self, maker: Maker, drafter: Drafter) -> None:
        self.maker, self.drafter, self.usual = maker, drafter, maker.usual
        weights = sum(weight.array.size for weight in maker.original.graph.weights())
        self.ratios = SMALLER if weights > LARGE_MODEL else AROUND
        self.chooser = Chooser(self.usual, dict.fromkeys(self.usual, Range(self.ratios)))
        self.singles: dict[str, Variant] = {}  # in each, that argument alone differs
        self.followed: list[str] = []
        self.variants: list[Variant] = []

    def run(self) -> None:
        names = list(self.usual)[:MAX_ARGUMENTS]
        free = [Range(self.ratios), Range(LARGER)]
        tied = [name for name in names if not self._vary_alone(name, free)]
        ranges = [
            Range(self.ratios, True),
            Range(self.ratios, True, True),
            Range(LARGER, True, True),
        ]
        self.chooser.ranges |= dict.fromkeys(tied, ranges[0])
        for name in tied:
            self._vary_alone(name, ranges)
        # The largest first: the heads can vary more freely once the width does.
        self._extend(sorted(self.singles, key=self.usual.__getitem__, reverse=True))

    def draft(self, names: list[str], variants: list[Variant]) -> Draft:
        graphs = [self.maker.original.graph, *(variant.graph for variant in variants)]
        for graph, values in zip(graphs, [{}, *(v.values for v in variants)], strict=True):
            graph.model_call.settings = {
                n: v for n, v in (self.usual | values).items() if n in names
            }
        return self.drafter(graphs)

    def _vary_alone(self, name: str, ranges: list[Range]) -> bool:
        """Settle on the first range that the source takes, and say whether there was one."""
        for candidate in ranges:
            self.chooser.ranges[name] = candidate
            if variant := self.maker.variant(self.chooser.trials([name])[0]):
                if self._takes_the_same_steps(name, variant):
                    self.singles[name] = variant
                return True
        return False

    def _takes_the_same_steps(self, name: str, variant: Variant) -> bool:
        try:
            self.draft([name], [variant])
        except (PortsError, UnlikeError):
            return False
        except UnfollowedError:
            return True  # one variant is too few to show every formula
        return True

    def _extend(self, names: list[str]) -> None:
        """Try them all at once, which mostly works; and else each half."""
        if not names:
            return
        together = [*self.followed, *names]
        if joint := self._vary_together(together):
            variants = [*(self.singles[name] for name in together), *joint]
            with suppress(PortsError, UnfollowedError):
                self.draft(together, variants)
                self.followed, self.variants = together, variants
                return
        if len(names) > 1:
            self._extend(names[: len(names) // 2])
            self._extend(names[len(names) // 2 :])

    def _vary_together(self, names: list[str]) -> list[Variant]:
        ranges = self.chooser.ranges
        cautious = {n: dataclasses.replace(ranges[n], tied=True, aligned=True) for n in ranges}
        for chooser in (self.chooser, Chooser(self.usual, cautious)):
            made = (self.maker.variant(values) for values in chooser.trials(names)[1:])
            variants = [variant for variant in made if variant]
            if len(variants) == TRIALS - 1:
                return variants
        return []

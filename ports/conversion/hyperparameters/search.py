"""Finding the arguments that one piece of code can follow."""

import dataclasses
from collections.abc import Callable, Iterator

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


def drafted_with(
    maker: Maker, drafter: Drafter, names: list[str], variants: list[Variant]
) -> Draft:
    """One piece of code for the source and these variants, with those names as its arguments."""
    graphs = [maker.original.graph, *(variant.graph for variant in variants)]
    for graph, values in zip(graphs, [{}, *(v.values for v in variants)], strict=True):
        graph.model_call.settings = {n: v for n, v in (maker.usual | values).items() if n in names}
    return drafter(graphs)


class Search:
    def __init__(self, maker: Maker, drafter: Drafter) -> None:
        self.maker, self.drafter, self.usual = maker, drafter, maker.usual
        weights = sum(weight.array.size for weight in maker.original.graph.weights())
        self.ratios = SMALLER if weights > LARGE_MODEL else AROUND
        self.chooser = Chooser(
            self.usual, dict.fromkeys(self.usual, Range(self.ratios)), maker.lengths
        )
        self.singles: dict[str, Variant] = {}  # in each, that argument alone differs
        self.cleared: set[str] = set()  # of suspicion
        self.followed: list[str] = []
        self.variants: list[Variant] = []

    def run(self) -> None:
        names = list(self.usual)[:MAX_ARGUMENTS]
        free = [Range(self.ratios), Range(LARGER)]
        split = {n for node in self.maker.original.graph.nodes for n in node.op.even_split or ()}
        tied = [n for n in names if self.usual[n] in split or not self._vary_alone(n, free)]
        ranges = [
            Range(self.ratios, True),
            Range(self.ratios, True, True),
            Range(LARGER, True, True),
        ]
        self.chooser.ranges |= dict.fromkeys(tied, ranges[0])
        for name in tied:
            self._vary_alone(name, ranges)
        self._vary_together(list(self.singles))

    def draft(self, names: list[str], variants: list[Variant]) -> Draft:
        return drafted_with(self.maker, self.drafter, names, variants)

    def _vary_alone(self, name: str, ranges: list[Range]) -> bool:
        """Settle on the first range that the source takes, and say whether there was one."""
        for candidate in ranges:
            self.chooser.ranges[name] = candidate
            if variant := self.maker.variant(self.chooser.trials([name])[0]):
                is_plain = not self.maker.feeds_a_rule(variant)
                if (
                    is_plain
                    and self._is_followed(name, [variant])
                    and self._keeps_its_axes(variant)
                ):
                    self.singles[name] = variant
                return True
        return False

    def _is_followed(self, name: str, variants: list[Variant]) -> bool:
        try:
            draft = self.draft([name], variants)
        except (PortsError, UnlikeError):
            return False
        except UnfollowedError:
            return True  # one variant is too few to show every formula
        # One that changed nothing here would be ignored at the values where it does.
        return bool(draft.templates.table.used_settings) or self.maker.is_input_size(name)

    def _keeps_its_axes(self, variant: Variant) -> bool:
        """Whether an argument that sizes an output leaves it that axis at one, unlike `squeeze`."""
        usual = [value.shape for value in self.maker.original.graph.outputs]
        if usual == [value.shape for value in variant.graph.outputs]:
            return True
        smallest = self.maker.variant(dict.fromkeys(variant.values, 1))
        return not smallest or smallest.ranks == variant.ranks

    def _vary_together(self, names: list[str]) -> None:
        """Follow these, less each one that keeps the rest from being followed."""
        while names:
            singles, culprits = [self.singles[name] for name in names], list[str]()
            for joint in self._joint_variants(names):
                try:
                    self.draft(names, singles + joint)
                except UnfollowedError as error:
                    # After the source's row, each argument has one in which it varies alone.
                    culprits = [names[row - 1] for row in error.rows if row <= len(names)]
                    if culprits:
                        break
                except PortsError:
                    continue
                else:
                    self.followed, self.variants = names, singles + joint
                    return
            names.remove(
                min(culprits, key=self.usual.__getitem__) if culprits else self._suspect(names)
            )

    def _suspect(self, names: list[str]) -> str:
        """Where no variant shows whose fault it is: the first that fails at more values alone."""
        for name in names:
            if name not in self.cleared:
                self.cleared.add(name)
                if not any(
                    self._is_followed(name, joint) for joint in self._joint_variants([name])
                ):
                    return name
        return names[-1]

    def _joint_variants(self, names: list[str]) -> Iterator[list[Variant]]:
        """At freely chosen values, and then at ones that are more like the source's."""
        ratios = LARGER if self.ratios == AROUND else self.ratios
        cautious = {
            name: Range(LARGER if own.ratios == LARGER else ratios, tied=True, aligned=True)
            for name, own in self.chooser.ranges.items()
        }
        for chooser in (self.chooser, dataclasses.replace(self.chooser, ranges=cautious)):
            made = (self.maker.variant(values) for values in chooser.trials(names)[1:])
            variants = [variant for variant in made if variant]
            if len(variants) == TRIALS - 1:
                yield variants

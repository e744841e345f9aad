"""Pairing the layers of two models by data flow and weight shapes. Names play no part."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ports.comparison.models import anchors
from ports.comparison.models.anchors import Anchor
from ports.errors import PortsError
from ports.graph.core import Graph

LOOKAHEAD = 8


@dataclass
class Alignment:
    keras: list[Anchor]
    torch: list[Anchor]
    partners: dict[Any, Any] = field(default_factory=dict)  # in both directions
    doubts: list[str] = field(default_factory=list)

    @property
    def pairs(self) -> list[tuple[Anchor, Anchor]]:
        return [(anchor, self.partners[anchor]) for anchor in self.keras if anchor in self.partners]

    def pair(self, keras: Anchor, torch: Anchor) -> None:
        self.partners[keras], self.partners[torch] = torch, keras


def align(keras: Graph, torch: Graph, names: dict[str, str]) -> Alignment:
    """`names` pairs Keras layers with PyTorch modules, where the user has settled that."""
    found = Alignment(anchors.find(keras), anchors.find(torch))
    for keras_name, torch_name in names.items():
        sides = [
            [anchor for anchor in side if anchor.node.origin.name == name]
            for side, name in ((found.keras, keras_name), (found.torch, torch_name))
        ]
        if not all(sides):
            missing = torch_name if sides[0] else keras_name
            raise PortsError(
                f"The map names {missing}, which is no layer with weights in its model."
            )
        for ours, theirs in zip(*sides, strict=False):
            found.pair(ours, theirs)
    Aligner(found).run()
    return found


class Aligner:
    def __init__(self, alignment: Alignment) -> None:
        self.found, self.partners = alignment, alignment.partners
        self.successors: dict[Anchor | int, list[Anchor]] = defaultdict(list)
        for anchor in alignment.torch:
            for earlier in anchor.before or [-1]:
                self.successors[earlier].append(anchor)
        self.places = {anchor: place for place, anchor in enumerate(alignment.torch)}
        self.outlook = functools.cache(self._outlook)

    def run(self) -> None:
        for anchor in sorted(self.found.keras, key=lambda anchor: not anchor.is_major):
            if anchor not in self.partners:
                self._choose(
                    anchor, self._major(anchor) if anchor.is_major else self._minor(anchor)
                )
        # Where the flow lost its way, what is left over still pairs up if nothing else is like it.
        left: dict[Any, list[list[Anchor]]] = defaultdict(lambda: [[], []])
        for side, group in enumerate((self.found.keras, self.found.torch)):
            for anchor in (a for a in group if a not in self.partners and a.is_major):
                left[anchor.family, anchor.sizes][side].append(anchor)
        for ours, theirs in left.values():
            if len(ours) == len(theirs) == 1:
                self.found.pair(ours[0], theirs[0])

    def _mapped(self, items: set[Anchor | int], way: str) -> set[Anchor | int]:
        """The partners of these Keras anchors, looking past those that have none."""
        found, pending, seen = set(), list(items), set(items)
        while pending:
            item = pending.pop()
            if isinstance(item, int) or item in self.partners:
                found.add(self.partners.get(item, item))
            else:
                pending += getattr(item, way) - seen
                seen.update(getattr(item, way))
        return found

    def _next(self, items: Any) -> list[Anchor]:
        following = {a for item in items or [-1] for a in self.successors[item]}
        return sorted(following - self.partners.keys(), key=self.places.__getitem__)

    def _major(self, anchor: Anchor) -> list[Anchor]:
        near = [a for a in self._next(self._mapped(anchor.before, "before")) if a.is_major]
        if exact := _alike(anchor, near):
            return exact
        if any(_alike(later, near) for later in anchor.after if isinstance(later, Anchor)):
            return []  # PyTorch lacks this layer
        further = _alike(anchor, self._next(near)) if near else []
        same_count = len(self.found.keras) == len(self.found.torch)
        kin = [other for other in near if other.family == anchor.family]
        return kin if same_count and kin else further or kin

    def _minor(self, anchor: Anchor) -> list[Anchor]:
        before, after = self._mapped(anchor.before, "before"), self._mapped(anchor.after, "after")
        near = self._next(before)
        # It stands between the same layers, or at least directly after the same one.
        placed = [a for a in near if a.after & after or (before and a.before == before)]
        return _alike(anchor, placed) or [
            a
            for a in placed
            if a.family == anchor.family and (a.before, a.after) == (before, after)
        ]

    def _outlook(self, anchor: Anchor | int, depth: int) -> int:
        """Equal for anchors after which the next `depth` layers are alike."""
        if isinstance(anchor, int):
            return anchor
        later = sorted(self.outlook(item, depth - 1) for item in anchor.after) if depth else []
        return hash((anchor.family, anchor.sizes, *later))

    def _choose(self, anchor: Anchor, candidates: list[Anchor]) -> None:
        if len(candidates) < 2:
            return self.found.pair(anchor, candidates[0]) if candidates else None
        before = self._mapped(anchor.before, "before")
        after = set() if anchor.is_major else self._mapped(anchor.after, "after")

        def score(other: Anchor) -> tuple[Any, ...]:
            settings = ("strides", "dilation", "activation")
            return (
                _overlap(before, other.before) + _overlap(after, other.after),
                anchor.fingerprint == other.fingerprint,
                sum(self.outlook(anchor, d) == self.outlook(other, d) for d in range(LOOKAHEAD)),
                sum(
                    getattr(anchor.node.op, s, 0) == getattr(other.node.op, s, 0) for s in settings
                ),
                anchor.follows == other.follows,
                anchor.role == other.role,
            )

        scores = {other: score(other) for other in candidates}
        best = [other for other in candidates if scores[other] == max(scores.values())]
        self.found.pair(anchor, best[0])
        if len(names := dict.fromkeys(other.node.origin.name for other in best)) > 1:
            self.found.doubts.append(
                f"which of {', '.join(names)} is {anchor.node.origin.name}: the first was taken, "
                "and --map settles it"
            )


def _alike(anchor: Anchor, others: list[Anchor]) -> list[Anchor]:
    return [a for a in others if (a.family, a.sizes) == (anchor.family, anchor.sizes)]


def _overlap(a: set[Any], b: set[Any]) -> float:
    return len(a & b) / max(len(a | b), 1)

"""Pairing the anchors of two graphs by data flow and weight shapes. Names play no part."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ports.comparison.models.anchors import Anchor, Neighbour, find_anchors
from ports.comparison.models.sides import Sides
from ports.errors import PortsError
from ports.graph.core import Graph

LOOKAHEAD = 8  # how many layers further on may decide between two candidates
NO_INPUT = -1  # stands before an anchor that no input feeds, such as a bare parameter
TELLING_SETTINGS = ("strides", "dilation", "activation")


@dataclass
class Alignment:
    keras: list[Anchor]
    torch: list[Anchor]
    partners: dict[Anchor, Anchor] = field(default_factory=dict)  # in both directions
    doubts: list[str] = field(default_factory=list)  # for the report, where a tie was broken

    @property
    def pairs(self) -> list[Sides[Anchor]]:
        paired = (anchor for anchor in self.keras if anchor in self.partners)
        return [Sides(anchor, self.partners[anchor]) for anchor in paired]

    def pair(self, keras: Anchor, torch: Anchor) -> None:
        self.partners[keras] = torch
        self.partners[torch] = keras


def align(graphs: Sides[Graph], layer_map: dict[str, str]) -> Alignment:
    """`layer_map` pairs Keras layers with PyTorch modules, where the user has settled that."""
    alignment = Alignment(find_anchors(graphs.keras), find_anchors(graphs.torch))
    for keras_name, torch_name in layer_map.items():
        in_keras = _named(keras_name, alignment.keras)
        in_torch = _named(torch_name, alignment.torch)
        for keras, torch in zip(in_keras, in_torch, strict=False):
            if keras.family != torch.family:
                kinds = type(keras.node.op).__name__, type(torch.node.op).__name__
                raise PortsError(
                    f"The map pairs {keras_name} ({kinds[0]}) with {torch_name} ({kinds[1]}), "
                    "which is another kind of layer."
                )
            alignment.pair(keras, torch)
    Aligner(alignment).run()
    return alignment


def _named(name: str, anchors: list[Anchor]) -> list[Anchor]:
    """A layer that is called twice, or that was split, has several anchors."""
    found = [anchor for anchor in anchors if anchor.name == name]
    if not found:
        raise PortsError(f"The map names {name}, which is no layer with weights in its model.")
    return found


class Likeness(NamedTuple):
    """How well a PyTorch anchor matches a Keras one. A field only breaks ties in those above it."""

    shared_neighbours: float
    same_weights: bool
    same_role: bool
    depths_alike: int
    settings_alike: int
    same_next_ops: bool
    same_operands: bool


class Aligner:
    """Goes down the Keras graph, and looks for each anchor's partner after those of its sources."""

    def __init__(self, alignment: Alignment) -> None:
        self.alignment = alignment
        self.partners = alignment.partners
        self.torch_order = {anchor: index for index, anchor in enumerate(alignment.torch)}
        self.torch_successors: dict[Neighbour, list[Anchor]] = defaultdict(list)
        for anchor in alignment.torch:
            for earlier in anchor.before or [NO_INPUT]:
                self.torch_successors[earlier].append(anchor)
        self.downstream_hash = functools.cache(self._downstream_hash)

    def run(self) -> None:
        for anchor in self.alignment.keras:
            if anchor.is_major and anchor not in self.partners:
                self._pair_with_best(anchor, self._candidates_for_major(anchor))
        for anchor in self.alignment.keras:
            if not anchor.is_major and anchor not in self.partners:
                self._pair_with_best(anchor, self._candidates_for_minor(anchor))
        self._pair_leftovers()

    def _pair_leftovers(self) -> None:
        """Where the data flow gave no partner, two still pair up if nothing else is like them."""
        in_keras = self._unpaired_majors(self.alignment.keras)
        in_torch = self._unpaired_majors(self.alignment.torch)
        for anchor in in_keras:
            candidates = _alike(anchor, in_torch)
            if len(candidates) == 1 and len(_alike(anchor, in_keras)) == 1:
                self.alignment.pair(anchor, candidates[0])

    def _unpaired_majors(self, anchors: list[Anchor]) -> list[Anchor]:
        return [anchor for anchor in anchors if anchor.is_major and anchor not in self.partners]

    def _partners_before(self, anchor: Anchor) -> set[Neighbour]:
        return self._nearest_partners(anchor, lambda each: each.before)

    def _partners_after(self, anchor: Anchor) -> set[Neighbour]:
        return self._nearest_partners(anchor, lambda each: each.after)

    def _nearest_partners(
        self, anchor: Anchor, neighbours_of: Callable[[Anchor], set[Neighbour]]
    ) -> set[Neighbour]:
        """The PyTorch partners of a Keras anchor's neighbours, looking past any that have none."""
        found: set[Neighbour] = set()
        seen = set(neighbours_of(anchor))
        pending = list(seen)
        while pending:
            neighbour = pending.pop()
            if isinstance(neighbour, int):  # an input or an output has one index in both graphs
                found.add(neighbour)
            elif neighbour in self.partners:
                found.add(self.partners[neighbour])
            else:
                pending += neighbours_of(neighbour) - seen
                seen |= neighbours_of(neighbour)
        return found

    def _unpaired_after(self, sources: Collection[Neighbour]) -> list[Anchor]:
        """The PyTorch anchors that follow these directly and are still free, in graph order."""
        following: set[Anchor] = set()
        for source in sources or [NO_INPUT]:
            following.update(self.torch_successors[source])
        return sorted(following - self.partners.keys(), key=lambda each: self.torch_order[each])

    def _candidates_for_major(self, anchor: Anchor) -> list[Anchor]:
        following = self._unpaired_after(self._partners_before(anchor))
        nearest = [other for other in following if other.is_major]
        if not nearest:
            return []
        if exact := _alike(anchor, nearest):
            return exact
        if any(_alike(later, nearest) for later in anchor.after if isinstance(later, Anchor)):
            return []  # PyTorch lacks this layer
        # Either PyTorch's layer has the wrong size, or an extra one stands before it.
        wrong_size = [other for other in nearest if other.family == anchor.family]
        if wrong_size and len(self.alignment.keras) == len(self.alignment.torch):
            return wrong_size
        return _alike(anchor, self._unpaired_after(nearest)) or wrong_size

    def _candidates_for_minor(self, anchor: Anchor) -> list[Anchor]:
        before, after = self._partners_before(anchor), self._partners_after(anchor)
        # It stands between the same layers, or at least directly after the same ones.
        in_place = [
            other
            for other in self._unpaired_after(before)
            if other.after & after or (before and other.before == before)
        ]
        if exact := _alike(anchor, in_place):
            return exact
        return [
            other
            for other in in_place
            if other.family == anchor.family and other.before == before and other.after == after
        ]

    def _pair_with_best(self, anchor: Anchor, candidates: list[Anchor]) -> None:
        if not candidates:
            return
        best = self._most_alike(anchor, candidates) if len(candidates) > 1 else candidates
        self.alignment.pair(anchor, best[0])
        names = dict.fromkeys(other.name for other in best)
        if len(names) > 1:
            self.alignment.doubts.append(
                f"which of {', '.join(names)} is {anchor.name}: the first was taken, "
                "and --map settles it"
            )

    def _most_alike(self, anchor: Anchor, candidates: list[Anchor]) -> list[Anchor]:
        before = self._partners_before(anchor)
        # What follows a major anchor has no partners yet.
        after = set() if anchor.is_major else self._partners_after(anchor)
        scores = {
            other: Likeness(
                shared_neighbours=_overlap(before, other.before) + _overlap(after, other.after),
                same_weights=anchor.checksum == other.checksum,
                same_role=anchor.route.role == other.route.role,
                depths_alike=self._count_depths_alike(anchor, other),
                settings_alike=_count_settings_alike(anchor, other),
                same_next_ops=anchor.route.ops == other.route.ops,
                same_operands=anchor.route.operands == other.route.operands,
            )
            for other in candidates
        }
        highest = max(scores.values())
        return [other for other in candidates if scores[other] == highest]

    def _count_depths_alike(self, keras: Anchor, torch: Anchor) -> int:
        hash_of = self.downstream_hash
        return len([n for n in range(LOOKAHEAD) if hash_of(keras, n) == hash_of(torch, n)])

    def _downstream_hash(self, start: Neighbour, depth: int) -> int:
        """Equal for anchors that are alike, and after which the next `depth` layers are too."""
        if isinstance(start, int):
            return start
        following = start.after if depth else set()
        hashes = sorted(self.downstream_hash(later, depth - 1) for later in following)
        return hash((start.family, start.sizes, *hashes))


def _alike(anchor: Anchor, others: list[Anchor]) -> list[Anchor]:
    return [other for other in others if other.is_like(anchor)]


def _count_settings_alike(keras: Anchor, torch: Anchor) -> int:
    alike = [
        name
        for name in TELLING_SETTINGS
        if getattr(keras.node.op, name, None) == getattr(torch.node.op, name, None)
    ]
    return len(alike)


def _overlap(a: set[Neighbour], b: set[Neighbour]) -> float:
    """The Jaccard index."""
    return len(a & b) / max(len(a | b), 1)

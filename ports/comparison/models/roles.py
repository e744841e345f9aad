"""Pairing a Keras model's inputs and outputs with those of a `transformers` model.

That has more inputs than it needs, in an order of its own, so positions say nothing. Two are
partners by the user's map, by their name, or as the only ones on each side that play some role.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ports import sources
from ports.comparison.models.flow import fed_by
from ports.comparison.models.follower import Follower
from ports.comparison.models.padding import Padding
from ports.comparison.models.sides import Sides
from ports.errors import PortsError
from ports.frameworks.adapter import TORCH
from ports.frameworks.source import Source
from ports.frameworks.torch.huggingface import is_pretrained
from ports.graph.core import Graph, Value
from ports.ops.dense import Embedding
from ports.ops.elementwise import Cast, Elementwise
from ports.ops.indexing import Gather, Index, OneHot
from ports.ops.shape import Reshape, Transpose
from ports.sources.given import Given
from ports.sources.reading import outline_of

T = TypeVar("T")


@dataclass(frozen=True)
class Role:
    """What a model does with an input."""

    rank: int
    is_float: bool
    table: int | None  # the number of rows that it picks from, if it holds ids
    outputs: int  # how many it feeds: an encoder's inputs feed more than its decoder's


# The traits by which two are paired, the most telling first.
INPUT_TRAITS: list[Callable[[Role], Hashable]] = [
    lambda role: (role.rank, role.table),
    lambda role: (role.rank, role.table, role.is_float),
    lambda role: (role.rank, role.table, role.outputs),
    lambda role: (role.rank, role.table is None),
]
OUTPUT_TRAITS: list[Callable[[np.ndarray], Hashable]] = [
    lambda array: tuple(sorted(array.shape)),  # in either layout
    lambda array: array.ndim,
]


class Roles:
    def __init__(
        self,
        torch: sources.Opened,
        keras: Source,
        graph: Graph,
        given: Given,
        asked: dict[str, str],
    ) -> None:
        """`graph` is the Keras model's, and `asked` is the user's map."""
        self.graph, self.asked = graph, asked
        names = keras.input_naming.names if keras.input_naming.keyed else None
        self.keras_names = names or [value.name for value in graph.inputs]
        takes = inspect.signature(torch.model.forward).parameters
        self.inputs = self._known(self.keras_names, takes)
        self.outputs: dict[str, str] = {}

        arrays = given.arrays
        is_users = isinstance(arrays, dict) and arrays.keys() <= takes.keys()
        self.example = arrays if is_users and isinstance(arrays, dict) else _own_example(torch)
        if len(self.inputs) < len(self.keras_names):
            self.inputs = self._pair_inputs(torch, self.inputs)
        self.left_out = [name for name in self.example if name not in self.inputs.values()]
        self.given = self._for_keras(given, is_users)

    @staticmethod
    def are_needed(torch: sources.Opened) -> bool:
        return is_pretrained(torch.model)

    @property
    def renamed(self) -> dict[str, str]:
        """The pairs whose names differ. A model's only output has nothing else to go with."""
        pairs = self.inputs | (self.outputs if len(self.graph.outputs) > 1 else {})
        return {keras: torch for keras, torch in pairs.items() if keras != torch}

    @property
    def padding(self) -> Padding | None:
        """Of two masks, it is not known which a tensor goes by."""
        names = list(self.inputs.values())
        masks = [place for place, name in enumerate(names) if name.endswith("attention_mask")]
        if len(masks) != 1 or "decoder_input_ids" in names or self.graph.inputs[masks[0]].rank != 2:
            return None
        return Padding(self.graph.inputs[masks[0]], masks[0])

    def _known(self, keras: list[str], torch: Collection[str]) -> dict[str, str]:
        """The pairs that the map makes, or a name that both have."""
        known = {name: self.asked.get(name, name) for name in keras}
        for name, partner in known.items():
            if name in self.asked and partner not in torch:
                raise PortsError(f"The map pairs {name} with {partner}, which PyTorch lacks.")
            if [*known.values()].count(partner) > 1:
                raise PortsError(f"The map gives {partner} two partners.")
        return {name: partner for name, partner in known.items() if partner in torch}

    def _pair_inputs(self, torch: sources.Opened, known: dict[str, str]) -> dict[str, str]:
        given = Given(None, self.example)
        source = sources.source_of(torch, given)
        roles = Sides(
            _roles(self.keras_names, self.graph),
            _roles(source.input_naming.names, outline_of(source, given)),
        )
        pairs, rest = _paired(roles, known, INPUT_TRAITS)
        if rest.keras and rest.torch:
            raise _in_doubt("inputs", rest)
        if rest.keras:
            raise PortsError(
                f"No input of the PyTorch model was found for Keras's {', '.join(rest.keras)}.",
                f'Name it with --map, as in {{"{rest.keras[0]}": "its_partner"}}.',
            )
        if rest.torch:
            raise PortsError(
                f"The PyTorch model takes {', '.join(rest.torch)}, and the Keras model has no "
                "such input.",
                f"To compare them without, give an --example of only {', '.join(pairs.values())}.",
            )
        return {name: pairs[name] for name in self.keras_names}

    def _for_keras(self, given: Given, is_users: bool) -> Given:
        """The example in the order of Keras's inputs. Made-up inputs would not be like text."""
        if not self.example.keys() >= {*self.inputs.values()}:
            return given
        arrays = [self.example[name] for name in self.inputs.values()]
        given = copy.copy(given)
        if is_users and isinstance(given.arrays, dict):  # which may have another layout by now
            given.arrays = [given.arrays[name] for name in self.inputs.values()]
        elif not given.specs and all(array.ndim == 2 for array in arrays):
            roles = _roles(self.keras_names, self.graph).values()
            given.arrays = [*map(_fitted, arrays, self.graph.inputs, roles)]
        return given

    def pair_outputs(self, follower: Follower, arrays: list[np.ndarray]) -> None:
        """Give the follower the order of its outputs, going by what both give on these inputs."""
        keras, torch = follower.leader, follower.source
        given = keras.run(arrays), torch.run(follower.adapt_inputs(arrays))
        names = Sides(keras.output_naming.names, torch.output_naming.names)
        outputs = Sides(*(dict(zip(n, x, strict=True)) for n, x in zip(names, given, strict=True)))
        pairs, rest = _paired(outputs, self._known(*names), OUTPUT_TRAITS)
        if keras.output_naming.keyed and min(map(len, rest)) > 1:
            raise _in_doubt("outputs", rest)
        pairs |= zip(*rest, strict=False)
        order = [pairs[name] for name in names.keras if name in pairs]
        order += [name for name in names.torch if name not in order]
        follower.take_outputs([names.torch.index(name) for name in order])
        self.outputs = pairs


def _own_example(torch: sources.Opened) -> dict[str, np.ndarray]:
    return TORCH.own_example(torch.model) or {}


def _fitted(array: np.ndarray, value: Value, role: Role) -> np.ndarray:
    """At the length that the input may be fixed to, and with ids that its table has."""
    length = value.shape[-1] or array.shape[1]
    array = array[:, np.arange(length) * array.shape[1] // length]
    return array % role.table if role.table else array


def _paired(
    items: Sides[Mapping[str, T]], known: dict[str, str], traits: list[Callable[[T], Hashable]]
) -> tuple[dict[str, str], Sides[list[str]]]:
    """PyTorch's name for each of Keras's, and the names that are left on each side."""
    pairs = dict(known)

    def rest() -> Sides[list[str]]:
        keras = [name for name in items.keras if name not in pairs]
        return Sides(keras, [name for name in items.torch if name not in pairs.values()])

    for trait in traits:
        left = rest()
        for name in left.keras:
            wanted = trait(items.keras[name])
            keras = [other for other in left.keras if trait(items.keras[other]) == wanted]
            torch = [other for other in left.torch if trait(items.torch[other]) == wanted]
            if len(keras) == len(torch) == 1:
                pairs[name] = torch[0]
    return pairs, rest()


def _in_doubt(what: str, rest: Sides[list[str]]) -> PortsError:
    return PortsError(
        f"Nothing tells which of PyTorch's {what} ({', '.join(rest.torch)}) goes with which of "
        f"Keras's ({', '.join(rest.keras)}).",
        f'Pair them with --map, as in {{"{rest.keras[0]}": "its_partner"}}.',
    )


def _roles(names: list[str], graph: Graph) -> dict[str, Role]:
    return {
        name: Role(
            value.rank,
            value.dtype.startswith("float"),
            _table_of(value, graph),
            len(fed_by([value], graph).intersection(graph.outputs)),
        )
        for name, value in zip(names, graph.inputs, strict=True)
    }


def _table_of(value: Value, graph: Graph) -> int | None:
    """Only its own values count as ids, and not positions that are counted from a mask."""
    ids = {value}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Embedding | OneHot) and node.inputs[0] in ids:
            return op.depth if isinstance(op, OneHot) else len(op.table.array)
        if isinstance(op, Gather) and node.inputs[1] in ids:
            return node.inputs[0].shape[op.axis]
        is_moved = isinstance(op, Cast | Index | Reshape | Transpose) and node.inputs[0] in ids
        if is_moved or (op == Elementwise("SelectV2") and ids.intersection(node.inputs[1:])):
            ids.update(node.outputs)
    return None

"""The batches that a port is checked on in training, each with a made-up gradient to pass back."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from ports.checking.cases import BATCH_COST, Case, Cases
from ports.conversion.allowances import values_per_channel
from ports.frameworks.rehearsal import Adjustment, Arrays, Cotangents
from ports.frameworks.writing import Port
from ports.graph.text import is_text
from ports.ops.elementwise import Elementwise
from ports.ops.norm import BatchNorm

LARGE_MODEL = 1_000_000  # trainable parameters, past which a pass is dear
COTANGENT_SIZES = (1e4, 1e-2)  # a hook may clip what is large, or drop what is small
SINGULAR_AT_ZERO = ("Sqrt", "Rsqrt", "Pow", "Log", "Reciprocal", "Atan2")
STRETCH, SHRINK = 8, 1 / 64


@dataclass(frozen=True)
class Trial:
    arrays: Arrays
    cotangents: Cotangents
    adjustments: tuple[Adjustment, ...] = ()

    def as_ported(self, port: Port) -> tuple[Arrays, Cotangents, tuple[Adjustment, ...]]:
        given = zip(self.cotangents, port.output_orders, strict=True)
        cotangents = [None if array is None else array.transpose(order) for array, order in given]
        return [*map(np.transpose, self.arrays, port.input_orders)], cotangents, self.adjustments


def batches_for(port: Port, cases: Cases) -> list[Case]:
    if port.trainable_parameters <= LARGE_MODEL:
        return cases.for_training()
    case = cases[1]
    if case.cost > BATCH_COST and cases.indices.rows_are_samples and _two_rows_suffice(cases):
        return [Case([x[:2] for x in case.arrays], [y[:2] for y in case.outputs])]
    return [case]


def _two_rows_suffice(cases: Cases) -> bool:
    """Whether the first two rows of the second case make a batch that shows as much as all."""
    for node in cases.graph.all_nodes():
        # Two values are normalised to -1 and 1 whatever they are, so no gradient gets through.
        if isinstance(node.op, BatchNorm) and values_per_channel(node.op, node.inputs[0], 2) <= 2:
            return False
    small, large = cases[0], cases[1]
    for one, several in zip(small.outputs, large.outputs, strict=False):
        has_rows = one.shape[:1] == (1,) and several.shape[:1] == (len(large.arrays[0]),)
        if not has_rows or one.shape[1:] != several.shape[1:]:
            return False
    return cases.graph.signature.admits([x[:2].shape for x in large.arrays])


def ordinary(batches: list[Case]) -> list[Trial]:
    pairs = zip(batches, COTANGENT_SIZES, strict=False)
    return [Trial(case.arrays, _cotangents(case, size)) for case, size in pairs]


def with_a_row_of_zeros(port: Port, case: Case) -> list[Trial]:
    """None for a large model that has no step whose slope is infinite there.

    A tokenizer's mask stays, since no text is all padding.
    """
    nodes = port.plan.graph.all_nodes()
    names = (node.op.name for node in nodes if isinstance(node.op, Elementwise))
    if port.trainable_parameters > LARGE_MODEL and set(names).isdisjoint(SINGULAR_AT_ZERO):
        return []
    arrays = [
        x if is_text(x) or value.name.endswith("attention_mask") else _with_zeros_first(x)
        for x, value in zip(case.arrays, port.plan.graph.inputs, strict=True)
    ]
    return [Trial(arrays, _cotangents(case, 1))]


def _with_zeros_first(array: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(array[:1]), array[1:]])


def stretched(trial: Trial) -> Trial:
    """With far larger inputs and weights: a gradient may be the true one only near zero."""
    return dataclasses.replace(trial, adjustments=(functools.partial(_scaled, STRETCH),))


def shrunk(trial: Trial) -> Trial:
    """With far smaller ones, at which nothing saturates."""
    return dataclasses.replace(trial, adjustments=(functools.partial(_scaled, SHRINK),))


def _scaled(factor: float, array: np.ndarray) -> np.ndarray:
    """Whole numbers stay, since they may be ids, masks or padding."""
    return np.where(array == np.round(array), array, factor * array).astype(array.dtype)


def _cotangents(case: Case, size: float) -> Cotangents:
    """Each output counts alike, however large it is."""
    random = np.random.default_rng(0)
    return [
        np.asarray(size * random.standard_normal(y.shape) / np.abs(y).max(initial=1), y.dtype)
        if y.dtype.kind == "f"
        else None
        for y in case.outputs
    ]

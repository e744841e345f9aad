"""Sizes that follow the values in a tensor, as those of `x[mask]` and `x[: lengths.max()]` do.

Every trace runs on ones, where such a size may look fixed, or like the batch's. So each gets a
variable of its own, and made-up lengths that no other axis has.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ports.frameworks.structures import mapped
from ports.frameworks.torch.events import Event, Ref, sizes_of_results
from ports.frameworks.torch.guards import Guards
from ports.frameworks.torch.lengths import Length
from ports.frameworks.torch.shapes.probing import Probes
from ports.frameworks.torch.shapes.rules import Context, Sizes
from ports.graph.formulas import Applied, Counted, Formula, Values

# Which positional arguments are sizes, where PyTorch also takes a tensor of one integer.
SIZE_ARGUMENTS = {
    **dict.fromkeys(("arange", "zeros", "ones", "empty", "eye", "rand", "randn"), slice(None)),
    **dict.fromkeys(("view", "reshape", "expand", "repeat", "tile", "unflatten"), slice(1, None)),
    **dict.fromkeys(("narrow", "new_zeros", "new_ones", "new_empty"), slice(1, None)),
    **dict.fromkeys(("topk", "new_full", "pad"), slice(1, 2)),
    "full": slice(1),
}
SIZE_KEYWORDS = ("size", "shape", "start", "end", "length", "k")
FINDING = ("nonzero", "argwhere", "where")  # of one tensor, they give its true places
MADE_UP_UNIT = 60  # which a reshape can divide in many ways


def with_lengths(
    name: str, args: Any, kwargs: dict[str, Any], guards: Guards, ref_of: Callable[[Any], Any]
) -> tuple[Any, dict[str, Any]]:
    """A call's arguments, with a symbol for each tensor that stands for a size."""

    def length(item: Any) -> object:
        is_scalar = isinstance(item, torch.Tensor) and not item.dim()
        if not is_scalar or _is_constant(ref := ref_of(item)) or "int" not in ref.dtype:
            return item
        return Length(guards, guards.counted(int(item), (ref, "value")), ref, None)

    def with_ends(item: object) -> object:
        return mapped(length, item) if isinstance(item, slice) else item

    if name in ("getitem", "setitem"):
        x, index, *value = args
        index = tuple(map(with_ends, index)) if isinstance(index, tuple) else with_ends(index)
        return (x, index, *value), kwargs
    if places := SIZE_ARGUMENTS.get(name):
        args = list(args)
        args[places] = mapped(length, args[places])
        named = {key: mapped(length, kwargs[key]) for key in SIZE_KEYWORDS if key in kwargs}
        return tuple(args), kwargs | named
    return args, kwargs


def sizes_after(event: Event, args: Any, context: Context, probes: Probes) -> list[Sizes]:
    """Of any call's results. `args` are its real positional arguments."""
    guards, refs = context.guards, event.refs
    finds = event.name in FINDING and len(args) <= 1 and len(refs) == 1
    if (finds or event.name in ("masked_select", "bincount")) and not all(map(_is_constant, refs)):
        count = guards.counted(context.shapes[0][0], refs[0] if finds else event)
        return [(count, *map(Formula.of, shape[1:])) for shape in context.shapes]
    if event.name == "getitem" and len(refs) > 1:
        index = _without_masks(event.args[1], args[1], guards)
        event = dataclasses.replace(event, args=(event.args[0], index))
    found = sizes_of_results(event, context, probes)
    # A selection that is empty in this trace need not be in another, nor what is made of it.
    counts = (size for ref in refs for size in ref.sizes if size.follows_values)
    if empty := next((size for size in counts if not context.sample(size)), None):
        found = [tuple(empty if size.constant == 0 else size for size in each) for each in found]
    return [tuple(_plain(size, context) for size in sizes) for sizes in found]


def _is_constant(ref: Ref) -> bool:
    return ref.array is not None and not ref.follows_sizes


def _without_masks(index: Any, real: Any, guards: Guards) -> tuple[object, ...]:
    """An index that gives the same sizes: each mask is an index tensor for each of its axes."""
    pairs = zip(index, real, strict=True) if isinstance(index, tuple | list) else [(index, real)]
    items: list[object] = []
    for item, tensor in pairs:
        if isinstance(item, slice):
            items.append(mapped(_number, item))
        elif isinstance(item, Ref) and item.dtype in ("bool", "uint8") and item.shape:
            count = int(tensor.count_nonzero())
            size = Formula.of(count) if _is_constant(item) else guards.counted(count, item)
            items += [Ref((count,), (size,), "int64", None, item.number)] * len(item.shape)
        else:
            items.append(item)
    return tuple(items)


def _number(end: object) -> object:
    return end.array.item() if isinstance(end, Ref) and end.array is not None else end


def _plain(size: Formula, context: Context) -> Formula:
    """`min(count, length)` gets its own variable, since it would be `length` at made-up counts."""
    limits = (v for v in size.variables() if isinstance(v, Applied) and v.function != "//")
    if size.follows_values and any(limits):
        return context.guards.counted(context.sample(size), size)
    return size


def example_shape(ref: Ref, lengths: Values, turn: int) -> tuple[int, ...]:
    """Its shape in the trace of these `lengths`, but with made-up counts that differ each turn."""
    if not any(size.follows_values for size in ref.sizes):
        return ref.shape
    counts = (variable for variable in lengths if isinstance(variable, Counted))
    made_up = dict(lengths)
    for number, count in enumerate(counts, start=turn + 1):
        made_up[count] = MADE_UP_UNIT * number
    return tuple(size.at(made_up) for size in ref.sizes)

"""TensorFlow's `TensorArray`. It is followed while the model is read, and the port has none."""

from dataclasses import dataclass, field

from ports.graph.core import SIZE, Size, Unsupported, Value
from ports.graph.formulas import Formula
from ports.ops.elementwise import Cast
from ports.ops.indexing import Gather, along
from ports.ops.loop_ranges import Formulas
from ports.ops.registry import Call, RefusedError, reads, sizes
from ports.ops.shape import joined
from ports.ops.sizes import lengths_of, packed

OTHER_USES = """
    Concat ConcatV2 ConcatLists ElementShape Gather PopBack PushBack PushBackBatch Resize Scatter
    ScatterV2 ScatterIntoExistingList Split
"""
ONLY_THESE = "a TensorArray is ported only where it is written, read, stacked and unstacked"


@dataclass(eq=False)
class TensorArray(Value):
    """It holds either the rows of a tensor, or items that were written one by one."""

    size: Size = 0
    rows: Value | None = None
    items: dict[Formula, tuple[Size, Value]] = field(default_factory=dict)  # with their places
    grows: bool = False


def tensor_array(call: Call, size: Size, rows: Value | None = None) -> TensorArray:
    """Any op that takes it for a tensor is refused, by way of its node."""
    node = call.add(Unsupported(ONLY_THESE), shape=(), dtype="variant").node
    assert node
    array = TensorArray((), "variant", node=node, size=size, rows=rows)
    node.outputs = (array,)
    return array


def with_items(
    call: Call, array: TensorArray, items: dict[Formula, tuple[Size, Value]]
) -> TensorArray:
    changed = tensor_array(call, array.size)
    changed.items, changed.grows = array.items | items, array.grows
    return changed


def as_tensor(call: Call, value: Value, dtype: str) -> Value:
    """For what may be the size of an open axis."""
    if value.constant is not None and value.constant.dtype == object:
        raise RefusedError("its loop hands on a list of open sizes")
    return call.add(Cast(dtype), value, shape=(), dtype=dtype) if value.dtype == SIZE else value


def followed(value: Value) -> TensorArray:
    if isinstance(value, TensorArray):
        return value
    op = value.node and value.node.op
    raise RefusedError(op.reason if isinstance(op, Unsupported) else ONLY_THESE)


def is_size(value: Value) -> bool:
    is_whole = value.constant is not None and value.dtype.startswith("int") and not value.rank
    return is_whole or value.dtype == SIZE


@reads("tf.TensorListReserve")
def empty(call: Call) -> Value:
    count = call.inputs[1]
    return tensor_array(call, sizes(count)[0] if is_size(count) else count)


@reads("tf.TensorListFromTensor")
def unstack(call: Call) -> Value:
    return tensor_array(call, lengths_of(call, call.x)[0], call.x)


@reads("tf.TensorListLength")
def length(call: Call) -> Value:
    array = followed(call.x)
    return packed(lengths_of(call, _stacked(call, array))[0] if array.grows else array.size)


@reads("tf.TensorListGetItem")
def read(call: Call) -> Value:
    array, place = followed(call.x), call.inputs[1]
    if array.rows:
        if is_size(place):
            return along(call, array.rows, 0, sizes(place)[0])
        return call.add(Gather(0), array.rows, place)
    formula = Formulas(call.graph).of_size(place)
    # A later write may have gone to the same place, unless the two are a fixed distance apart.
    if formula not in array.items or any((key - formula).constant is None for key in array.items):
        raise RefusedError(
            "it reads a TensorArray while it fills it; keep that value in a loop variable"
        )
    return array.items[formula][1]


@reads("tf.TensorListSetItem")
def write(call: Call, *, resize_if_index_out_of_bounds: bool = False) -> Value:
    array, place, item = followed(call.x), *call.inputs[1:]
    if array.rows or not is_size(place):
        raise RefusedError(
            "it writes to a TensorArray that is full, or at a place that a tensor's values decide"
        )
    written = sizes(place)[0], as_tensor(call, item, "int32")
    changed = with_items(call, array, {Formulas(call.graph).of_size(place): written})
    changed.grows |= resize_if_index_out_of_bounds
    return changed


@reads("tf.TensorListStack", ignored=("num_elements",))
def stack(call: Call) -> Value:
    return _stacked(call, followed(call.x))


def _stacked(call: Call, array: TensorArray) -> Value:
    if array.rows:
        return array.rows
    places = [Formula.of(place) for place in range(len(array.items))]
    is_full = array.size == len(places) or (array.grows and array.size == 0)
    if not (places and is_full and set(places) == array.items.keys()):
        raise RefusedError("it stacks a TensorArray that it has not filled")
    return joined(call, [array.items[place][1] for place in places], 0, stack=True)


@reads("tf.EmptyTensorList", *(f"tf.TensorList{name}" for name in OTHER_USES.split()))
def other_use(call: Call) -> Value:
    raise RefusedError(ONLY_THESE)

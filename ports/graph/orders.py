"""Orders of axes. (0, 3, 1, 2) is a channels-last image that is held channels first."""

Order = tuple[int, ...]  # the source's axes, as the other side holds them


def source_order(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int, channels: int = -1) -> Order:
    channels %= rank
    return (0, channels, *(axis for axis in range(1, rank) if axis != channels))


def channels_last(rank: int, channels: int = 1) -> Order:
    return (*(axis for axis in range(rank) if axis != channels), channels)


def written_axis(place: int, rank: int) -> int:
    """-1 for the last of more than two axes, so that a reader need not count them."""
    return -1 if rank > 2 and place == rank - 1 else place


def without(order: Order, axes: list[int] | tuple[int, ...]) -> Order:
    """The order that is left when these source axes are gone."""
    kept = [axis for axis in order if axis not in axes]
    return tuple(sorted(kept).index(axis) for axis in kept)

"""Differences in what becomes of a pixel's value."""

from collections.abc import Callable, Iterator

import numpy as np

from ports.comparison.preprocessing.colour import GREY_ROUNDING, Colour
from ports.comparison.preprocessing.pipeline import TOLERANCE, error
from ports.comparison.preprocessing.traits import finding
from ports.report.causes import Cause
from ports.report.result import Finding

GREY_FIX = 'Convert with Pillow in both, before resizing: `convert("L")`, or `convert("RGB")`.'


def colour_causes(a: Colour, b: Colour) -> Iterator[Finding]:
    same_channels = len(a.mix) == len(b.mix)
    comparable = same_channels or 1 in (len(a.mix), len(b.mix))
    # The largest share of an output channel that comes from another colour.
    mixing = np.abs(a.mix - b.mix).sum(1).max() / 2 if comparable else np.inf
    if a.is_grey or b.is_grey:
        if not same_channels or mixing > GREY_ROUNDING:
            message = f"A gives {_channels(a)}, and B {_channels(b)}."
            yield finding(Cause.GREYSCALE, message, GREY_FIX, mixing)
    elif a.order != b.order:
        order = [b.order.index(channel) for channel in a.order]
        fix = f"Take B's channels in the order `{order}`."
        yield finding(Cause.CHANNEL_ORDER, f"A gives {a.order}, and B {b.order}.", fix, mixing)
    if comparable:
        yield from _range_causes(a, b)


def _range_causes(a: Colour, b: Colour) -> Iterator[Finding]:
    """Differences in what black and white become."""
    bound = GREY_ROUNDING if a.is_grey or b.is_grey else TOLERANCE
    size = _error_in(a, b, lambda colour: [colour.black, colour.black + colour.span])
    if size <= bound:
        return
    if _only_scales(a, bound) and _only_scales(b, bound):
        yield _of_pixel_scale(a.span[0], b.span[0], size)
        return
    if a.divisor != b.divisor:
        yield _of_pixel_scale(255 / a.divisor, 255 / b.divisor, size)
        if _error_in(a, b, lambda colour: [colour.mean, colour.std]) <= bound:
            return
    message = f"A computes {_formula(a)}, and B {_formula(b)}, of pixels x from 0 to 255."
    fix = f"Make B's scaling and normalising come to `{_formula(a)}`."
    yield finding(Cause.NORMALIZATION, message, fix, size)


def _only_scales(colour: Colour, bound: float) -> bool:
    """Whether black stays zero, and every channel has one factor."""
    return bool(np.abs(colour.black).max() + np.ptp(colour.span) < bound * colour.span.max())


def _of_pixel_scale(white_a: float, white_b: float, size: float) -> Finding:
    message = f"Before any mean and std, white is {white_a:.5g} in A, and {white_b:.5g} in B."
    factor = f"* {white_a / white_b:.5g}" if white_a > white_b else f"/ {white_b / white_a:.5g}"
    return finding(Cause.PIXEL_SCALE, message, f"Scale B's pixels: `x {factor}`.", size)


def _error_in(a: Colour, b: Colour, per_channel: Callable[[Colour], list[np.ndarray]]) -> float:
    """Channels may be swapped before or after normalising, and neither is a second fault."""
    of_a, of_b = np.broadcast_arrays(np.array(per_channel(a)), np.array(per_channel(b)))
    as_they_are = error(of_a, of_b)
    if a.is_grey or b.is_grey:
        return as_they_are
    as_rgb = error(of_a[:, a.sources.argsort()], of_b[:, b.sources.argsort()])
    return min(as_they_are, as_rgb)


def _channels(colour: Colour) -> str:
    if not colour.is_grey:
        return colour.order
    terms = (f"{weight:.2f} {name}" for weight, name in zip(colour.mix[0], "RGB", strict=True))
    channels = "1 channel" if len(colour.mix) == 1 else f"{len(colour.mix)} channels"
    return f"grey ({' + '.join(terms)}) in {channels}"


def _formula(colour: Colour) -> str:
    def listed(values: np.ndarray) -> str:
        texts = [f"{value:.6g}" for value in values.round(5) + 0.0]  # no negative zero
        return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"

    scaled = "x / 255" if colour.divisor == 255 else "x"
    return f"({scaled} - {listed(colour.mean)}) / {listed(colour.std)}"

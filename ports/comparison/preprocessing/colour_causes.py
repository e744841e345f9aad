"""Differences in what becomes of a pixel's value."""

from collections.abc import Iterator

import numpy as np

from ports.comparison.preprocessing.colour import GREY_ROUNDING, Colour
from ports.comparison.preprocessing.pipeline import TOLERANCE, error
from ports.comparison.preprocessing.traits import finding
from ports.report.causes import Cause
from ports.report.result import Finding

GREY_FIX = 'Convert with Pillow in both, before resizing: `convert("L")`, or `convert("RGB")`.'


def colour_causes(a: Colour, b: Colour) -> Iterator[Finding]:
    mixing = np.abs(a.mix - b.mix).sum(1).max() / 2 if _comparable(a, b) else None
    if a.grey or b.grey:
        if mixing is None or mixing > GREY_ROUNDING or len(a.mix) != len(b.mix):
            message = f"A gives {_channels(a)}, and B {_channels(b)}."
            yield finding(Cause.GREYSCALE, message, GREY_FIX, mixing)
    elif a.order != b.order:
        order = [b.order.index(channel) for channel in a.order]
        fix = f"Take B's channels in the order `{order}`."
        yield finding(Cause.CHANNEL_ORDER, f"A gives {a.order}, and B {b.order}.", fix, mixing)
    if _comparable(a, b):
        yield from _range_causes(a, b)


def _range_causes(a: Colour, b: Colour) -> Iterator[Finding]:
    bound = GREY_ROUNDING if a.grey or b.grey else TOLERANCE
    size = _apart(a, b, [a.black, a.black + a.span], [b.black, b.black + b.span])
    if size <= bound:
        return
    plain = all(np.abs(c.black).max() + np.ptp(c.span) < bound * c.span.max() for c in (a, b))
    if plain or a.divisor != b.divisor:
        top_a, top_b = (c.span[0] if plain else 255 / c.divisor for c in (a, b))
        message = f"Before any mean and std, white is {top_a:.5g} in A, and {top_b:.5g} in B."
        factor = f"* {top_a / top_b:.5g}" if top_a > top_b else f"/ {top_b / top_a:.5g}"
        yield finding(Cause.PIXEL_SCALE, message, f"Scale B's pixels: `x {factor}`.", size)
    if not plain and (
        a.divisor == b.divisor or _apart(a, b, [a.mean, a.std], [b.mean, b.std]) > bound
    ):
        message = f"A computes {_formula(a)}, and B {_formula(b)}, of pixels x from 0 to 255."
        fix = f"Make B's scaling and normalising come to `{_formula(a)}`."
        yield finding(Cause.NORMALIZATION, message, fix, size)


def _apart(a: Colour, b: Colour, of_a: list[np.ndarray], of_b: list[np.ndarray]) -> float:
    """Channels may be swapped before or after normalising, and neither is a second fault."""
    x, y = np.broadcast_arrays(np.array(of_a), np.array(of_b))
    if a.grey or b.grey:
        return error(x, y)
    return min(error(x, y), error(x[:, a.sources.argsort()], y[:, b.sources.argsort()]))


def _comparable(a: Colour, b: Colour) -> bool:
    return len(a.mix) == len(b.mix) or 1 in (len(a.mix), len(b.mix))


def _channels(colour: Colour) -> str:
    if not colour.grey:
        return colour.order
    terms = (f"{weight:.2f} {name}" for weight, name in zip(colour.mix[0], "RGB", strict=True))
    return f"grey ({' + '.join(terms)}) in {len(colour.mix)} channel{'s' * (len(colour.mix) > 1)}"


def _formula(colour: Colour) -> str:
    def listed(values: np.ndarray) -> str:
        texts = [f"{value:.6g}" for value in values.round(5) + 0.0]
        return texts[0] if len({*texts}) == 1 else f"[{', '.join(texts)}]"

    scaled = "x / 255" if colour.divisor == 255 else "x"
    return f"({scaled} - {listed(colour.mean)}) / {listed(colour.std)}"

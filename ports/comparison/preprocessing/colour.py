"""What a pipeline does to a pixel's value, measured on flat colours."""

from dataclasses import dataclass

import numpy as np

from ports.comparison.preprocessing.pipeline import Pipeline
from ports.comparison.preprocessing.probes import COLOURS, Probes

GREY_ROUNDING = 2.5 / 255  # two conversions to grey with one set of weights can differ by this


@dataclass(frozen=True)
class Colour:
    """`output = black + span * (mix @ rgb / 255)`, with an entry or a row for each channel."""

    black: np.ndarray
    span: np.ndarray
    mix: np.ndarray

    @property
    def is_grey(self) -> bool:
        return bool(np.ptp(self.mix, axis=0).max() < GREY_ROUNDING)

    @property
    def sources(self) -> np.ndarray:
        """For each output channel, the index in RGB of the colour that it mostly holds."""
        return self.mix.argmax(1)

    @property
    def order(self) -> str:
        """Such as BGR."""
        return "".join("RGB"[source] for source in self.sources)

    @property
    def divisor(self) -> int:
        """Whichever of 1 and 255 leaves a standard deviation nearer to 1."""
        return 1 if self.span.mean() > 32 else 255

    @property
    def std(self) -> np.ndarray:
        return 255 / self.divisor / self.span

    @property
    def mean(self) -> np.ndarray:
        return -self.black * self.std + 0.0  # no negative zero

    def levels(self, output: np.ndarray) -> np.ndarray:
        """An output as RGB or grey, from 0 to 255 again."""
        if output.shape[-1] != len(self.span):
            return output
        levels = (output - self.black) / self.span * 255
        return levels[..., :1] if self.is_grey else levels[..., self.sources.argsort()]


def measure_colour(pipeline: Pipeline, probes: Probes) -> Colour | None:
    """None unless it scales and shifts grey, or red, green and blue in some order."""
    values = np.array([_centre(pipeline(path)) for path in probes.flats])
    black, white = values[:2]
    span = white - black
    if not (np.isfinite(values).all() and (span > 0).all()):
        return None
    shares = (values - black) / span
    primaries = shares[2:5]
    colour = Colour(black, span, mix=primaries.T)
    is_affine = np.abs(COLOURS / 255 @ colour.mix.T - shares).max() < GREY_ROUNDING
    only_permutes = sorted(colour.order) == sorted("RGB") and colour.mix.max(1).min() > 0.999
    return colour if is_affine and (colour.is_grey or only_permutes) else None


def _centre(image: np.ndarray) -> np.ndarray:
    """The pixel that is furthest from any padding."""
    height, width, _ = image.shape
    return image[height // 2, width // 2]

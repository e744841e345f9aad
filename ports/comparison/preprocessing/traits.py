"""All that the probes show of one pipeline. Each step is measured apart from the others."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ports.comparison.preprocessing.colour import Colour, measure_colour
from ports.comparison.preprocessing.geometry import Geometry, measure_geometry
from ports.comparison.preprocessing.pipeline import Pipeline, error
from ports.comparison.preprocessing.probes import Probes
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, finite_or_none


@dataclass
class Traits:
    pipeline: Pipeline
    probes: Probes

    @cached_property
    def colour(self) -> Colour | None:
        return measure_colour(self.pipeline, self.probes)

    @cached_property
    def geometry(self) -> Geometry | None:
        return measure_geometry(self.levels, self.probes) if self.colour else None

    @cached_property
    def decoder_error(self) -> float:
        """How far its JPEG decoder is from Pillow's."""
        return self._error_against_jpeg(self.probes.decoded)

    @cached_property
    def exif_effect(self) -> float:
        """How much an EXIF orientation changes its output."""
        return self._error_against_jpeg(self.probes.turned)

    def levels(self, path: Path) -> np.ndarray:
        """The output with scale, normalisation and channel order undone, where they are known."""
        output = self.pipeline(path)
        return self.colour.levels(output) if self.colour else output

    def _error_against_jpeg(self, path: Path) -> float:
        return error(np.nan_to_num(self.levels(self.probes.jpeg)), np.nan_to_num(self.levels(path)))


def finding(cause: Cause, message: str, fix: str, size: float | None = None) -> Finding:
    return Finding(Scope.INFERENCE, cause, None, None, message, fix, error=finite_or_none(size))

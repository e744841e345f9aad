"""Looking for each cause in turn, so that no difference goes without a finding."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ports.comparison.preprocessing.colour_causes import colour_causes
from ports.comparison.preprocessing.pipeline import TOLERANCE, Pipeline, error
from ports.comparison.preprocessing.probes import Probes
from ports.comparison.preprocessing.remainder import remainder, unknown
from ports.comparison.preprocessing.spatial_causes import file_causes, geometry_causes
from ports.comparison.preprocessing.traits import Traits, finding
from ports.errors import PortsError, explained
from ports.report.causes import Cause
from ports.report.result import Finding

MAX_EXPLAINED = 6  # of the images that differ


@dataclass
class Diagnosis:
    """Why the pipelines `a` and `b` differ."""

    a: Pipeline
    b: Pipeline
    example: Path  # one of the user's images
    differing: list[Path]  # the worst first
    faults: list[Finding] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)

    @property
    def causes(self) -> set[Cause]:
        return {fault.cause for fault in self.faults}

    def run(self, folder: Path) -> None:
        a, b = self.a, self.b
        self.faults += [*_of_randomness(a, b, self.example), *_of_size(a, b, self.example)]
        shorter_sides = [min(pipeline(self.example).shape[:2]) for pipeline in (a, b)]
        probes = Probes(folder, output_side=max(shorter_sides))
        try:
            self._compare_on_probes(probes)
            if self.differing:
                self._explain(Traits(a, probes), Traits(b, probes))
        except PortsError as refusal:  # the user's images worked, so this is no bad input
            why = str(refusal).replace(f"{folder}{os.sep}", "").rstrip(".")
            self.not_compared.append(f"what only probes show, such as EXIF rotation, since {why}")
        if self.differing and not self.faults:
            path = self.differing[0]
            self.faults.append(unknown(path, a(path), b(path)))

    def _compare_on_probes(self, probes: Probes) -> None:
        """The user's images may be blank, or hold no JPEG."""
        for path in probes.jpeg, probes.turned, probes.decoded, probes.flats[-1]:
            if error(self.a(path), self.b(path)) > TOLERANCE:
                self.differing.append(path)
        if Cause.RANDOM not in self.causes:
            self.faults += _of_randomness(self.a, self.b, probes.textured)

    def _explain(self, a: Traits, b: Traits) -> None:
        if a.colour and b.colour:
            self.faults += colour_causes(a.colour, b.colour)
        if Cause.RANDOM in self.causes:
            self.not_compared.append("decoding, cropping and resizing, which randomness hides")
            return
        self.faults += file_causes(a, b)
        if Cause.SHAPE not in self.causes:
            self.faults += _of_size(self.a, self.b, a.probes.textured)
        if a.geometry and b.geometry:
            self.faults += geometry_causes(a.geometry, b.geometry, a.probes)

        from_probes = self.causes
        for path in self.differing[:MAX_EXPLAINED]:
            with explained(f"Pillow cannot read {path}"):
                rest = remainder(a, b, path, from_probes)
            if rest and rest.cause not in self.causes:
                self.faults.append(rest)


def _of_randomness(a: Pipeline, b: Pipeline, path: Path) -> Iterator[Finding]:
    for pipeline in a, b:
        size = pipeline.error_between_calls(path)
        if size > TOLERANCE:
            message = f"{pipeline.name} gives different outputs for one image."
            yield finding(Cause.RANDOM, message, "Leave augmentation out of the function.", size)


def _of_size(a: Pipeline, b: Pipeline, path: Path) -> Iterator[Finding]:
    in_a, in_b = a(path).shape[:2], b(path).shape[:2]
    if in_a != in_b:
        message = f"For {path.name}, the height and width are {in_a} in A, and {in_b} in B."
        fix = (
            "Give both one size, as a pair. Pillow takes the width first, and torchvision takes a "
            "single number for the shorter side."
        )
        yield finding(Cause.SHAPE, message, fix)


def layout_remark(a: Pipeline, b: Pipeline, path: Path) -> Iterator[Finding]:
    a_is_channels_first = a.channels_first(path)
    if a_is_channels_first == b.channels_first(path):
        return
    first, last = (a, b) if a_is_channels_first else (b, a)
    message = (
        f"{first.name} puts channels first, as PyTorch expects, and {last.name} does not, as Keras "
        "expects. This alone is no fault: values are compared in one layout."
    )
    fix = "None, if each feeds its own framework. Otherwise `x.transpose(2, 0, 1)`."
    yield finding(Cause.LAYOUT, message, fix)

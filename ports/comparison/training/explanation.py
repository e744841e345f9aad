"""A reason why two training setups differ, before it is placed in a step."""

from dataclasses import dataclass, replace

from ports.report.causes import Cause, Scope, Stage
from ports.report.result import Finding

USE_CONVERT = "`ports convert` writes a training.py that takes the source's steps."


@dataclass(frozen=True)
class Explanation:
    cause: Cause
    message: str
    fix: str

    def at(self, stage: Stage) -> Finding:
        return Finding(Scope.TRAINING, self.cause, None, None, self.message, self.fix, stage=stage)

    def at_layers(
        self, stage: Stage, names: tuple[str | None, str | None], error: float | None = None
    ) -> Finding:
        keras, torch = names
        return replace(self.at(stage), keras=keras, torch=torch, layer=names, error=error)

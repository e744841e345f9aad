"""A sweep folder: `trials.json`, a run folder for each trial, the report, and maybe the study."""

import uuid
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ports.errors import PortsError
from ports.files import PARTIAL, locked, write_text
from ports.runs.folder import RunFolder

WORKER_LOCK = f"{PARTIAL}worker-"

State = Literal["complete", "pruned", "failed", "running", "waiting"]
Goal = Literal["minimize", "maximize"]
Settings = dict[str, int | float | str]


class TrialResult(BaseModel):
    number: int  # from 1; a trial that is run again keeps its number
    state: State
    settings: Settings  # the swept ones
    value: float | None
    curve: list[float]  # the metric after each epoch
    seconds: float | None
    attempts: int
    error: str | None

    @property
    def over(self) -> bool:
        return self.state not in ("running", "waiting")


class Results(BaseModel):
    """A copy of the study, so that a report needs no database and no password."""

    format: Literal[1] = 1
    name: str
    description: str | None
    storage: str
    began: str | None = None  # when the first trial started, which tells studies apart
    method: str
    metric: str
    goal: Goal
    fixed: Settings
    swept: list[str]
    log_scale: list[str]
    trials: list[TrialResult] = []

    @property
    def ranked(self) -> list[TrialResult]:
        """The complete trials, best first."""
        complete = (trial for trial in self.trials if trial.state == "complete")
        return sorted(complete, key=lambda trial: trial.value or 0, reverse=self.goal == "maximize")

    @property
    def tally(self) -> str:
        states = Counter(trial.state for trial in self.trials)
        counts = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
        return f"Trials: {counts or 'none'}"


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @property
    def results_file(self) -> Path:
        return self.path / "trials.json"

    @property
    def study_file(self) -> Path:
        return self.path / "study.db"

    @property
    def report_file(self) -> Path:
        return self.path / "report.html"

    def trial(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number:03}")

    def read(self) -> Results:
        try:
            return Results.model_validate_json(self.results_file.read_bytes())
        except ValidationError as error:
            raise PortsError(f"{self.results_file} is not a sweep's, in format 1.") from error

    def write(self, results: Results) -> None:
        write_text(self.results_file, results.model_dump_json(indent=1) + "\n")

    def working(self) -> AbstractContextManager[None]:
        """Around a worker's time in the folder, which it shares with any others."""
        return locked(self.path / f"{WORKER_LOCK}{uuid.uuid4().hex}", self._activity)

    def clear(self, database: Path | None) -> None:
        """Remove what a sweep wrote, and no other file. The user's `database` stays."""
        trials = [RunFolder(path) for path in self.path.glob("trial-[0-9]*") if path.is_dir()]
        own = [self.report_file]
        if database is None or database.resolve() != self.study_file.resolve():
            own += [self.study_file.with_suffix(".db-journal"), self.study_file]
        if not self.results_file.exists():
            for path in (*own, *(trial.path for trial in trials)):
                if path.exists():
                    raise PortsError(
                        f"{path} is not a sweep's, so it is not replaced. "
                        "Move it, or choose another --out."
                    )
            return
        self.read()  # which refuses a file of the user's
        for lock in self.path.glob(f"{WORKER_LOCK}*"):
            with locked(lock, self._activity):
                pass  # its worker was killed
        for trial in trials:
            trial.refuse_foreign_files()
        for trial in trials:
            trial.remove()
        for path in (*own, self.results_file):
            path.unlink(missing_ok=True)

    @property
    def _activity(self) -> str:
        return f"running the sweep in {self.path}"

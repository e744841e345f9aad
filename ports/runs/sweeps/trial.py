"""One trial: a run, without the export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import optuna
from optuna.trial import TrialState

from ports.errors import PortsError, reason
from ports.files import WriteError, naming_lack_of_room
from ports.framework import Framework
from ports.frameworks.trainer import DeviceError, is_out_of_memory, make_trainer
from ports.runs.config import resolve
from ports.runs.folder import Metrics
from ports.runs.sweeps.feeds import Feeds
from ports.runs.sweeps.folder import SweepFolder
from ports.runs.sweeps.study import Study
from ports.runs.tracking import Trackers
from ports.runs.training import Progress, fit
from ports.runs.wording import brief

# These say nothing of a trial's settings, and would fail every later trial too.
WORKER_FAULTS = (DeviceError, WriteError)


class TrialFailed(Exception):
    """The settings do not work. The sweep goes on."""


@dataclass(frozen=True)
class TrialRunner:
    study: Study
    folder: SweepFolder
    feeds: Feeds
    trackers: Trackers
    progress: Progress

    def run_next(self) -> None:
        with self.study.attempt() as attempt:
            try:
                if claimed := self.study.claim(attempt):
                    self._run(attempt, *claimed)
            except TrialFailed as failure:
                self.study.fail(attempt, str(failure))
                self.progress.say(f"Failed: {failure}")

    def _run(self, attempt: optuna.Trial, number: int, again: bool) -> None:
        plan = self.study.plan
        settings = self.study.suggest(attempt, number)
        shown = ", ".join(f"{name} {brief(value)}" for name, value in settings.items())
        self.progress.say(f"Trial {number}/{plan.trials}: {shown}")
        with _blaming_the_settings():
            config = resolve(plan.fixed | settings)
        data = self.feeds.data(config.data, config.data_dir, config.seed)
        feed = self.feeds.feed(config, data)
        metric, reported = plan.file.metric.name, 0

        def report(history: list[Metrics]) -> None:
            nonlocal reported
            for line in history[reported:]:  # after a resume, the earlier epochs too
                attempt.report(line[metric], int(line["epoch"]))
            reported = len(history)

        def hopeless(history: list[Metrics]) -> bool:
            report(history)
            return attempt.should_prune()

        folder = self.folder.trial(number)
        # A worker that was given up on, but lives, lets go at the end of its epoch.
        with _blaming_the_settings(), naming_lack_of_room(folder.path), folder.locked(wait=True):
            trainer = make_trainer(Framework(config.framework), config.setup(len(data.class_names)))
            resuming = again and folder.config_file.exists()
            history = fit(
                folder, trainer, data, feed, resuming, self.trackers, self.progress, hopeless
            )
        report(history)
        state = TrialState.PRUNED if len(history) < config.epochs else TrialState.COMPLETE
        self.study.end(attempt, state, history[-1][metric])
        if state == TrialState.PRUNED:
            self.progress.say(f"Pruned after epoch {len(history)}.")


@contextmanager
def _blaming_the_settings() -> Iterator[None]:
    try:
        yield
    except WORKER_FAULTS:
        raise
    except PortsError as error:
        raise TrialFailed(" ".join(line.strip() for line in error.args)) from error
    except Exception as error:
        if is_out_of_memory(error):
            raise TrialFailed(reason(error)) from error
        raise  # a fault of the machine or of ports, after which the trial is still to do

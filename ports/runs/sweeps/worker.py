"""One process's part in a sweep: take trials until none is left."""

import gc
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError

from ports.errors import PortsError, listed
from ports.files import is_empty, locked_folder
from ports.runs.config import Destination, resolve, validated
from ports.runs.export import OPSET, export_run
from ports.runs.sweeps.feeds import Feeds
from ports.runs.sweeps.folder import Results, SweepFolder
from ports.runs.sweeps.parameters import Range
from ports.runs.sweeps.plan import LOCAL, Plan, read_plan
from ports.runs.sweeps.storage import open_storage, parse_url, shown
from ports.runs.sweeps.study import Study
from ports.runs.sweeps.trial import TrialRunner
from ports.runs.tracking import Trackers
from ports.runs.training import Progress

POLL_SECONDS = 1
JOIN_SECONDS = 60  # for workers that start together, and join one at a time


def run_sweep(
    file: Path,
    out: Path,
    storage: str | None,
    force: bool,
    flags: Mapping[str, Any],
    progress: Progress,
) -> SweepFolder:
    """Start the sweep, go on with it, or join it. `flags` are the settings of this worker alone."""
    say, folder = progress.say, SweepFolder(out.expanduser())
    plan = read_plan(file, {key: str(flags[key]) for key in LOCAL if flags.get(key)}, say)
    trackers = Trackers(validated(Destination, flags).track, say)
    url = parse_url(storage, folder.study_file)
    _refuse_other_folder(folder, force)
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    with closing(Feeds(say)) as feeds, ExitStack() as stack:
        definition = plan.definition() | {"the images": _fingerprints(plan, feeds)}
        results = _no_results(plan, shown(url) if storage else folder.study_file.name)
        with locked_folder(folder.path, JOIN_SECONDS):
            _refuse_other_folder(folder, force)  # another command may have come first
            if force:
                folder.clear(Path(url.database or "") if storage else None)
            stack.enter_context(folder.working())
            if not folder.results_file.exists():
                folder.write(results)  # first, so that the next worker knows it for a sweep's
            before = folder.read()
            database = stack.enter_context(open_storage(url))
            study = Study(database, plan.name if storage else "sweep", plan)
            _refuse_other_study(folder, before, study)
            advice = "and give the file another `name`" if storage else "or pass --force"
            study.join(definition, f"To start anew, choose another --out, {advice}.")
        say(
            f"{plan.name}: {plan.trials:,} trials by {results.method} search, "
            f"to {results.goal} {results.metric}. Study: {results.storage}"
        )
        _work(TrialRunner(study, folder, feeds, trackers, progress), results)
        _export_best(folder, results, say)
    return folder


def _refuse_other_folder(folder: SweepFolder, force: bool) -> None:
    if not (force or is_empty(folder.path) or folder.results_file.exists()):
        raise PortsError(f"{folder.path} is not empty. Choose another --out, or pass --force.")


def _refuse_other_study(folder: SweepFolder, before: Results, study: Study) -> None:
    if before.began not in (None, study.began):
        raise PortsError(
            f"{folder.path} holds another study: {before.name}, in {before.storage}.",
            "Go on with that one, choose another --out, or pass --force to replace it.",
        )


def _export_best(folder: SweepFolder, results: Results, say: Callable[[str], None]) -> None:
    if not results.ranked:
        errors = dict.fromkeys(trial.error for trial in results.trials if trial.error)
        raise PortsError("No trial completed:", *listed(list(errors)))
    best = folder.trial(results.ranked[0].number)
    # Its worker may have had another disk, or have died and left only the first epochs on this one.
    with best.locked(wait=True):  # every worker comes here at once
        if best.last_epoch() == len(results.ranked[0].curve) and not best.model_file.exists():
            export_run(best.path, best.model_file, OPSET)
            say(f"Wrote {best.model_file}, of the best trial.")


def _work(runner: TrialRunner, results: Results) -> None:
    """Run trials, then stay until other workers' have ended: one of those workers may die."""
    study, say, plan = runner.study, runner.progress.say, runner.study.plan
    awaited: list[int] = []
    while True:
        study.requeue_lost()
        trials = study.trials()
        if trials != results.trials:
            results.trials, results.began = trials, study.began
            runner.folder.write(results)
        reached = any(plan.file.metric.reached(best.value or 0) for best in results.ranked[:1])
        wanted = len(trials) < plan.trials and not reached
        if wanted or any(trial.state == "waiting" for trial in trials):
            try:
                runner.run_next()
                gc.collect()  # a model is full of cycles
            except UpdateFinishedTrialError:
                say("This worker was silent for too long, and its trial went to another.")
            except KeyboardInterrupt:
                say("Interrupted. To go on, run the same command, without --force.")
                raise
        elif running := [trial.number for trial in trials if not trial.over]:
            if running != awaited:
                say(f"Waiting for trial {', '.join(map(str, running))} to end or lose its worker.")
            awaited = running
            time.sleep(POLL_SECONDS)
        else:
            if reached:
                say(f"The target of {plan.file.metric.target:g} is reached.")
            return


def _fingerprints(plan: Plan, feeds: Feeds) -> list[str]:
    """Reading the data now also names a wrong path or device before any trial is spent on it."""
    local = {key: plan.fixed[key] for key in LOCAL if key in plan.fixed}
    configs = (
        resolve({"framework": "torch", **local, "data": data})
        for data in plan.values("data") or [None]
    )
    return [feeds.data(config.data, config.data_dir, 0).fingerprint for config in configs]


def _no_results(plan: Plan, storage: str) -> Results:
    return Results(
        name=plan.name,
        description=plan.file.description,
        storage=storage,
        method=plan.file.method,
        metric=plan.file.metric.name,
        goal=plan.file.metric.direction,
        fixed=plan.fixed,
        swept=list(plan.swept),
        log_scale=[name for name, s in plan.swept.items() if isinstance(s, Range) and s.log],
    )

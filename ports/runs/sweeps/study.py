"""A plan's Optuna study, which any number of workers share.

Optuna's trials are attempts: when a worker dies, its trial fails and a copy is queued. Ours are
numbered by first attempt. The database gives out that order, so no two workers get one number, and
the number alone decides a grid's point or a random draw.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.storages import RDBStorage
from optuna.storages import RetryHeartbeatStaleTrialCallback as Retry
from optuna.trial import FrozenTrial, TrialState

from ports.errors import PortsError, listed
from ports.runs.sweeps.folder import Settings, State, TrialResult
from ports.runs.sweeps.plan import Plan
from ports.runs.sweeps.storage import beating, retry_lost

STATES: dict[TrialState, State] = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
    TrialState.RUNNING: "running",
    TrialState.WAITING: "waiting",
}


class Study:
    def __init__(self, storage: RDBStorage, name: str, plan: Plan) -> None:
        self.plan, self._storage = plan, storage
        halving = plan.file.early_terminate
        self.optuna = optuna.create_study(
            storage=storage,
            study_name=name,
            direction=plan.file.metric.direction,
            # W&B's `hyperband` is one bracket of it, which is what Optuna calls this.
            pruner=optuna.pruners.SuccessiveHalvingPruner(halving.first_epoch, halving.eta)
            if halving
            else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )

    @property
    def began(self) -> str | None:
        attempts = self._attempts()
        return str(attempts[0].datetime_start) if attempts else None

    def join(self, definition: Mapping[str, Any], advice: str) -> None:
        """Become a worker, if the study is of the same sweep."""
        ours = json.loads(json.dumps(definition))
        if "definition" not in self.optuna.user_attrs and not self._attempts():
            self.optuna.set_user_attr("definition", ours)
        theirs = self.optuna.user_attrs.get("definition", {})
        if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise PortsError(
                "The study began as another sweep. These differ:", *listed(changed), advice
            )
        # A worker may have failed a trial, and then been unable to write its copy.
        for attempt in self._latest().values():
            judged = "error" in attempt.user_attrs or _is_surplus(attempt)
            if attempt.state == TrialState.FAIL and not judged:
                retry_lost(self.optuna, attempt)
        self.requeue_lost()
        # Optuna never gives up on a trial whose worker died before the first beat.
        for attempt in self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            self._storage.record_heartbeat(attempt._trial_id)

    def requeue_lost(self) -> None:
        optuna.storages.fail_stale_trials(self.optuna)
        for number, attempt in self._latest().items():
            if _is_surplus(attempt) and number <= self.plan.trials:  # run_cap has been raised
                Retry()(self.optuna, attempt)

    @contextmanager
    def attempt(self) -> Iterator[optuna.Trial]:
        """The next attempt. If the block raises, the trial goes back in the queue.

        `Study.optimize` breaks with errors of its own when the database is lost, or when another
        worker has given this one up.
        """
        attempt = self.optuna.ask()
        try:
            with beating(self._storage, attempt._trial_id):
                yield attempt
        except BaseException:
            stored = self._attempts()[attempt.number]
            if stored.state == TrialState.RUNNING:  # else whoever gave this worker up has queued it
                attempt.set_user_attr("given_back", attempt.number)  # which is not a death
                Retry()(self.optuna, stored)
                self.end(attempt, TrialState.FAIL)
            raise

    def claim(self, attempt: optuna.Trial) -> tuple[int, bool] | None:
        """The trial's number, and whether it was attempted before. None if it is one too many."""
        attempts = self._attempts()
        number = _numbers(attempts)[attempt.number]
        again = Retry.retried_trial_number(attempts[attempt.number]) is not None
        if number > self.plan.trials and not again:  # another worker has just taken the last one
            attempt.set_user_attr("surplus", attempt.number)
            self.end(attempt, TrialState.FAIL)
            return None
        return number, again

    def end(self, attempt: optuna.Trial, state: TrialState, value: float | None = None) -> None:
        self._storage.set_trial_state_values(
            attempt._trial_id, state, None if value is None else [value]
        )

    def fail(self, attempt: optuna.Trial, error: str) -> None:
        attempt.set_user_attr("error", error)
        # The Bayesian sampler overlooks failed trials, and would come back to their settings.
        self.end(
            attempt, TrialState.PRUNED if self.plan.file.method == "bayes" else TrialState.FAIL
        )

    def suggest(self, attempt: optuna.Trial, number: int) -> Settings:
        samplers = optuna.samplers
        if self.plan.file.method == "bayes":
            self.optuna.sampler = samplers.TPESampler(seed=number)
        else:
            point = self.plan.grid_point(number - 1) if self.plan.file.method == "grid" else {}
            self.optuna.sampler = samplers.PartialFixedSampler(
                point, samplers.RandomSampler(number)
            )
        settings = {name: space.suggest(attempt, name) for name, space in self.plan.swept.items()}
        attempt.set_user_attr("settings", settings)
        return settings

    def trials(self) -> list[TrialResult]:
        latest = self._latest().items()
        return [_result(number, attempt) for number, attempt in latest if not _is_surplus(attempt)]

    def _latest(self) -> dict[int, FrozenTrial]:
        attempts = self._attempts()
        return dict(zip(_numbers(attempts), attempts, strict=True))

    def _attempts(self) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False)


def _numbers(attempts: list[FrozenTrial]) -> list[int]:
    """Our number for each attempt."""
    numbers: list[int] = []
    count = 0
    for attempt in attempts:
        first = Retry.retried_trial_number(attempt)
        if first is None:
            count += 1
            numbers.append(count)
        else:
            numbers.append(numbers[first])
    return numbers


def _is_surplus(attempt: FrozenTrial) -> bool:
    return attempt.user_attrs.get("surplus") == attempt.number  # a copy inherits the attribute


def _result(number: int, attempt: FrozenTrial) -> TrialResult:
    error = attempt.user_attrs.get("error")
    state = "failed" if error else STATES[attempt.state]
    return TrialResult(
        number=number,
        state=state,
        settings=attempt.user_attrs.get("settings", {}),
        value=None if error else attempt.value,
        curve=[value for _, value in sorted(attempt.intermediate_values.items())],
        seconds=attempt.duration.total_seconds() if attempt.duration else None,
        attempts=len(Retry.retry_history(attempt)) + 1,
        error=error or ("Its worker died on every attempt." if state == "failed" else None),
    )

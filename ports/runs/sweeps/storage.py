"""The database that holds a study. No message and no file gets its password."""

import copy
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.study import Study
from optuna.trial import FrozenTrial
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from ports.errors import PortsError, explained, reason
from ports.runs.wording import missing_extra

HEARTBEAT_SECONDS = 5
GRACE_SECONDS = 30  # a trial that is silent for this long has lost its worker
RETRIES = 3  # then it may be the trial that kills its workers, by taking all the memory
CONNECTIONS = 3
CONNECT_ARGUMENTS = {"sqlite": {"timeout": 60}, "postgresql": {"connect_timeout": 10}}


@contextmanager
def beating(storage: RDBStorage, trial_id: int) -> Iterator[None]:
    """Tell the other workers that this trial's is alive."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(StorageInternalError):  # the next beat may get through
                storage.record_heartbeat(trial_id)

    storage.record_heartbeat(trial_id)
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def retry_lost(study: Study, attempt: FrozenTrial) -> None:
    """Queue a lost trial again, unless it has killed too many workers."""
    earlier = RetryHeartbeatStaleTrialCallback.retry_history(attempt)
    attempts = study.get_trials(deepcopy=False)
    deaths = [n for n in earlier if attempts[n].user_attrs.get("given_back") != n]
    if len(deaths) < RETRIES:
        RetryHeartbeatStaleTrialCallback()(study, copy.deepcopy(attempt))


def parse_url(text: str | None, default: Path) -> URL:
    if text is None:
        return URL.create("sqlite", database=str(default.resolve()))
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise PortsError(
            "--storage takes a URL, such as postgresql://user@host/database or sqlite:///study.db."
        ) from None
    if url.password and text.count("@") > 1:  # the rest of the password would pass for the host
        raise PortsError("In --storage, write an @ in the user's name or password as %40.")
    return url.set(drivername="postgresql") if url.drivername == "postgres" else url


def shown(url: URL) -> str:
    return url.set(query={}).render_as_string(hide_password=True)  # a query can hold one too


@contextmanager
def open_storage(url: URL) -> Iterator[RDBStorage]:
    with explained(f"Cannot open {shown(url)}"):
        storage = _connect(url)
    try:
        yield storage
    except (StorageInternalError, SQLAlchemyError) as error:
        raise PortsError(
            f"{shown(url)} failed: {reason(error.__cause__ or error)}",
            "The finished trials are kept. Run the same command to go on.",
        ) from error
    finally:
        storage.engine.dispose()


def _connect(url: URL, attempt: int = 1) -> RDBStorage:
    backend = url.get_backend_name()
    try:
        return RDBStorage(
            url.render_as_string(hide_password=False),
            {"pool_pre_ping": True, "connect_args": CONNECT_ARGUMENTS.get(backend, {})},
            heartbeat_interval=HEARTBEAT_SECONDS,
            grace_period=GRACE_SECONDS,
            heartbeat_stale_trial_callback=retry_lost,
        )
    except ImportError as error:
        if url.get_driver_name() == "psycopg":
            raise missing_extra("PostgreSQL", "postgres") from error
        raise PortsError(f"{shown(url)} needs its driver: {error.__cause__}.") from error
    except (DBAPIError, StorageInternalError):
        if attempt == CONNECTIONS:
            raise
        time.sleep(attempt / 2)  # workers that start together race to make the tables
        return _connect(url, attempt + 1)

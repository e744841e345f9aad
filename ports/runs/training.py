"""One run, from its settings to its checked ONNX file."""

import math
import platform
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from ports import __version__
from ports.errors import PortsError, listed
from ports.files import is_empty
from ports.framework import Framework
from ports.frameworks.trainer import OnBatch, Trainer, make_trainer
from ports.runs import randomness
from ports.runs.config import (
    Destination,
    Record,
    RunConfig,
    refuse_unknown_keys,
    resolve,
    validated,
    with_suggestion,
)
from ports.runs.data import load_data
from ports.runs.data.dataset import DataSet
from ports.runs.export import write_onnx
from ports.runs.feed import Feed, open_feed
from ports.runs.folder import Metrics, RunFolder
from ports.runs.tracking import Trackers
from ports.runs.yaml_file import read_mapping

LIBRARIES = ("numpy", "pillow", "onnx", "onnxruntime")
EPOCH_LINE = (
    "{}  loss {train_loss:.4f}  accuracy {train_accuracy:.2%}  "
    "held-out loss {val_loss:.4f}  accuracy {val_accuracy:.2%}  {train_seconds:.1f} s"
)


class Progress(Protocol):
    def say(self, line: str) -> None: ...

    def epoch(
        self, title: str, batches: int, log_interval: int
    ) -> AbstractContextManager[OnBatch]: ...


def train(flags: Mapping[str, Any], config_file: Path | None, progress: Progress) -> RunFolder:
    """Train as `flags`, and under them `config_file`, say."""
    values = read_mapping(config_file) if config_file else {}
    values |= {key: value for key, value in flags.items() if value is not None}
    refuse_unknown_keys(values)
    to = validated(Destination, values)
    trackers = Trackers(to.track, progress.say)
    folder = _named_folder(to, values)
    with ExitStack() as stack:
        if folder:  # from the start, so that what is found in it stays true
            stack.enter_context(folder.locked())
        resuming = folder is not None and _holds_run_to_resume(folder, to)
        config, stored = (
            _resumed(folder, values) if folder and resuming else (resolve(values), None)
        )
        data = load_data(config.data, config.data_dir, config.seed, progress.say)
        if stored:
            _refuse_other_data(stored, data, config)
        feed = stack.enter_context(open_feed(config, data))
        trainer = make_trainer(Framework(config.framework), config.setup(len(data.class_names)))
        if folder is None:
            folder = RunFolder.timestamped(config)
            stack.enter_context(folder.locked())
        progress.say(
            f"{config.model} in {config.framework} on {trainer.device}: "
            f"{len(data.train.labels):,} training and {len(data.held_out.labels):,} held-out "
            f"images, {len(data.class_names)} classes. Run folder: {folder.path}"
        )
        try:
            fit(folder, trainer, data, feed, resuming, trackers, progress)
            out = folder.model_file
            error = write_onnx(trainer, data.class_names, config.preprocessing, out)
        except KeyboardInterrupt:
            where = shlex.quote(str(folder.path))
            progress.say(f"Interrupted. To go on: python -m ports.train --resume --out {where}")
            raise
    progress.say(f"Wrote {out}; in onnxruntime it matches the model within {error:.1e}.")
    return folder


def fit(
    folder: RunFolder,
    trainer: Trainer,
    data: DataSet,
    feed: Feed,
    resuming: bool,
    trackers: Trackers,
    progress: Progress,
    stop_after: Callable[[list[Metrics]], bool] = lambda history: False,
) -> list[Metrics]:
    """Train into a locked folder, up to the last epoch or until `stop_after` says so."""
    config = feed.config
    history = _begin(folder, config, data, trainer, resuming)
    if resuming:
        progress.say(f"Resuming after epoch {len(history)}.")
    first, batches = len(history) + 1, math.ceil(len(data.train.labels) / config.batch_size)
    with trackers.following(folder, trainer, feed.held_out, history) as track:
        for epoch in range(first, config.epochs + 1):
            title = f"epoch {epoch}/{config.epochs}"
            with progress.epoch(title, batches, config.log_interval) as on_batch:
                line = _train_epoch(trainer, feed, epoch, on_batch)
            line["train_seconds"] += feed.decode_seconds if epoch == first else 0
            history.append(line)
            folder.write_metrics(history)  # first, so that every checkpoint has its line
            last = epoch == config.epochs or stop_after(history)
            if last or epoch % config.checkpoint_interval == 0:
                folder.save(trainer, epoch, config)
            progress.say(EPOCH_LINE.format(title, **line))
            track(line)
            if last:
                break
    return history


def _named_folder(to: Destination, values: Mapping[str, Any]) -> RunFolder | None:
    """The folder, unless a new one is wanted."""
    if to.out:
        return RunFolder(to.out.expanduser())
    return RunFolder.newest(values.get("framework"), values.get("model")) if to.resume else None


def _holds_run_to_resume(folder: RunFolder, to: Destination) -> bool:
    if is_empty(folder.path):  # also a run that was killed before it wrote anything
        return False
    if not (to.resume or to.force):
        raise PortsError(
            f"{folder.path} is not empty. Choose another --out, or pass --resume to go on with "
            "the run in it, or --force to replace that run."
        )
    folder.refuse_foreign_files()
    return to.resume


def _resumed(folder: RunFolder, values: Mapping[str, Any]) -> tuple[RunConfig, Record]:
    stored, record = folder.read_config()
    known = {*RunConfig.model_fields, *Record.model_fields}
    if unread := [key for key in read_mapping(folder.config_file) if key not in known]:
        problems = [with_suggestion(key, RunConfig.model_fields) for key in unread]
        raise PortsError(f"{folder.config_file} has keys that are not read:", *listed(problems))
    config = resolve(stored.model_dump() | {k: v for k, v in values.items() if v is not None})
    done = folder.last_epoch()
    changes = [
        f"{key} was {value}, and is now {getattr(config, key)}"
        for key, value in (stored.fixed_settings() | folder.trained_with(done)).items()
        if value != getattr(config, key)
    ]
    if changes:
        raise PortsError(f"{folder.path} cannot resume with other settings:", *listed(changes))
    if config.epochs < done:
        raise PortsError(f"{folder.path} has done {done} epochs, more than {config.epochs}.")
    return config, record


def _refuse_other_data(stored: Record, data: DataSet, config: RunConfig) -> None:
    if stored.data_fingerprint != data.fingerprint:
        raise PortsError(f"{config.data} is not the data that this run began on. Start a new run.")
    if stored.class_names != data.class_names:
        raise PortsError(f"The class_names in config.yaml are not those of {config.data}.")


def _begin(
    folder: RunFolder, config: RunConfig, data: DataSet, trainer: Trainer, resuming: bool
) -> list[Metrics]:
    """Bring the model and the folder to the last whole epoch, and give the metrics up to it."""
    done = folder.last_epoch() if resuming else 0
    if done:
        folder.restore(trainer, done, config.framework)
    else:
        follows = config.recipe.follows
        trainer.set_weights(randomness.initial_weights(trainer.weights(), follows, config.seed))
    history = folder.read_metrics(done)
    folder.rewind(done)
    versions = {"ports": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in LIBRARIES}
    record = Record(
        class_names=data.class_names,
        data_fingerprint=data.fingerprint,
        versions=versions | trainer.versions,
    )
    folder.write_config(config, record)  # first, since it makes the folder a run's
    folder.write_metrics(history)
    return history


def _train_epoch(trainer: Trainer, feed: Feed, epoch: int, on_batch: OnBatch) -> Metrics:
    start = time.perf_counter()
    trainer.reseed(randomness.framework_seed(feed.config.seed, epoch))
    loss, accuracy = trainer.train_epoch(feed.training_batches(trainer, epoch), on_batch)
    seconds = time.perf_counter() - start
    val_loss, val_accuracy = trainer.evaluate(feed.held_out_batches(trainer))
    if not math.isfinite(loss + val_loss):
        raise PortsError(f"Training diverged in epoch {epoch}: try an lr below {feed.config.lr}.")
    return {
        "epoch": epoch,
        "train_loss": loss,
        "train_accuracy": accuracy,
        "val_loss": val_loss,
        "val_accuracy": val_accuracy,
        "train_seconds": seconds,
    }

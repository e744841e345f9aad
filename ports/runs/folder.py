"""A run folder: `config.yaml`, `metrics.jsonl`, `checkpoints/` and `model.onnx`."""

import itertools
import json
import math
import re
import shutil
import zipfile
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from ports.errors import PortsError, explained
from ports.files import PARTIAL, atomic, locked_folder, write_text
from ports.framework import Framework
from ports.frameworks.trainer import CHECKPOINT_SUFFIX, Trainer, make_trainer
from ports.runs.classifier import MODEL_FILE, Classifier
from ports.runs.config import FORMAT, Record, RunConfig, resolve, validated
from ports.runs.yaml_file import read_mapping

RUNS = Path("runs")
CHECKPOINT = re.compile(r"epoch-(\d+)\.(pt|keras)")
METRICS = ("train_loss", "train_accuracy", "val_loss", "val_accuracy", "train_seconds")

Metrics = dict[str, float]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def timestamped(cls, config: RunConfig) -> "RunFolder":
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{config.framework}-{config.model}"
        for number in itertools.count(2):
            try:
                (RUNS / name).mkdir(parents=True)
                break
            except FileExistsError:
                name = f"{name.partition('.')[0]}.{number}"
        return cls(RUNS / name)

    @classmethod
    def newest(cls, framework: str | None, model: str | None) -> "RunFolder":
        """The latest timestamped run, of this framework and model where they are given."""
        found = sorted(RUNS.glob(f"[0-9]*-{framework or '*'}-{model or ''}*/config.yaml"))
        if not found:
            raise PortsError(f"No such run to resume in {RUNS}/. Name its folder with --out.")
        return cls(found[-1].parent)

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def model_file(self) -> Path:
        return self.path / MODEL_FILE

    def locked(self, wait: bool = False) -> AbstractContextManager[None]:
        """Keep other processes from writing into this folder."""
        return locked_folder(self.path, math.inf if wait else 0)

    def refuse_foreign_files(self) -> None:
        """Raise if a file has the name of one of a run's, and no run wrote it."""
        checkpoints = [path for _, path in self.checkpoints()]
        foreign = [self.config_file, self.metrics_file, self.model_file, *checkpoints]
        if self._has_record():
            foreign = [] if self._has_own_export() else [self.model_file]
        for path in foreign:
            if path.exists():
                raise PortsError(
                    f"{path} is not a run's, so it is not replaced. "
                    "Move it, or choose another --out."
                )

    def _has_record(self) -> bool:
        try:
            validated(Record, read_mapping(self.config_file))
        except (PortsError, FileNotFoundError):
            return False
        return True

    def _has_own_export(self) -> bool:
        try:
            Classifier(self.model_file)
        except PortsError:
            return False
        return True

    def read_config(self) -> tuple[RunConfig, Record]:
        if not self.config_file.is_file():
            raise PortsError(f"{self.path} is not a run folder: it has no config.yaml.")
        values = read_mapping(self.config_file)
        if "format" not in values:
            raise PortsError(f"{self.config_file} is not a run's: it has no `format`.")
        if values["format"] != str(FORMAT):
            raise PortsError(f"{self.config_file} is not in format {FORMAT}: upgrade ports.")
        return resolve(values), validated(Record, values)

    def write_config(self, config: RunConfig, record: Record) -> None:
        values = {"format": FORMAT, **config.model_dump(mode="json"), **record.model_dump()}
        write_text(self.config_file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def read_metrics(self, epochs: int | None = None) -> list[Metrics]:
        """The lines of the first `epochs` epochs; by default, all that there are."""
        lines = self.metrics_file.read_bytes().strip().splitlines() if epochs != 0 else []
        epochs = len(lines) if epochs is None else epochs
        try:
            return [_epoch_line(lines[index]) for index in range(epochs)]
        except (ValueError, LookupError, TypeError) as error:
            raise PortsError(f"{self.metrics_file} lacks some of epochs 1 to {epochs}.") from error

    def write_metrics(self, history: list[Metrics]) -> None:
        write_text(self.metrics_file, "".join(json.dumps(line) + "\n" for line in history))

    def checkpoint(self, epoch: int, framework: str) -> Path:
        return (
            self.path / "checkpoints" / f"epoch-{epoch:03}{CHECKPOINT_SUFFIX[Framework(framework)]}"
        )

    def checkpoints(self) -> list[tuple[int, Path]]:
        matches = ((CHECKPOINT.fullmatch(p.name), p) for p in self.path.glob("checkpoints/*"))
        return sorted((int(match[1]), path) for match, path in matches if match)

    def save(self, trainer: Trainer, epoch: int, config: RunConfig) -> None:
        """The checkpoint notes its settings in the zip comment, since config.yaml may be edited."""
        with atomic(self.checkpoint(epoch, config.framework)) as draft:
            trainer.save(draft)
            with zipfile.ZipFile(draft, "a") as archive:
                archive.comment = json.dumps(config.fixed_settings()).encode()

    def trained_with(self, epoch: int) -> dict[str, Any]:
        """The settings that this epoch's checkpoint notes, if it notes any."""
        for number, path in self.checkpoints():
            if number == epoch and _is_whole(path):
                with zipfile.ZipFile(path) as archive:
                    return json.loads(archive.comment or "{}")
        return {}

    def last_epoch(self) -> int:
        """The epoch of the last whole checkpoint, or 0."""
        return next((epoch for epoch, path in self.checkpoints()[::-1] if _is_whole(path)), 0)

    def rewind(self, epoch: int) -> None:
        """Remove the export, and the checkpoints after `epoch`."""
        self.model_file.unlink(missing_ok=True)
        for saved, path in self.checkpoints():
            if saved > epoch:
                path.unlink()
        for draft in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"checkpoints/{PARTIAL}*")]:
            if draft.is_dir():  # and not a lock
                shutil.rmtree(draft)

    def remove(self) -> None:
        """Remove the run's files, and its folders if that leaves them empty."""
        with self.locked():
            self.rewind(0)
            for path in (self.metrics_file, self.config_file, self.path / ".lock"):
                path.unlink(missing_ok=True)
        for folder in (self.path / "checkpoints", self.path):
            with suppress(OSError):
                folder.rmdir()

    def restore(self, trainer: Trainer, epoch: int, framework: str) -> None:
        path = self.checkpoint(epoch, framework)
        with explained(f"{path} is not a checkpoint of this run's model"):
            trainer.restore(path)

    def saved_epoch(self, epoch: int | None) -> int:
        """`epoch` if it has a checkpoint; by default the last that has."""
        saved = [number for number, _ in self.checkpoints()]
        if not saved:
            raise PortsError(f"{self.path} has no checkpoint yet. Go on with --resume.")
        if epoch is not None and epoch not in saved:
            raise PortsError(f"{self.path} has no checkpoint of epoch {epoch}, only of {saved}.")
        return saved[-1] if epoch is None else epoch

    def load_trainer(self, epoch: int) -> Trainer:
        """The model as it was after `epoch`, on the CPU."""
        config, record = self.read_config()
        setup = config.model_copy(update={"device": "cpu"}).setup(len(record.class_names))
        trainer = make_trainer(Framework(config.framework), setup)
        self.restore(trainer, epoch, config.framework)
        return trainer


def _epoch_line(line: bytes) -> Metrics:
    values = json.loads(line)
    return values | {"epoch": int(values["epoch"])} | {key: float(values[key]) for key in METRICS}


def _is_whole(checkpoint: Path) -> bool:
    """Both frameworks' files are zip archives, with a checksum for each member."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return False

"""A run folder: `config.yaml`, `metrics.jsonl`, `checkpoints/` and `model.onnx`."""

import itertools
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import filelock
import yaml

from ports.errors import PortsError, explained
from ports.files import PARTIAL, write_text
from ports.frameworks.trainer import CHECKPOINT_SUFFIX, Trainer, make_trainer
from ports.runs.classifier import MODEL_FILE
from ports.runs.config import FORMAT, Record, RunConfig, resolve, validated
from ports.runs.yaml_file import read_mapping

RUNS = Path("runs")
LOCK = ".lock"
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

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keep other processes from training into this folder."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / LOCK).acquire(blocking=wait)
        except filelock.Timeout:
            raise PortsError(f"Another process is training into {self.path}.") from None
        with held:
            yield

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
        return self.path / "checkpoints" / f"epoch-{epoch:03}{CHECKPOINT_SUFFIX[framework]}"

    def checkpoints(self) -> list[tuple[int, Path]]:
        matches = ((CHECKPOINT.fullmatch(p.name), p) for p in self.path.glob("checkpoints/*"))
        return sorted((int(match[1]), path) for match, path in matches if match)

    def last_epoch(self) -> int:
        """The epoch of the last whole checkpoint, or 0."""
        return next((epoch for epoch, path in self.checkpoints()[::-1] if _is_whole(path)), 0)

    def rewind(self, epoch: int) -> None:
        """Remove what the run wrote after `epoch`, and no other file."""
        self.write_metrics(self.read_metrics(epoch))
        self.model_file.unlink(missing_ok=True)
        for saved, path in self.checkpoints():
            if saved > epoch:
                path.unlink()
        for draft in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"checkpoints/{PARTIAL}*")]:
            shutil.rmtree(draft)

    def remove(self) -> None:
        """Remove the run's files, and its folders if that leaves them empty."""
        with self.locked():
            self.rewind(0)
            self.metrics_file.unlink()
            self.config_file.unlink()
        (self.path / LOCK).unlink(missing_ok=True)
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
        trainer = make_trainer(config.framework, setup)
        self.restore(trainer, epoch, config.framework)
        return trainer


def is_empty(folder: Path) -> bool:
    """Whether it holds nothing but what a killed process leaves."""
    names = (entry.name for entry in folder.iterdir()) if folder.exists() else ()
    return all(name == LOCK or name.startswith(PARTIAL) for name in names)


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

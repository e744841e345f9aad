"""TensorBoard, through its record writer: its higher writers import TensorFlow or PyTorch."""

import io
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ports.runs.folder import Metrics
from ports.runs.tracking import PREDICTIONS, Sample


class Client:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        logs = folder / "tensorboard"
        logs.mkdir(exist_ok=True)
        self._writer = RecordWriter((logs / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._write(file_version="brain.Event:2")
        # Readers drop what earlier files said: a resumed run sends its whole history again.
        self._write(session_log=SessionLog(status=SessionLog.START))
        self._write(summary=hparams_pb(settings, trial_id=str(folder)))

    def log(self, epoch: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        summary = Summary()
        for name, value in metrics.items():
            summary.value.add(tag=name, simple_value=value)
        for number, (pixels, caption) in enumerate(samples):
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "PNG")
            height, width, _ = pixels.shape
            image = Summary.Image(height=height, width=width, encoded_image_string=file.getvalue())
            summary.value.add(tag=f"{PREDICTIONS}/{number}", image=image)
            # Text is read as Markdown, which shows an indented line as it is.
            summary.MergeFrom(text_pb(f"{PREDICTIONS}/{number}/caption", f"    {caption}"))
        self._write(step=epoch, summary=summary)

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, **content: object) -> None:
        self._writer.write(Event(wall_time=time.time(), **content).SerializeToString())
        self._writer.flush()

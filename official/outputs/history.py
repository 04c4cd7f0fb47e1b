"""Records a run's metrics as they come, in `metrics.jsonl` and for TensorBoard."""

import contextlib
import io
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from official import files
from official.outputs import console

_RECORD_START = b'{"split"'


class History:
    """The curves of a run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self._events = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}.samestep"
        self._recorded: set[tuple[str, int]] = set()

    def rewind(self, step: int) -> None:
        """Drops what was recorded after `step`, which is about to be done again."""
        with files.writing(self._path):
            content = self._path.read_bytes() if self._path.is_file() else b""
        *lines, unended = content.split(b"\n")
        if not _RECORD_START.startswith(unended[: len(_RECORD_START)]):  # Else a crash cut it.
            lines.append(unended)
        # Lines that are no records stay.
        keys = [(line, _key_of(line)) for line in lines]
        kept = [(line, key) for line, key in keys if key is None or (step and key[1] <= step)]
        files.write_bytes(self._path, b"".join(line + b"\n" for line, _ in kept))
        self._recorded = {key for _, key in kept if key}
        self._add_event(file_version="brain.Event:2")
        # This tells TensorBoard, too, to forget the later steps.
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def record(self, split: str, step: int, metrics: Mapping[str, Any]) -> None:
        if (split, step) in self._recorded:
            return
        scalars = console.scalars(metrics)
        files.append_json(self._path, {"split": split, "step": step, **scalars})
        values = [Summary.Value(tag=f"{split}/{k}", simple_value=v) for k, v in scalars.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def show(self, step: int, pictures: Mapping[str, np.ndarray]) -> None:
        for name, pixels in pictures.items():
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, "PNG")
            height, width = pixels.shape[:2]
            image = Summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
            self._add_event(
                step=step, summary=Summary(value=[Summary.Value(tag=name, image=image)])
            )

    def _add_event(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        files.append_bytes(self._events, record.getvalue())


def _key_of(line: bytes) -> tuple[str, int] | None:
    """A record's split and step."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"split": str(split), "step": int(step)}:
                return split, step
    return None

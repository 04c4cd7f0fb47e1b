"""A run's files for TensorBoard."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from official import files
from official.errors import printable

_SPLITS = ("train", "eval")
_NO_CURVES = ("epoch", "examples", "learning_rate")  # Nothing to compare between the splits.


class Board:
    """The folder has each metric as "train/loss" and "eval/loss".

    A chart shows one name, with a line for each folder. So the folders `train` and `eval` inside
    have the metrics again, as plain "loss".
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file_name = f"events.out.tfevents.{time.time_ns()}.samestep"

    def rewind(self, step: int) -> None:
        """Tells TensorBoard to forget the steps after `step`."""
        for inner in ("", *_SPLITS):
            self._add(inner, file_version="brain.Event:2")
            self._add(inner, step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_hyperparameters(self, settings: Mapping[str, Any]) -> None:
        # With a name of its own, a run is not merged with others of the same settings.
        self._add("", summary=hparams_pb(dict(settings), printable(str(self._folder.parent))))

    def add_scalars(self, split: str, step: int, scalars: Mapping[str, float]) -> None:
        with_split = {f"{split}/{name}": value for name, value in scalars.items()}
        self._add("", step=step, summary=_summary_of(with_split))
        curves = {name: value for name, value in scalars.items() if name not in _NO_CURVES}
        self._add(split, step=step, summary=_summary_of(curves))

    def add_picture(self, name: str, step: int, pixels: np.ndarray) -> None:
        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "PNG")
        height, width = pixels.shape[:2]
        image = Summary.Image(height=height, width=width, encoded_image_string=png.getvalue())
        self._add("", step=step, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def _add(self, inner: str, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        files.append_bytes(self._folder / inner / self._file_name, record.getvalue())


def _summary_of(scalars: Mapping[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=k, simple_value=v) for k, v in scalars.items()])

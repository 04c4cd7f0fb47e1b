"""Records a run's metrics as they come, in `metrics.jsonl` and for TensorBoard."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from official import files
from official.outputs import console
from official.outputs.board import Board

_RECORD_START = b'{"split"'


class History:
    """The curves of a run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self._board = Board(folder / "tensorboard")
        self._recorded: set[tuple[str, int]] = set()

    def rewind(self, step: int) -> None:
        """Drops what was recorded after `step`, which is about to be done again."""
        with files.writing(self._path):
            content = files.read_bytes(self._path) if files.is_file(self._path) else b""
        *lines, unended = content.split(b"\n")
        if not _RECORD_START.startswith(unended[: len(_RECORD_START)]):  # Else a crash cut it.
            lines.append(unended)
        # Lines that are no records stay.
        keys = [(line, _key_of(line)) for line in lines]
        kept = [(line, key) for line, key in keys if key is None or (step and key[1] <= step)]
        files.write_bytes(self._path, b"".join(line + b"\n" for line, _ in kept))
        self._recorded = {key for _, key in kept if key}
        self._board.rewind(step)

    def describe(self, settings: Mapping[str, Any]) -> None:
        self._board.add_hyperparameters(settings)

    def record(self, split: str, step: int, metrics: Mapping[str, Any]) -> None:
        if (split, step) in self._recorded:
            return
        scalars = console.scalars(metrics)
        files.append_json(self._path, {"split": split, "step": step, **scalars})
        self._board.add_scalars(split, step, scalars)

    def show(self, step: int, pictures: Mapping[str, np.ndarray]) -> None:
        for name, pixels in pictures.items():
            self._board.add_picture(name, step, pixels)


def _key_of(line: bytes) -> tuple[str, int] | None:
    """A record's split and step."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"split": str(split), "step": int(step)}:
                return split, step
    return None

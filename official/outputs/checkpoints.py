"""Checkpoints: one safetensors file a step, written atomically, with a version and a checksum."""

import json
import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from official import files
from official.errors import UserError

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


def encode(arrays: Mapping[str, np.ndarray], progress: Mapping[str, Any]) -> bytes:
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    tensors["progress"] = np.frombuffer(json.dumps(progress).encode(), np.uint8)
    tensors["format_version"] = np.array(FORMAT_VERSION)
    return safetensors.numpy.save(tensors | {"crc32": np.array(_checksum(tensors))})


def decode(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays and the progress. Raises `ValueError` if the content is damaged."""
    try:
        tensors = safetensors.numpy.load(content)
        if tensors.pop("crc32") != _checksum(tensors):
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, KeyError):
        raise ValueError("it is cut short or is no checkpoint") from None
    if (version := tensors.pop("format_version")) > FORMAT_VERSION:
        raise UserError(f"The checkpoint has format {version}, which is newer. Upgrade Samestep.")
    return tensors, json.loads(tensors.pop("progress").tobytes())


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, model_dir: Path) -> None:
        self.folder = model_dir / "checkpoints"

    def steps(self) -> list[int]:
        names = (path.name for path in self.folder.glob("step-*.safetensors"))
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(r"step-(\d+)\.\w+", name)))

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.safetensors"

    def save(self, step: int, content: bytes, keep: int, best_step: int | None) -> None:
        """Writes a checkpoint, and only then prunes all but the newest `keep` and the best."""
        files.write_bytes(self.path(step), content)
        # Any later step is a damaged file that a resume skipped.
        kept = [s for s in self.steps() if s <= step][-keep:]
        for old in set(self.steps()) - {*kept, best_step}:
            self.path(old).unlink(missing_ok=True)

    def read(self, which: str = "last") -> bytes:
        """Returns the newest checkpoint that is whole, or the best one that this knows of."""
        faults = []
        for step in reversed(self.steps()):
            try:
                content, progress = self._read(step)
            except (ValueError, OSError) as error:
                faults.append(f"{self.path(step)} cannot be used: {error}")
                continue
            for fault in faults:
                log.warning(f"{fault}. Using step {step}.")
            return content if which == "last" else self._read_best(progress["best_step"])
        if faults:
            raise UserError(f"{faults[0]}, and no older one can. Restore it, or start a new run.")
        raise UserError(f"{self.folder.parent} has no checkpoint. Name a run that has trained.")

    def _read(self, step: int) -> tuple[bytes, dict[str, Any]]:
        content = self.path(step).read_bytes()
        return content, decode(content)[1]

    def _read_best(self, step: int | None) -> bytes:
        if step is None:
            raise UserError("This run has not been evaluated, so it has no best checkpoint yet.")
        try:
            return self._read(step)[0]
        except (ValueError, OSError) as error:
            raise UserError(f"The best checkpoint, {self.path(step)}, is lost: {error}.") from None


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    return crc

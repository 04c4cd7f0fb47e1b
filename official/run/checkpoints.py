"""Checkpoints: one safetensors file a step, written atomically, with a version and a checksum."""

import contextlib
import json
import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from official import files, stored
from official.errors import UserError

FORMAT_VERSION = 1
MODEL = "model/"  # A weight's name is this, and then its Keras path.
AVERAGE = "average/"  # The name of its average has this in place of that.
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})\.safetensors")
log = logging.getLogger(__name__)


class Content(NamedTuple):
    """What a checkpoint holds."""

    arrays: Mapping[str, np.ndarray]
    progress: Mapping[str, Any]  # As JSON.


def encode(arrays: Mapping[str, np.ndarray], progress: Mapping[str, Any]) -> bytes:
    return safetensors.numpy.save(_tensors(Content(arrays, progress)))


def decode(content: bytes) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the arrays and the progress. Raises `ValueError` if the content is damaged."""
    try:
        tensors = safetensors.numpy.load(content)
        if tensors.pop("crc32").item() != _checksum(tensors):
            raise ValueError("its checksum is wrong")
        stored.check_version(tensors.pop("format_version").item(), FORMAT_VERSION, "The checkpoint")
        return tensors, dict(stored.parse(tensors.pop("progress").tobytes()))
    except (safetensors.SafetensorError, KeyError, TypeError):
        raise ValueError("it is cut short or is no checkpoint") from None


def averaged_by(average: str) -> str:
    """From the name of an average to that of its weight."""
    return MODEL + average.removeprefix(AVERAGE)


def with_averages(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns a checkpoint's arrays, with any averaged weights in place of the model's."""
    averages = {averaged_by(name): arrays[name] for name in arrays if name.startswith(AVERAGE)}
    return {**arrays, **averages}


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, model_dir: Path) -> None:
        self.folder = model_dir / "checkpoints"
        self.last_read: Path | None = None
        self._once_kept: set[int | None] = set()  # Checkpoints name these as their best.

    def steps(self) -> list[int]:
        try:
            names = [entry.name for entry in files.scan(self.folder)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise UserError(f"{self.folder} cannot be read: {error.strerror}.") from None
        return sorted(int(match[1]) for match in map(_NAME.fullmatch, names) if match)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.safetensors"

    def save(self, step: int, content: bytes | Content, keep: int, kept_step: int | None) -> None:
        """Writes a checkpoint, and only then prunes all but the newest `keep` and `kept_step`."""
        with files.replacing(self.path(step)) as partial:
            if isinstance(content, Content):
                _write(partial, content)
            else:
                partial.write_bytes(content)
        self._once_kept.add(kept_step)
        with files.writing(self.folder):
            steps = self.steps()
            for later in steps[steps.index(step) + 1 :]:  # A resume has skipped it.
                files.rename(self.path(later), Path(f"{self.path(later)}.damaged"))
            for old in steps[: steps.index(step) + 1][:-keep]:
                if old != kept_step:
                    files.remove(self.path(old), is_referred_to=old in self._once_kept)

    def remove_after(self, step: int) -> None:
        with files.writing(self.folder):
            for later in reversed(self.steps()):
                if later > step:
                    files.remove(self.path(later))

    def read(self, which: str = "last", falls_back: bool = False) -> bytes:
        """Returns the newest checkpoint, or the best one that this knows of.

        Args:
            which: "last" or "best".
            falls_back: Takes an older one in place of one that is damaged. Only training may,
                since it does the lost steps again.
        """
        faults = []
        steps = self.steps()
        for step in reversed(steps):
            try:
                content, progress = self._read(step)
            except ValueError as error:
                if self.steps() != steps:  # A run that is training has pruned it.
                    return self.read(which, falls_back)
                faults.append(f"{self.path(step)} cannot be used: {error}")
                continue
            if faults and not falls_back:
                raise UserError(
                    f"{faults[0]}.",
                    advice="Restore it, resume the training, or move it away to use "
                    f"{self.path(step).name}.",
                )
            for fault in faults:
                log.warning(f"{fault}. Using step {step}.")
            return content if which == "last" else self._read_best(progress.get("best_step"))
        if faults:
            raise UserError(
                f"{faults[0]}, and no older one can.", advice="Restore it, or start a new run."
            )
        raise UserError(
            f"{self.folder.parent} has no checkpoint.", advice="Name a run that has trained."
        )

    def read_step(self, step: int) -> bytes:
        try:
            return self._read(step)[0]
        except ValueError as error:
            raise UserError(f"{self.path(step)} cannot be used: {error}.") from None

    def _read(self, step: int) -> tuple[bytes, dict[str, Any]]:
        """A file that cannot be read now may well be whole, so no older one takes its place."""
        path = self.last_read = self.path(step)
        try:
            if not files.is_file(path):
                raise ValueError("it is missing")
            content = files.read_bytes(path)
        except FileNotFoundError:
            raise ValueError("it is missing") from None
        except OSError as error:
            raise UserError(
                f"{path} cannot be read: {error.strerror}.",
                advice="Fix that, or move it away to go on from the one before.",
            ) from None
        _, progress = decode(content)
        if progress.get("step", step) != step:  # A resume would take whole ones for damaged.
            raise stored.damaged(path, "progress.step", "it is not the step in the file's name")
        return content, progress

    def _read_best(self, step: int | None) -> bytes:
        if step is None:
            raise UserError("This run has not been evaluated, so it has no best checkpoint yet.")
        try:
            return self._read(stored.typed(step, stored.Count, self.last_read, "best_step"))[0]
        except ValueError as error:
            raise UserError(f"The best checkpoint, {self.path(step)}, is lost: {error}.") from None


def _tensors(content: Content) -> dict[str, np.ndarray]:
    tensors = {name: np.asarray(array, order="C") for name, array in content.arrays.items()}
    tensors["progress"] = np.frombuffer(json.dumps(content.progress).encode(), np.uint8)
    tensors["format_version"] = np.array(FORMAT_VERSION)
    return tensors | {"crc32": np.array(_checksum(tensors))}


def _write(path: Path, content: Content) -> None:
    """Unlike `encode`, this makes no copy, and leaves Python's lock to the training loop."""
    path.touch()
    usual_mode = path.stat().st_mode  # The library would let only the owner read it.
    try:
        safetensors.numpy.save_file(_tensors(content), path)
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise OSError(int(number[1]) if number else None, str(error)) from None
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(usual_mode)


def _checksum(tensors: Mapping[str, np.ndarray]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, crc)
    return crc

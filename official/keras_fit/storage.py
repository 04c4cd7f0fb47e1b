"""A fit's `model_dir`: checkpoints of all that the user's process holds, and the results."""

import collections
import contextlib
import dataclasses
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.errors import RunError, UserError
from official.keras_fit.reading import Digest
from official.migrate.v0_3 import fit_variables
from official.outputs import checkpoints, stored
from official.outputs.background import Background
from official.outputs.checkpoints import Checkpoints
from official.training import state

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Version 1 numbered the variables.


@dataclasses.dataclass
class Position:
    """Where a fit stands. Checkpoints store these fields by name."""

    first_epoch: int
    epoch: int  # The one under way, or the next.
    batches: int = 0  # Of that epoch, that are trained.
    step: int = 0
    validations: int = 0
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of the last batch or epoch.
    stop_training: bool = False
    is_epoch_trained: bool = False  # Whether that epoch lacks only its validation and callbacks.
    # Of a dataset, as `Reading.digest` gives them: each trained epoch by its number, the first
    # validation, and the batches of the epoch under way.
    epochs_read: dict[str, Digest] = dataclasses.field(default_factory=dict)
    validation_read: Digest | None = None
    reading: Digest | None = None
    first_rows: Any = None  # In the first epoch, `Reading.rows` of those batches.
    last_batch: str = ""  # What 0.3.0 has in place of those: a digest of the last batch.


class Storage:
    """Saves and restores `variables`, and what `callbacks` have noted since training began."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        model: keras.Model,
        variables: Mapping[str, tf.Variable],
        callbacks: Sequence[Any],
    ) -> None:
        self._weights = state.weights_that_must_be_finite(model)
        self._background = Background()
        self._checkpoints = Checkpoints(folder)
        self._keep = keep
        self._model = model
        self._variables = variables
        self._stored_variables = variables  # Those that the checkpoint has, by its names.
        seen = collections.Counter[str]()
        self._callbacks = {}
        for callback in callbacks:
            if not isinstance(callback, keras.callbacks.ProgbarLogger):
                name = type(callback).__name__
                self._callbacks[f"{name}#{seen[name]}"] = callback
                seen[name] += 1
        self._at_start: dict[str, dict[str, Any]] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._notes: dict[str, dict[str, Any]] = {}

    @property
    def has_read(self) -> bool:
        return bool(self._arrays)

    def note_start(self) -> None:
        """Attributes that stay as they are now are settings, which a later call may change."""
        self._at_start = {name: _attributes(c, {}) for name, c in self._callbacks.items()}

    def save(
        self, position: Position, prunes: bool = True, keeps_epoch_start: bool = False
    ) -> None:
        """Takes a snapshot, which is written in the background."""
        self.finish()
        weights = {name: state.frozen(weight.value) for name, weight in self._weights.items()}
        arrays = {name: state.frozen(variable) for name, variable in self._variables.items()}
        notes = {}
        for name, callback in self._callbacks.items():
            now, before = _attributes(callback, arrays), self._at_start[name]
            notes[name] = {
                key: now[key] for key in now if key not in before or now[key] != before[key]
            }
        where = _encode(vars(position), arrays)
        progress = {"fit_version": FORMAT_VERSION, "position": where, "callbacks": notes}
        step = position.step
        keep = self._keep if prunes else sys.maxsize
        kept_step = step - position.batches if keeps_epoch_start else None

        def write() -> None:
            state.check_finite(weights, step)
            self._checkpoints.save(step, checkpoints.Content(arrays, progress), keep, kept_step)

        self._background.start(write)

    def finish(self, waits: bool = True) -> None:
        """Returns once the last snapshot is durable, and raises if it could not be saved."""
        if waits or not self._background.is_running:
            self._background.finish()

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """A save that fails does not hide the error that ended the block."""
        try:
            yield
        except BaseException:
            try:
                self.finish()
            except RunError as failure:
                log.warning(f"The last steps are not saved. {failure}")
            raise
        self.finish()

    def read(self) -> Position:
        return self._take(self._checkpoints.read(falls_back=True))

    def go_back_to(self, step: int) -> Position | None:
        """As `read`, for an earlier checkpoint if there is one. All later ones are removed."""
        if step not in self._checkpoints.steps():
            return None
        position = self._take(self._checkpoints.read_step(step))
        self._checkpoints.remove_after(step)
        return position

    def _take(self, checkpoint: bytes) -> Position:
        self._arrays, content = checkpoints.decode(checkpoint)
        path = self._checkpoints.last_read
        notes = dict[str, dict[str, Any]]
        self._notes = stored.typed(content.get("callbacks"), notes, path, "callbacks")
        variables = self._variables
        version = stored.typed(content.get("fit_version", 1), int, path, "fit_version")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, which is newer. Upgrade Samestep.")
        if version == 1:
            in_order = fit_variables.in_order(self._model)
            variables = {f"variable/{place}": each for place, each in enumerate(in_order)}
        shapes = {n: np.shape(a) for n, a in self._arrays.items() if not n.startswith("array/")}
        if shapes != {name: tuple(variable.shape) for name, variable in variables.items()}:
            raise UserError(
                f"{self._checkpoints.folder.parent} holds a run of another model, optimizer or set "
                f"of metrics: its {len(shapes)} variables do not have the shapes of these "
                f"{len(variables)}. Use a new model_dir."
            )
        for name, variable in variables.items():
            stored.check_kind(self._arrays[name], tf.as_dtype(variable.dtype).name, path, name)
        self._stored_variables = variables
        return _read_position(_decode(content.get("position"), self._arrays), path)

    def restore(self) -> None:
        """Puts back what `read` found."""
        for name, variable in self._stored_variables.items():
            variable.assign(self._arrays[name])
        for name, callback in self._callbacks.items():
            vars(callback).update(_decode(self._notes.get(name, {}), self._arrays))


def _read_position(content: Any, path: Path | None) -> Position:
    if not isinstance(content, dict):  # An array would pass for a mapping, as it can be indexed.
        raise stored.damaged(path, "position", "it is not an object")
    position = stored.typed(content, Position, path, "position")
    for name in ("batches", "step", "validations"):
        stored.typed(getattr(position, name), stored.Count, path, f"position.{name}")
    return position


def _attributes(callback: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Those that are numbers, text or arrays, or containers of them."""
    found = {}
    for name, value in vars(callback).items():
        try:
            found[name] = _encode(value, arrays)
        except TypeError:
            continue
    return found


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Returns JSON, in which a list's first entry says what it holds. Arrays go into `arrays`."""
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        array = np.array(value)  # A callback may change its own while this is written.
        if array.dtype.kind not in "biuf":
            raise TypeError
        name = f"array/{len(arrays)}"
        arrays[name] = array
        return ["array", name]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _encode(part, arrays) for key, part in value.items()}
    if type(value) in (list, tuple):
        return [type(value).__name__, *(_encode(part, arrays) for part in value)]
    raise TypeError


def _decode(content: Any, arrays: dict[str, np.ndarray]) -> Any:
    match content:
        case ["array", str(name)] if name in arrays:
            return arrays[name].copy()[()]
        case ["list", *parts]:
            return [_decode(part, arrays) for part in parts]
        case ["tuple", *parts]:
            return tuple(_decode(part, arrays) for part in parts)
        case dict():
            return {key: _decode(part, arrays) for key, part in content.items()}
    return content

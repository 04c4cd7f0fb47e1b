"""The content of a fit's checkpoints: all that the user's process holds."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official import stored
from official.datasets import hashing
from official.engine import host_weights, state
from official.errors import UserError
from official.keras_fit.row_digest import RowSum
from official.migrate.v0_3 import fit_variables
from official.run import checkpoints
from official.run.checkpoints import Checkpoints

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
    # Of a dataset, as `RowDigest.total` gives them: each trained epoch by its number, the first
    # validation, and the batches of the epoch under way.
    epochs_read: dict[str, RowSum] = dataclasses.field(default_factory=dict)
    validation_read: RowSum | None = None
    reading: RowSum | None = None
    first_rows: Any = None  # In the first epoch, `RowDigest.rows` of those batches.
    last_batch: str = ""  # What 0.3.0 has in place of those: a digest of the last batch.


class Storage:
    """What a checkpoint has of `variables`, and of what `callbacks` note during training."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        model: keras.Model,
        variables: Mapping[str, tf.Variable],
        callbacks: Sequence[Any],
    ) -> None:
        self._weights = host_weights.weights_that_must_be_finite(model)
        self._checkpoints = checkpoints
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
        self._at_start: dict[str, dict[str, str]] = {}
        self._arrays: dict[str, np.ndarray] = {}
        self._notes: dict[str, dict[str, Any]] = {}

    @property
    def has_read(self) -> bool:
        return bool(self._arrays)

    def note_start(self) -> None:
        """Attributes that stay as they are now are settings, which a later call may change."""
        self._at_start = {name: _fingerprints(c) for name, c in self._callbacks.items()}

    def snapshot(self, position: Position, keeps_epoch_start: bool) -> state.Snapshot:
        weights = {
            name: host_weights.frozen(weight.value) for name, weight in self._weights.items()
        }
        arrays = {name: host_weights.frozen(variable) for name, variable in self._variables.items()}
        notes = {}
        for name, callback in self._callbacks.items():
            before, restored = self._at_start[name], self._notes.get(name, {})
            notes[name] = {
                key: _encode(vars(callback)[key], arrays)
                for key, now in _fingerprints(callback).items()
                if now != before.get(key) or key in restored
            }
        where = _encode(vars(position), arrays)
        progress = {"fit_version": FORMAT_VERSION, "position": where, "callbacks": notes}
        kept_step = position.step - position.batches if keeps_epoch_start else None
        content = checkpoints.Content(arrays, progress)
        return state.Snapshot(position.step, content, weights, kept_step)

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
        stored.check_version(version, FORMAT_VERSION, path)
        if version == 1:
            in_order = fit_variables.in_order(self._model)
            variables = {f"variable/{place}": each for place, each in enumerate(in_order)}
        state.check_fit(variables, self._arrays, path)
        names = {name for name in self._arrays if not name.startswith("array/")}
        if surplus := sorted(names - variables.keys()):
            raise UserError(
                f"The checkpoint is of another model, optimizer or set of metrics: it has "
                f"{surplus[0]}, and this one does not.",
                advice="Use a new model_dir.",
            )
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


def _fingerprints(callback: Any) -> dict[str, str]:
    """Of its attributes that are numbers, text or arrays, or containers of them."""
    found = {}
    for name, value in vars(callback).items():
        arrays: dict[str, np.ndarray] = {}
        try:
            content = _encode(value, arrays)
        except TypeError:
            continue
        found[name] = f"{content!r} {hashing.of_arrays(map(np.atleast_1d, arrays.values()))}"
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

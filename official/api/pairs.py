"""Sources of inputs `x` and targets `y`, from arrays or from files."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets import file_hashes, folders, hashing
from official.datasets.entries import Entries, cached
from official.datasets.source import ArraySource, Example, Source, digest
from official.errors import UserError

Pair = tuple[Any, Any]  # Inputs, or their files, and targets.
Reader = Callable[[Path], Any]


def source(pair: Pair, read: Reader | None) -> Source:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise UserError("Give data as a pair, (inputs, targets), with a row for each example.")
    inputs, targets = pair
    if read:
        return _Files(list(map(Path, inputs)), _numbers(targets, "The targets"), read)
    return ArraySource(x=_numbers(inputs, "The inputs"), y=_numbers(targets, "The targets"))


def read_file(read: Reader, path: Path, like: tf.TensorSpec | None = None) -> np.ndarray:
    try:
        array = _numbers(read(path), str(path))
    except UserError:
        raise
    except Exception as error:  # The user's reader may raise anything.
        raise UserError(f"{path} cannot be read: {error}") from None
    if like is None:
        return array
    if array.shape != like.shape:
        raise UserError(f"{path} has the shape {array.shape}, but others {like.shape}.")
    converted = array.astype(like.dtype.name)
    if not np.array_equal(array, converted, equal_nan=True):
        raise UserError(
            f"{path} has {array.dtype} values that do not fit the {like.dtype.name} of the first "
            "file.",
            advice="Make `read` return one type.",
        )
    return converted


class _Files(Source):
    """Reads each file when its example is due. All must give the shape of the first."""

    def __init__(self, paths: Sequence[Path], targets: np.ndarray, read: Reader) -> None:
        if len(paths) != len(targets) or not paths:
            raise UserError(f"There are {len(paths)} files and {len(targets)} targets.")
        self._paths, self._targets, self._read = paths, ArraySource(y=targets), read
        first = read_file(read, paths[0])
        self._first = tf.TensorSpec(first.shape, first.dtype)

    def __len__(self) -> int:
        return len(self._paths)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        def read(index: int) -> np.ndarray:
            return read_file(self._read, self._paths[index], self._first)

        x = tf.numpy_function(read, [index], self._first.dtype, stateful=False)
        return {"x": tf.ensure_shape(x, self._first.shape), **self._targets.example(index, key)}

    def fingerprint(self) -> str:
        return digest([self._targets.fingerprint(), *map(os.path.basename, self._paths)])

    @cached
    def manifest_entries(self) -> Entries:
        paths = list(map(str, self._paths))
        are_images = all(path.lower().endswith(folders.IMAGE_SUFFIXES) for path in paths)
        targets = hashing.as_text(self._targets.manifest_entries().hashes)
        return Entries.of(
            "files" if are_images else "rows", paths, file_hashes.of_files(paths), targets
        )

    def name(self, index: int) -> str:
        return str(self._paths[index])


def _numbers(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise UserError(
            f"{what} must have one shape.", advice="Pad them, or write a Task."
        ) from None
    if array.dtype.kind not in "biuf":
        raise UserError(
            f"{what} must be numbers, not {array.dtype}.", advice="For files, give `read`."
        )
    return array.astype(np.float32) if array.dtype == np.float64 else array

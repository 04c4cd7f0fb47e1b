"""A run's `model.weights.h5`, and messages for what TensorFlow cannot write."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from official import files
from official.internals import keras_hooks


def write_weights(model: keras.Model, folder: Path) -> None:
    # HDF5's library crashes on a full disk, so it writes to memory.
    files.write_bytes(folder / "model.weights.h5", keras_hooks.weights_as_hdf5(model))


@contextlib.contextmanager
def writing_in_tensorflow(path: Path) -> Iterator[None]:
    """As `files.writing`, for TensorFlow's own errors."""
    with files.writing(path):
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2].split(" [Op:")[0]) from None

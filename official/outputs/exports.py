"""The forms in which a trained model leaves a run: Keras's weights, and a SavedModel."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official import files
from official.errors import UserError
from official.internals import keras_hooks

Endpoint = tuple[Callable[..., Any], list[tf.TensorSpec]]  # A function and its signature.
_SAVED_MODEL_PART = re.compile(
    rf"saved_model\.pb|fingerprint\.pb|assets|variables(/variables\.[-\w]+)?|{files.PARTIAL}.*"
)


def write_weights(model: keras.Model, folder: Path) -> None:
    # HDF5's library crashes on a full disk, so it writes to memory.
    files.write_bytes(folder / "model.weights.h5", keras_hooks.weights_as_hdf5(model))


def write_saved_model(model: keras.Model, endpoints: Mapping[str, Endpoint], folder: Path) -> None:
    """Writes a SavedModel that needs only TensorFlow. It replaces nothing but an earlier one."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --export_dir a new folder.")
    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, (function, signature) in endpoints.items():
        archive.add_endpoint(name, tf.autograph.experimental.do_not_convert(function), signature)
    with files.replacing_folder(folder) as staged:
        with writing_in_tensorflow(folder):
            archive.write_out(str(staged), verbose=False)
        _check_all_is_superseded(folder, staged)


@contextlib.contextmanager
def writing_in_tensorflow(path: Path) -> Iterator[None]:
    """As `files.writing`, for TensorFlow's own errors."""
    with files.writing(path):
        try:
            yield
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2].split(" [Op:")[0]) from None


def _check_all_is_superseded(folder: Path, staged: Path) -> None:
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_ours = _SAVED_MODEL_PART.fullmatch(str(name)) or (staged / name).exists()
        if path.is_symlink() or not is_ours:
            raise UserError(
                f"{folder} holds other files, such as {name}. Give --export_dir a new folder."
            )

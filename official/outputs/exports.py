"""The forms in which a trained model leaves a run: Keras's weights, and a SavedModel."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official import files
from official.errors import UserError

Endpoint = tuple[Callable[..., Any], list[tf.TensorSpec]]  # A function and its signature.
_SAVED_MODEL_PARTS = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}


def write_weights(model: keras.Model, folder: Path) -> None:
    with files.replacing(folder / "model.weights.h5") as partial:
        model.save_weights(partial)


def write_saved_model(model: keras.Model, endpoints: Mapping[str, Endpoint], folder: Path) -> None:
    """Writes a SavedModel that needs only TensorFlow. It replaces nothing but an earlier one."""
    if folder.is_file() or {path.name for path in folder.glob("*")} - _SAVED_MODEL_PARTS:
        raise UserError(f"{folder} holds other files. Give --export_dir a new folder.")
    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, (function, signature) in endpoints.items():
        archive.add_endpoint(name, tf.autograph.experimental.do_not_convert(function), signature)
    with files.writing(folder), tempfile.TemporaryDirectory() as scratch:
        staged = f"{scratch}/model"  # The temporary folder's own mode would be copied too.
        try:
            archive.write_out(staged, verbose=False)
        except tf.errors.OpError as error:
            raise OSError(error.message) from None
        shutil.copytree(staged, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)

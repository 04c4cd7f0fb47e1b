"""The forms in which a trained model leaves a run: Keras's weights, and a SavedModel."""

import contextlib
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official import files
from official.errors import UserError
from official.internals import keras_hooks

log = logging.getLogger(__name__)

Endpoint = tuple[Callable[..., Any], list[tf.TensorSpec]]  # A function and its signature.
_MARK = Path("assets.extra/samestep")  # TensorFlow leaves that folder to others.
_SAVED_MODEL_PART = re.compile(
    r"saved_model\.pb|fingerprint\.pb|assets|variables(/variables\.(index|data-\d+-of-\d+))?"
)


def write_weights(model: keras.Model, folder: Path) -> None:
    # HDF5's library crashes on a full disk, so it writes to memory.
    files.write_bytes(folder / "model.weights.h5", keras_hooks.weights_as_hdf5(model))


def write_saved_model(model: keras.Model, endpoints: Mapping[str, Endpoint], folder: Path) -> None:
    """Writes a SavedModel that needs only TensorFlow. It deletes only an earlier one of ours."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --export_dir a new folder.")
    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, (function, signature) in endpoints.items():
        archive.add_endpoint(name, tf.autograph.experimental.do_not_convert(function), signature)
    with files.replacing_folder(folder) as staged:
        with writing_in_tensorflow(folder):
            archive.write_out(str(staged), verbose=False)
        (staged / _MARK).parent.mkdir()
        (staged / _MARK).write_text("Samestep's next export to this folder replaces it.\n")
        _check_all_is_superseded(folder, staged)
        if (folder / "saved_model.pb").exists() and not (folder / _MARK).exists():
            _keep_beside(folder.resolve())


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
        is_replaced = _SAVED_MODEL_PART.fullmatch(str(name)) or (staged / name).exists()
        is_staging = name.parts[0].startswith(files.PARTIAL)
        if not is_staging and (path.is_symlink() or not is_replaced):
            raise UserError(
                f"{folder} holds other files, such as {name}. Give --export_dir a new folder."
            )


def _keep_beside(folder: Path) -> None:
    kept = folder.with_name(f"{folder.name}.{files.EARLIER}-{files.time_stamp()}")
    with files.replacing_folder(kept) as staged:
        staging = shutil.ignore_patterns(f"{files.PARTIAL}*")
        shutil.copytree(folder, staged, ignore=staging, dirs_exist_ok=True)
    log.warning(f"{folder} held a SavedModel that may not be ours. It is kept as {kept}")

"""Using a trained model: predictions for files, and a SavedModel."""

import functools
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from PIL import Image

from official import files
from official.datasets import folders
from official.errors import UserError
from official.training.task import Task

log = logging.getLogger(__name__)


def predict(task: Task[Any], folder: Path) -> list[dict[str, Any]]:
    """Writes `predictions.json` into `folder`, with any pictures beside it."""
    inputs, predictions = Path(task.settings.inputs), []
    for file in folders.input_files(inputs, task.input_suffixes):
        name = file.relative_to(inputs) if inputs.is_dir() else file.name
        save = functools.partial(_save_picture, folder / "predictions" / name)
        try:
            results = list(task.predict(file, save))
        except UserError as error:
            if not task.settings.skips_bad_examples:
                raise
            log.warning(f"Left out: {error}")
            continue
        for result in results:
            log.info(f"{file}: {result.pop('summary', 'done')}")
            predictions.append({"file": str(file), **result})
    files.write_json(folder / "predictions.json", predictions)
    log.info(f"Predictions are in {folder / 'predictions.json'}")
    return predictions


def export(task: Task[Any]) -> Path:
    """Writes a SavedModel that needs only TensorFlow. It replaces nothing but an earlier one."""
    folder = Path(task.settings.export_dir)
    ours = {"saved_model.pb", "fingerprint.pb", "variables", "assets"}
    if folder.is_file() or {path.name for path in folder.glob("*")} - ours:
        raise UserError(f"{folder} holds other files. Give --export_dir a new folder.")
    archive = keras.export.ExportArchive()
    archive.track(task.model)
    for name, (function, signature) in task.endpoints().items():
        archive.add_endpoint(name, tf.autograph.experimental.do_not_convert(function), signature)
    with files.writing(folder), tempfile.TemporaryDirectory() as whole:
        staged = f"{whole}/model"  # The temporary folder's own mode would be copied too.
        try:
            archive.write_out(staged, verbose=False)
        except tf.errors.OpError as error:
            raise OSError(error.message) from None
        shutil.copytree(staged, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    log.info(f"The SavedModel is in {folder}")
    return folder


def _save_picture(stem: Path, picture: Image.Image, ending: str) -> str:
    """The input's whole name is kept, so that a.jpg and a.png get different pictures."""
    path = stem.with_name(f"{stem.name}.{ending}")
    with files.replacing(path) as partial:
        picture.save(partial, quality=92)
    return str(path.absolute())

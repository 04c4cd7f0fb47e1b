"""Using a trained model: predictions for files, and a SavedModel."""

import logging
import shutil
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official import files
from official.errors import UserError
from official.training.task import Task

log = logging.getLogger(__name__)


def predict(task: Task[Any], folder: Path) -> list[dict[str, Any]]:
    """Writes `predictions.json` into `folder`, with any pictures beside it."""
    predictions = []
    for prediction in task.predict(Path(task.settings.inputs), folder):
        log.info(f"{prediction['file']}: {prediction.pop('summary', '')}")
        predictions.append(prediction)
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
    partial = folder.resolve().with_name(files.PARTIAL + folder.resolve().name)
    try:
        with files.writing(folder):
            archive.write_out(str(partial), verbose=False)
            shutil.copytree(partial, folder, dirs_exist_ok=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    log.info(f"The SavedModel is in {folder}")
    return folder

"""A trained model in the caller's own process."""

import importlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from pycocotools import mask as rle

from official import files
from official.api import running
from official.command import preparation, resuming
from official.command.job import check_facts
from official.datasets import images, progress
from official.datasets.formats import pages
from official.engine.state import State
from official.errors import UserError
from official.outputs.config import RunConfig
from official.run import config
from official.run.checkpoints import Checkpoints
from official.serving import tasks
from official.serving.predicting import Predictions, Results
from official.settings import flags
from official.training.prediction import Input
from official.training.pretrained import Pretrained
from official.training.settings import Settings
from official.training.task import Data, Task

Picture = str | os.PathLike[str] | np.ndarray | Image.Image
Prediction = Any  # A dict, or for a stack of images a list of them.

_PICTURE_TYPES = (str, os.PathLike, np.ndarray, tf.Tensor, Image.Image)
_OUR_MODELS = ("mnist", "resnet", "unet", "detr")


class Predictor:
    """Called with an image, it returns what `predictions.json` would hold. `load` makes one.

    Attributes:
        model: The Keras model, with its trained weights.
        settings: Those of the run.
        class_names: The name of each label, if the model has classes.
    """

    def __init__(self, task: Task[Any]) -> None:
        self.model: keras.Model = task.model
        self.settings: Settings = task.settings
        self.class_names: list[str] | None = task.data.facts.get("class_names")
        self._predictions = Predictions(tasks.to_predict(task))

    def __call__(self, inputs: Picture | Iterable[Picture]) -> Prediction:
        """Predicts for a path, an array or a Pillow image; or in batches, for a list of them."""
        if isinstance(inputs, (*_PICTURE_TYPES, bytes)) or not isinstance(inputs, Iterable):
            return self([inputs])[0]
        prepared = [_as_input(picture) for picture in inputs]
        coming = self._predictions.of(prepared, _keep_in_memory)
        results = list(progress.over(coming, "Predicting", len(prepared)))
        return list(map(_as_prediction, prepared, results))


def load(
    name: str | os.PathLike[str], task: type[Task[Any]] | None = None, **settings: Any
) -> Predictor:
    """Loads a run or published weights, to predict with in this process.

    Args:
        name: A run's folder, a Hugging Face name, or a folder of that format.
        task: The run's task, if its model is your own.
        **settings: Flags as keywords, such as `checkpoint="best"` or `score_threshold=0.8`.

    Raises:
        UserError: There are no such weights, or a setting is wrong.
    """
    name = os.fspath(name)
    stored_model = config.model_in(name)
    task = task or _our_task(name, stored_model or Pretrained.find(name, "resnet", "detr").model)
    kind = running.settings_class(task)
    given = flags.parse(kind, running.as_arguments(kind, settings)) | {"mode": "eval"}

    run_config = config.read(name, kind.model) if stored_model else None
    if run_config is None and (stored_model or "pretrained" not in kind.about()):
        raise UserError(f"{name} holds no trained run.", advice="Give the --model_dir of one.")
    given["model_dir" if run_config else "pretrained"] = name
    resolved = resuming.resolve(kind, given, run_config)

    # Keras keeps its dtype policy and its count of layers' names for each thread. So a new one
    # gives the names that the checkpoint has, and leaves the caller's state alone.
    with ThreadPoolExecutor(1) as new_thread:
        built = new_thread.submit(_build, task, resolved, run_config).result()
    return Predictor(built)


def _our_task(name: str, model: str) -> type[Task[Any]]:
    """A stored name must never choose what is imported, so it is one of ours or is refused."""
    if model == "keras":
        raise UserError(
            f"{name} is a run of api.fit.", advice="Give its model.weights.h5 to load_weights."
        )
    if model not in _OUR_MODELS:
        raise UserError(
            f"{name} holds a run of {model}.", advice="Give its class: load(name, task=MyTask)."
        )
    return importlib.import_module(f"official.{model}.__main__").load_task()


def _build(task_class: type[Task[Any]], settings: Settings, run: RunConfig | None) -> Task[Any]:
    keras.config.set_dtype_policy(preparation.DTYPE_POLICIES[settings.dtype])
    if run is None:
        task = task_class(settings, Data(facts=task_class.pretrained_facts(settings)))
        task.load_pretrained()
        return task
    folder = Path(str(settings.model_dir))
    check_facts(task_class, run, folder)
    task = task_class(settings, Data(facts=run.data.facts))
    checkpoints = Checkpoints(folder)
    state = State(task.model, loads_average=settings.weight_average_decay > 0)
    state.load(checkpoints.read(settings.checkpoint), str(checkpoints.last_read))
    return task


def _as_input(picture: Any) -> Input:
    if isinstance(picture, str | os.PathLike):
        return Path(picture)
    if isinstance(picture, Image.Image):
        with pages.reporting_read_errors("The image"):
            return images.pixels_of(picture)
    if isinstance(picture, np.ndarray | tf.Tensor):
        return np.asarray(picture)
    raise UserError(f"Give a path, an array or a Pillow image, not {type(picture).__name__}.")


def _keep_in_memory(source: Input, picture: Image.Image, ending: str) -> np.ndarray:
    return np.array(picture)


def _as_prediction(source: Input, results: Results) -> Prediction:
    file = files.as_given(source) if isinstance(source, Path) else None
    for result in results:
        result.pop("summary", None)
        for detection in result.get("detections", ()):
            if "segmentation" in detection:
                detection["segmentation"] = rle.decode(detection["segmentation"]).astype(bool)
    entries = [{"file": file, **result} for result in results]
    return entries[0] if len(entries) == 1 else entries

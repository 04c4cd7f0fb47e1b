"""The JSON beside an export, which tells how to call it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from official.engine.state import State
from official.serving import examples, standalone
from official.serving.checking import Agreement
from official.training.serving import ImageServing, Serving, Standalone
from official.training.task import Task
from official.version import version

FORMAT_VERSION = 2  # In version 1, "preprocessing" named no Python and left out the rounding.
_READING = (
    "Decode the file, turn it upright by its EXIF orientation, and put any transparency over "
    'white. Take RGB. If "decoded_channels" is 1, take its mean, rounded down. This does not hold '
    "for a TIFF with several pages, further bands or missing data."
)
_READING_AS_STORED = "Take all channels of the file, with their stored values. Do not scale them."


def of_model(task: Task[Any], format_name: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "format": format_name,
        "model": task.settings.model,
        "samestep": version(),
        "weights_sha256": State(task.model).weights_sha256(),
        "class_names": task.data.facts.get("class_names"),
    }


def preprocessing(serving: Serving, steps: Standalone | None, python: str | None) -> dict[str, Any]:
    """What is left to the caller: in words and numbers, and in any file named `python`."""
    in_words = {}
    if isinstance(serving, ImageServing):
        is_usual = examples.takes_usual_images(serving)
        in_words["reading"] = _READING if is_usual else _READING_AS_STORED
    if steps:
        in_words["before"] = _in_one_line(steps.module.preprocess.__doc__)
        in_words["after"] = _in_one_line(steps.module.postprocess.__doc__)
    if not in_words:
        return {}
    return {"python": python, **in_words, **standalone.parameters(serving, steps)}


def of_function(
    inputs: Iterable[tf.TensorSpec],
    outputs: Mapping[str, tf.TensorSpec],
    meanings: Mapping[str, str],
    left_to_caller: Mapping[str, Any],
    agreement: Agreement,
) -> dict[str, Any]:
    """In a shape, null is any size."""
    return {
        "preprocessing": dict(left_to_caller),
        "inputs": {spec.name: _of_tensor(spec) for spec in inputs},
        "outputs": {
            name: _of_tensor(spec) | {"meaning": meanings.get(name)}
            for name, spec in outputs.items()
        },
        "checked": dataclasses.asdict(agreement),
    }


def _in_one_line(docstring: str | None) -> str:
    return " ".join((docstring or "").split())


def _of_tensor(spec: tf.TensorSpec) -> dict[str, Any]:
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    return {"dtype": spec.dtype.name, "shape": shape}

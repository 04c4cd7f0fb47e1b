"""The JSON beside an export, which tells how to call it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from official.engine.state import State
from official.serving.checking import Agreement
from official.training.task import Task
from official.version import version

FORMAT_VERSION = 1


def of_model(task: Task[Any], format_name: str) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "format": format_name,
        "model": task.settings.model,
        "samestep": version(),
        "weights_sha256": State(task.model).weights_sha256(),
        "class_names": task.data.facts.get("class_names"),
    }


def of_function(
    task: Task[Any],
    inputs: Iterable[tf.TensorSpec],
    outputs: Mapping[str, tf.TensorSpec],
    preprocessing: Mapping[str, Any],
    agreement: Agreement | None,
) -> dict[str, Any]:
    """In a shape, null is any size."""
    if scale := task.data.facts.get("pixel_range"):
        preprocessing = {"black_and_white_of_deeper_images": scale, **preprocessing}
    return {
        "preprocessing": dict(preprocessing),
        "inputs": {spec.name: _of_tensor(spec) for spec in inputs},
        "outputs": {
            name: _of_tensor(spec) | {"meaning": task.output_meanings.get(name)}
            for name, spec in outputs.items()
        },
        "checked": dataclasses.asdict(agreement) if agreement else None,
    }


def _of_tensor(spec: tf.TensorSpec) -> dict[str, Any]:
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    return {"dtype": spec.dtype.name, "shape": shape}

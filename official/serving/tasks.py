"""Gets a task's `Serving`, and refuses a task whose way of serving would be passed over."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.errors import UserError
from official.training.serving import Serving, by_name
from official.training.task import Task

# `Serving` has taken the place of these methods of a task. Nothing calls them.
_FOR_EXPORT = ("bytes_endpoint", "fixed_size_export", "keras_export")
_FOR_PREDICTION = ("predict", "prediction_stages")


def has_serving(task: Task[Any]) -> bool:
    return type(task).serving is not Task.serving


def to_predict(task: Task[Any]) -> Serving:
    _refuse_methods(task, (*_FOR_PREDICTION, *_FOR_EXPORT))
    return task.serving()


def to_export(task: Task[Any]) -> Serving | None:
    """Returns None for a task that has only `endpoints`."""
    if has_serving(task):
        return to_predict(task)
    _refuse_methods(task, _FOR_EXPORT)
    return None if task.endpoints() else task.serving()


def _refuse_methods(task: Task[Any], names: tuple[str, ...]) -> None:
    found = [f"`{name}`" for name in names if hasattr(task, name)]
    if has_serving(task) and hasattr(task, "serve"):
        found.append("`serve`")
    if has_serving(task) and "serve" in task.endpoints():
        found.append('an endpoint named "serve"')
    if found:
        raise UserError(
            f"{type(task).__name__} has {found[0]}, but predictions and exports now come from a "
            "task's `serving()`. The run itself is fine.",
            advice='Follow the step "Serving" under "Upgrading" in Samestep\'s CHANGELOG.md.',
        )


class FirstEndpoint(Serving):
    """Stands for a task that has only `endpoints`."""

    def __init__(self, task: Task[Any]) -> None:
        super().__init__(task)
        self._function, signature, *given = next(iter(task.endpoints().values()))
        self._examples = list(np.asarray(given[0][0])) if given else None
        if len(signature) != 1 or not signature[0].shape.rank:
            raise UserError(
                f"{task.settings.model} serves other inputs than one batch, and only a SavedModel "
                "takes those.",
                advice="Drop --export_format.",
            )
        [self._spec] = signature

    @property
    def input(self) -> tf.TensorSpec:
        return tf.TensorSpec(self._spec.shape, self._spec.dtype, self._spec.name or "inputs")

    def infer(self, prepared: tf.Tensor) -> dict[str, tf.Tensor]:
        return by_name(self._function(prepared))

    def examples(self) -> Sequence[np.ndarray] | None:
        return self._examples

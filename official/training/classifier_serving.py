"""What all image classifiers share after training."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from official.training import classification, multi_label
from official.training.prediction import SavePicture
from official.training.serving import ImageServing, Tensors
from official.training.task import Task

__all__ = ["OUTPUT_MEANINGS", "ClassifierServing", "MultiLabelServing"]

# A classifier's `Serving.output_meanings`.
OUTPUT_MEANINGS = {
    "probabilities": "For each of class_names.",
    "index": "The likeliest of class_names.",
    "label": "That one's name.",
    "logits": "For each of class_names. Their softmax gives probabilities.",
}
_CPU_BATCH, _GPU_BATCH = 8, 64  # In prediction. A CPU's feature maps should fit its cache.


class ClassifierServing(ImageServing):
    """Names the likeliest classes of an image.

    The task's facts have "class_names". Its method `logits` takes what `preprocess` returns, as
    float32, and returns [examples, classes].
    """

    output_meanings = OUTPUT_MEANINGS
    tolerance = 1e-4

    def __init__(self, task: Task[Any]) -> None:
        super().__init__(task)
        self.batch_size = _GPU_BATCH if tf.config.get_visible_devices("GPU") else _CPU_BATCH

    @property
    def input(self) -> tf.TensorSpec:
        """Grey images may have one channel."""
        return tf.TensorSpec([None, None, None, None], tf.uint8, name="images")

    def infer(self, prepared: tf.Tensor) -> Tensors:
        logits = self.task.logits(tf.cast(prepared, tf.float32))
        return classification.answer(logits, self.facts["class_names"])

    def report(
        self, array: np.ndarray, outputs: Mapping[str, np.ndarray], save: SavePicture
    ) -> dict[str, Any]:
        return classification.report(outputs["probabilities"], self.facts["class_names"])


class MultiLabelServing(ClassifierServing):
    """Names every class that an image has. The task is as for `ClassifierServing`."""

    output_meanings: ClassVar = {
        "probabilities": "For each of class_names, on its own. They need not add up to 1.",
        "has_class": "For each of class_names, 1 if its probability is above a half, or else 0.",
        "logits": "For each of class_names. Their sigmoids give probabilities.",
    }

    def infer(self, prepared: tf.Tensor) -> Tensors:
        return multi_label.answer(self.task.logits(tf.cast(prepared, tf.float32)))

    def report(
        self, array: np.ndarray, outputs: Mapping[str, np.ndarray], save: SavePicture
    ) -> dict[str, Any]:
        return multi_label.report(outputs, self.facts["class_names"])

"""Classifies digits: connects the data, the model and the loss to the shared training loop."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.layers import augment
from official.training import classification, classifier_serving
from official.training.drawing import Drawing
from official.training.export import Export
from official.training.prediction import Stages
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, model, preprocessing
from .settings import MnistSettings


class MnistTask(Task[MnistSettings]):
    """Digit classification. `data.load` describes its examples and facts."""

    monitor = "accuracy"  # This metric picks the best checkpoint.
    facts_type = data.StoredFacts
    output_meanings = classifier_serving.OUTPUT_MEANINGS

    @classmethod
    def load_data(cls, settings: MnistSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
        return classification.draw(example, facts)

    def build_model(self) -> keras.Model:
        facts = self.data.facts
        return model.build(
            shape=facts["image_shape"],
            classes=len(facts["class_names"]),
            dropout=self.settings.dropout,
        )

    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Runs the model on a micro-batch.

        Args:
            batch: "image" is uint8 [examples, height, width, channels], and "label" is int32
                [examples].
            training: Whether augmentation and dropout apply.

        Returns:
            The "cross_entropy" of each example, and the number of correct ones as "accuracy".
            The loop divides both by the size of the global batch.
        """
        settings = self.settings
        images = batch["image"]
        if training and settings.augment and settings.shift > 0:
            images = augment.shift_and_flip(images, shift=settings.shift, flip=False)
        logits = self._logits(tf.cast(images, tf.float32), training)
        return classification.outputs(logits, batch["label"])

    def _logits(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        """From float32 [examples, height, width, channels] to [examples, classes]."""
        if self.settings.tta_flip and not training:  # It suits clothes, and not digits.
            return classification.with_mirror_image(self.model, pixels)
        return self.model(pixels, training=training)

    def _prepare(self, images: tf.Tensor) -> tf.Tensor:
        return preprocessing.prepare(images, self.data.facts)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Classifies pictures. This is the SavedModel's function.

        Args:
            images: uint8 [examples, any height, any width, 1 or 3].

        Returns:
            "probabilities" [examples, classes], and the "index" [examples] and the name, as
            "label" [examples], of the likeliest class.
        """
        logits = self._logits(self._prepare(images))
        return classification.answer(logits, self.data.facts["class_names"])

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        yield classification.predict(self, file)

    def prediction_stages(self) -> Stages:
        return classifier_serving.stages(self, self._prepare, self._logits)

    def endpoints(self) -> Mapping[str, Endpoint]:
        images = tf.TensorSpec([None, None, None, None], tf.uint8, name="images")
        return {"serve": (self.serve, [images])}

    def bytes_endpoint(self) -> Endpoint:
        return classifier_serving.bytes_endpoint(self, self._prepare, self._logits)

    def fixed_size_export(self) -> Export:
        facts = self.data.facts
        steps = preprocessing.describe(facts)
        return classifier_serving.fixed_size_export(self._logits, facts["image_shape"], steps)

    def keras_export(self) -> Export:
        return classifier_serving.keras_export(self.model, preprocessing.describe(self.data.facts))

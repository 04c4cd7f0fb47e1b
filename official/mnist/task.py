"""Classifies digits: connects the data, the model and the loss to the shared training loop."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from official.layers import augment
from official.training import (
    Batch,
    Data,
    Drawing,
    ExampleReport,
    Facts,
    Outputs,
    Task,
    class_report,
    classification,
)

from . import data, model
from .serving import MnistServing
from .settings import MnistSettings


class MnistTask(Task[MnistSettings]):
    """Digit classification. `data.load` describes its examples and facts."""

    monitor = "accuracy"  # This metric picks the best checkpoint.
    facts_type = data.StoredFacts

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
            The loop divides both by the size of the global batch. Evaluation also records each
            example's answer.
        """
        settings = self.settings
        images = batch["image"]
        if training and settings.augment and settings.shift > 0:
            images = augment.shift_and_flip(images, shift=settings.shift, flip=False)
        logits = self.logits(tf.cast(images, tf.float32), training)
        scores = classification.outputs(logits, batch["label"])
        losses = {"cross_entropy": scores.losses["cross_entropy"]}  # Each term is [examples].
        records = {} if training else classification.records(logits, batch["label"])
        return Outputs(losses, scores.metrics, records)

    def logits(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        """From float32 [examples, height, width, channels] to [examples, classes]."""
        if self.settings.tta_flip and not training:  # It suits clothes, and not digits.
            return classification.with_mirror_image(self.model, pixels)
        return self.model(pixels, training=training)

    def report_examples(self, records: Mapping[str, np.ndarray]) -> ExampleReport | None:
        return class_report.of_examples(records, self.data.facts["class_names"])

    def serving(self) -> MnistServing:
        return MnistServing(self)

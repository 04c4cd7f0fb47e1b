"""Classifies digits."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official.datasets.source import Batch
from official.layers import augment
from official.training import classification
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, model
from .settings import MnistSettings


class MnistTask(Task[MnistSettings]):
    monitor = "accuracy"

    @classmethod
    def load_data(cls, settings: MnistSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    def build_model(self) -> keras.Model:
        facts = self.data.facts
        return model.build(facts["image_shape"], len(facts["class_names"]), self.settings.dropout)

    def forward(self, batch: Batch, training: bool) -> Outputs:
        images = batch["image"]
        if training and self.settings.shift:
            images = augment.shift_and_flip(images, self.settings.shift, flip=False)
        logits = self.model(tf.cast(images, tf.float32), training=training)
        return classification.outputs(logits, batch["label"])

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Classifies uint8 [examples, height, width, 1 or 3], of any height and width."""
        logits = self.model(data.prepare(images, self.data.facts))
        return classification.answer(logits, self.data.facts["class_names"])

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        yield classification.predict(self, file)

    def endpoints(self) -> Mapping[str, Endpoint]:
        return {"serve": (self.serve, [tf.TensorSpec([None] * 4, tf.uint8, "images")])}

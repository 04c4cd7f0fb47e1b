"""Classifies images: connects the data, the model and the loss to the shared training loop."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.layers import augment
from official.training import classification
from official.training.drawing import Drawing
from official.training.pretrained import Pretrained
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, model, preprocessing
from .settings import ResNetSettings
from .weights import name_in_transformers

log = logging.getLogger(__name__)
HEAD_RATE_FACTOR = 10  # In fine-tuning, the head has far more to learn than the backbone.


class ResNetTask(Task[ResNetSettings]):
    """Image classification. `data.load` describes its examples and facts."""

    monitor = "accuracy"  # This metric picks the best checkpoint.
    facts_type = data.StoredFacts

    @classmethod
    def load_data(cls, settings: ResNetSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
        return classification.draw(example, facts)

    def build_model(self) -> keras.Model:
        num_classes = len(self.data.facts["class_names"])
        network = model.build(size=self.settings.resnet_size, classes=num_classes)
        backbone_layers = network.layers[:-1]  # The last layer is the head.
        for layer in backbone_layers:
            layer.trainable = not self.settings.freeze_backbone
        return network

    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Runs the model on a micro-batch.

        Args:
            batch: "image" is uint8 [examples, image_size, image_size, 3], and "label" is int32
                [examples].
            training: Whether to augment, and to normalize by the batch's own statistics.

        Returns:
            The "cross_entropy" of each example, and the numbers of correct ones as "accuracy" and
            "top5_accuracy". The loop divides all three by the size of the global batch.
        """
        settings = self.settings
        images = batch["image"]
        if training and settings.augment and settings.augmentation != "none":
            images = augment.shift_and_flip(
                images, shift=settings.largest_shift, flip=settings.flip
            )
        # Batch norm is the only layer that `training` affects, so this is all that freezes it.
        use_batch_statistics = training and not settings.freeze_bn
        logits = self.model(tf.cast(images, tf.float32), training=use_batch_statistics)
        return classification.outputs(
            logits, batch["label"], smoothing=settings.label_smoothing, top5=True
        )

    def rate_factor(self, variable: keras.Variable) -> float:
        if self.settings.pretrained and _is_head(variable):
            return HEAD_RATE_FACTOR
        return 1

    @classmethod
    def pretrained_facts(cls, settings: ResNetSettings) -> Facts:
        pretrained = Pretrained.find(str(settings.pretrained), settings.model)
        if pretrained.run:
            return pretrained.run.data.facts
        return {"class_names": pretrained.labels()}

    def load_pretrained(self) -> None:
        """Loads --pretrained. Its head is left out if the number of classes differs."""
        settings = self.settings
        if not settings.pretrained:
            return
        pretrained = Pretrained.find(settings.pretrained, settings.model)
        variables = self.model.weights
        paths = [variable.path for variable in variables]
        array_by_path = pretrained.arrays(paths, name_in_transformers, which=settings.checkpoint)

        num_classes = len(self.data.facts["class_names"])
        head_bias = array_by_path.get("head/bias")  # [pretrained classes]
        if head_bias is None or len(head_bias) != num_classes:
            log.warning(
                f"{pretrained.name} has other classes, so a new head learns these {num_classes}."
            )
            variables = [variable for variable in variables if not _is_head(variable)]
        pretrained.assign(variables, array_by_path)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Classifies pictures. Both --mode predict and the exported model run this.

        Args:
            images: uint8 [examples, any height, any width, 1 or 3].

        Returns:
            "probabilities" [examples, classes], and the "index" [examples] and the name, as
            "label" [examples], of the likeliest class.
        """
        pixels = preprocessing.prepare(images, self.settings)
        logits = self.model(tf.cast(pixels, tf.float32))
        return classification.answer(logits, self.data.facts["class_names"])

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        yield classification.predict(self, file)

    def endpoints(self) -> Mapping[str, Endpoint]:
        images = tf.TensorSpec([None, None, None, None], tf.uint8, name="images")
        return {"serve": (self.serve, [images])}


def _is_head(variable: keras.Variable) -> bool:
    return bool(variable.path.startswith("head/"))

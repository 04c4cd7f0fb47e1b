"""Classifies images."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official.datasets.source import Batch
from official.layers import augment
from official.training import classification
from official.training.pretrained import Pretrained
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, model
from .settings import ResNetSettings

log = logging.getLogger("official.resnet")
HEAD_RATE_FACTOR = 10  # In fine-tuning, the head has far more to learn than the backbone.


class ResNetTask(Task[ResNetSettings]):
    monitor = "accuracy"

    @classmethod
    def load_data(cls, settings: ResNetSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    def build_model(self) -> keras.Model:
        network = model.build(self.settings.resnet_size, len(self.data.facts["class_names"]))
        for layer in network.layers[:-1]:
            layer.trainable = not self.settings.freeze_backbone
        return network

    def forward(self, batch: Batch, training: bool) -> Outputs:
        settings, images = self.settings, batch["image"]
        if training and settings.augmentation != "none":
            images = augment.shift_and_flip(images, settings.largest_shift, settings.flip)
        logits = self.model(
            tf.cast(images, tf.float32), training=training and not settings.freeze_bn
        )
        return classification.outputs(logits, batch["label"], settings.label_smoothing, top5=True)

    def rate_factor(self, variable: keras.Variable) -> float:
        return HEAD_RATE_FACTOR if self.settings.pretrained and _is_head(variable) else 1

    @classmethod
    def pretrained_facts(cls, settings: ResNetSettings) -> Facts:
        source = Pretrained.find(str(settings.pretrained), settings.model)
        return source.config["data"]["facts"] if source.is_run else {"class_names": source.labels()}

    def load_pretrained(self) -> None:
        if not self.settings.pretrained:
            return
        source = Pretrained.find(self.settings.pretrained, self.settings.model)
        weights, classes = self.model.weights, len(self.data.facts["class_names"])
        arrays = source.arrays(
            [weight.path for weight in weights], name_in_transformers, self.settings.checkpoint
        )
        if len(arrays.get("head/bias", ())) != classes:
            log.warning(f"{source.name} has other classes, so a new head learns these {classes}.")
            weights = [weight for weight in weights if not _is_head(weight)]
        source.assign(weights, arrays)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Classifies uint8 [examples, height, width, 1 or 3], of any height and width."""
        logits = self.model(tf.cast(data.prepare(images, self.settings), tf.float32))
        return classification.answer(logits, self.data.facts["class_names"])

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        yield classification.predict(self, file)

    def endpoints(self) -> Mapping[str, Endpoint]:
        return {"serve": (self.serve, [tf.TensorSpec([None] * 4, tf.uint8, "images")])}


def name_in_transformers(layer: str) -> str:
    """From "layer1.0.conv2/norm" to "resnet.encoder.stages.0.layers.0.layer.1.normalization"."""
    if layer == "head":
        return "classifier.1"
    part = "normalization" if layer.endswith("/norm") else "convolution"
    match = re.match(r"layer(\d)\.(\d+)\.(?:conv(\d)|shortcut)", layer)
    if not match:
        return f"resnet.embedder.embedder.{part}"
    unit = f"layer.{int(match[3]) - 1}" if match[3] else "shortcut"
    return f"resnet.encoder.stages.{int(match[1]) - 1}.layers.{match[2]}.{unit}.{part}"


def _is_head(variable: keras.Variable) -> bool:
    return bool(variable.path.startswith("head/"))

"""Classifies images: connects the data, the model and the loss to the shared training loop."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.layers import augment, mixing, rand_augment
from official.outputs import confusion_matrix
from official.training import (
    Batch,
    Data,
    Drawing,
    ExampleReport,
    Facts,
    Outputs,
    Pretrained,
    Task,
    class_report,
    classification,
    multi_label,
)

from . import data, model, weights
from .serving import MultiLabelResNetServing, ResNetServing
from .settings import WIDE_SIZE, ResNetSettings

log = logging.getLogger(__name__)
HEAD_RATE_FACTOR = 10  # In fine-tuning, the head has far more to learn than the backbone.
WIDE_OFFSET_RATE_FACTOR = 64  # ResNet-9's norms shift their outputs at this times the rate.


class ResNetTask(Task[ResNetSettings]):
    """Image classification. `data.load` describes its examples and facts."""

    monitor = "accuracy"  # This metric picks the best checkpoint, unless --monitor names another.
    facts_type = data.StoredFacts

    def __init__(self, settings: ResNetSettings, data: Data) -> None:
        super().__init__(settings, data)
        self.is_multi_label = bool(data.facts.get("multi_label"))
        self.monitor = settings.monitor or ("mean_ap" if self.is_multi_label else self.monitor)

    @functools.cached_property
    def _class_weights(self) -> list[float] | None:
        return data.weights_of(self.settings, self.data.facts)

    @classmethod
    def load_data(cls, settings: ResNetSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
        draw = multi_label.draw if "has_class" in example else classification.draw
        return draw(example, facts)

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
                [examples]. If images have several classes, "has_class" takes the place of that,
                and `_forward_multi_label` that of this.
            training: Whether to augment, and to normalize by the batch's own statistics.

        Returns:
            The "cross_entropy" of each example, and the numbers of correct ones as "accuracy" and
            "top5_accuracy". The loop divides all three by the size of the global batch.
            Evaluation also records each example's answer.
        """
        if self.is_multi_label:
            return self._forward_multi_label(batch, training)
        labels = batch["label"]
        one_hot = tf.one_hot(labels, len(self.data.facts["class_names"]))
        pixels, targets = self._augment(batch["image"], one_hot, training)
        logits = self.logits(pixels, training)
        outputs = classification.outputs(
            logits,
            labels,
            smoothing=self.settings.label_smoothing,
            top5=logits.shape[-1] > classification.TOP,
            targets=targets,
            weights=self._class_weights,
        )
        if training:
            return outputs
        return dataclasses.replace(outputs, records=classification.records(logits, labels))

    def _forward_multi_label(self, batch: Batch, training: bool) -> Outputs:
        has_class = batch["has_class"]  # uint8 [examples, classes]
        pixels, targets = self._augment(batch["image"], tf.cast(has_class, tf.float32), training)
        logits = self.logits(pixels, training)
        smoothing, weights = self.settings.label_smoothing, self._class_weights
        outputs = multi_label.outputs(logits, has_class, smoothing, targets, weights)
        if training:
            return outputs
        return dataclasses.replace(outputs, records=multi_label.records(logits, has_class))

    def _augment(
        self, images: tf.Tensor, targets: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns float32 pixels, and only if they are mixed the targets [examples, classes]."""
        settings = self.settings
        if not (training and settings.augment):
            return tf.cast(images, tf.float32), None
        if settings.augmentation != "none":
            images = augment.shift_and_flip(images, settings.largest_shift, flip=settings.flip)
        pixels = tf.cast(images, tf.float32)
        if settings.rand_augment:
            pixels = rand_augment.rand_augment(pixels, magnitude=settings.rand_augment)
        if not settings.mixes:
            return pixels, None
        return mixing.mix(pixels, targets, mixup=settings.mixup, cutmix=settings.cutmix)

    def logits(self, pixels: tf.Tensor, training: bool = False) -> tf.Tensor:
        """From float32 [examples, image_size, image_size, 3] to [examples, classes]."""
        if self.settings.tta_flip and not training:
            return classification.with_mirror_image(self.model, pixels)
        # Batch norm is the only layer that `training` affects, so this is all that freezes it.
        return self.model(pixels, training=training and not self.settings.freeze_bn)

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        if self._class_weights is None or self.is_multi_label:
            return {}
        return classification.normalizers(batch["label"], self._class_weights)

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        summary = super().summarize(metrics, examples, records)
        if records:  # Only evaluation keeps them.
            name_of = functools.partial(self._name_of_example, count=examples)
            report = multi_label.summarize if self.is_multi_label else class_report.summarize
            summary |= report(records, self.data.facts["class_names"], name_of)
        return summary

    def _name_of_example(self, index: int, count: int) -> str:
        """Its path within --data_dir, which may lie elsewhere on another machine."""
        source = self.data.eval
        if source is None or len(source) != count:  # A program has scored another source.
            return f"Example {index}"
        return source.name(index).removeprefix(self.data.name_prefix(self.settings))

    def report_examples(self, records: Mapping[str, np.ndarray]) -> ExampleReport | None:
        report = multi_label.of_examples if self.is_multi_label else class_report.of_examples
        return report(records, self.data.facts["class_names"])

    def draw_evaluation(self, evaluation: Mapping[str, Any]) -> Mapping[str, Image.Image]:
        if "confusion" not in evaluation:  # Images have several classes, or it is an old run's.
            return {}
        class_names = list(evaluation["per_class"])
        return {"confusion_matrix": confusion_matrix.draw(evaluation["confusion"], class_names)}

    def rate_factor(self, variable: keras.Variable) -> float:
        if self.settings.pretrained:
            return HEAD_RATE_FACTOR if _is_head(variable) else 1
        if self.settings.resnet_size == WIDE_SIZE and variable.name == "beta":
            return WIDE_OFFSET_RATE_FACTOR
        return 1

    @classmethod
    def pretrained_facts(cls, settings: ResNetSettings) -> Facts:
        pretrained = Pretrained.find(str(settings.pretrained), settings.model)
        if pretrained.run:
            return pretrained.run.data.facts
        return {"class_names": pretrained.labels()}

    def load_pretrained(self) -> None:
        """Loads --pretrained. Its head is left out if it has other classes."""
        settings = self.settings
        if not settings.pretrained:
            return
        pretrained = Pretrained.find(settings.pretrained, settings.model)
        variables = self.model.weights
        paths = [variable.path for variable in variables]
        array_by_path = weights.arrays(pretrained, paths, which=settings.checkpoint)

        class_names = self.data.facts["class_names"]
        num_classes = len(class_names)
        head_bias = array_by_path.get("head/bias")  # [pretrained classes]
        is_same_size = head_bias is not None and len(head_bias) == num_classes
        if not (is_same_size and data.are_same(class_names, self.pretrained_facts(settings))):
            log.warning(
                f"{pretrained.name} has other classes, so a new head learns these {num_classes}."
            )
            variables = [variable for variable in variables if not _is_head(variable)]
        pretrained.assign(variables, array_by_path)

    def serving(self) -> ResNetServing:
        return MultiLabelResNetServing(self) if self.is_multi_label else ResNetServing(self)


def _is_head(variable: keras.Variable) -> bool:
    return bool(variable.path.startswith("head/"))

"""Compares logits with masks. The terms in `losses.py` and all metrics follow from sums."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from official.datasets.formats import IGNORED
from official.training import Outputs

from . import losses, metrics
from .settings import UNetSettings


class PixelSums(NamedTuple):
    """Sums over each image's valid pixels. Those of an image's blocks add up to the image's."""

    by_term: dict[str, Any]  # From `Term.sum_over_pixels`.
    confusion: tf.Tensor  # int64 [images, true class, predicted class]


class Criterion:
    """Masks are uint8 [images, height, width], with each pixel's class or `IGNORED`."""

    def __init__(self, settings: UNetSettings, class_weights: Sequence[float]) -> None:
        self.classes = len(class_weights)
        self.terms = {name: term(settings, class_weights) for name, term in losses.TERMS.items()}

    def sum_over_pixels(self, logits: tf.Tensor, masks: tf.Tensor) -> PixelSums:
        """`logits` are float32 [images, height, width, classes]."""
        labels = tf.cast(masks, tf.int64)  # TensorFlow would compute int32 on the CPU.
        is_valid = tf.cast(labels != IGNORED, tf.float32)[..., None]
        log_probabilities = tf.nn.log_softmax(logits)
        pixels = losses.Pixels(
            one_hot=tf.one_hot(labels, self.classes),
            probabilities=tf.exp(log_probabilities) * is_valid,
            log_probabilities=log_probabilities,
        )
        by_term = {name: term.sum_over_pixels(pixels) for name, term in self.terms.items()}
        return PixelSums(by_term, metrics.confusion(labels, tf.argmax(logits, -1), self.classes))

    def outputs(self, sums: PixelSums) -> Outputs:
        """`sums` are those of whole images or crops."""
        class_pixels = tf.reduce_sum(tf.cast(sums.confusion, tf.float32), axis=2)
        values = {
            name: term.loss(sums.by_term[name], class_pixels) for name, term in self.terms.items()
        }
        return Outputs(losses=values, metrics=metrics.sums(sums.confusion))

    def normalizers(self, masks: tf.Tensor) -> dict[str, tf.Tensor]:
        class_pixels = metrics.class_pixels(tf.cast(masks, tf.int64), self.classes)
        return {name: term.normalizer(masks, class_pixels) for name, term in self.terms.items()}

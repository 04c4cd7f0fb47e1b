"""The terms of the U-Net's loss. To add one, write one more class with `@term`.

A term never takes a mean. It gives a value for each image, and each image's part of a normalizer.
The loop adds both up over the global batch, and divides once.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from .settings import UNetSettings


class Pixels(NamedTuple):
    """Each is float32 [images, height, width, classes]. Evaluation has one image at a time."""

    one_hot: tf.Tensor  # The true classes. It is 0 for all classes at an ignored pixel.
    probabilities: tf.Tensor  # Also 0 at an ignored pixel.
    log_probabilities: tf.Tensor


class Term(abc.ABC):
    """One term. Logs call it `loss_NAME`."""

    def __init__(self, settings: UNetSettings, class_weights: Sequence[float]) -> None:
        self.settings = settings
        self.class_weights = class_weights

    def weight(self) -> float:
        """What the term is multiplied by, once it is normalized."""
        return 1.0

    @abc.abstractmethod
    def sum_over_pixels(self, pixels: Pixels) -> Any:
        """Returns a tensor [images, ...], or a tuple of them.

        It may compare neighbouring pixels. Evaluation cuts an image into fixed blocks only if its
        pixels times the classes pass 8 million or so, and then adds up their results.
        """

    def loss(self, sums: Any, class_pixels: tf.Tensor) -> tf.Tensor:
        """Returns each image's value, [images].

        Args:
            sums: From `sum_over_pixels`, added up for whole images. So divide here, not there.
            class_pixels: float32 [images, classes], how many true pixels each class has.
        """
        return sums

    @abc.abstractmethod
    def normalizer(self, masks: tf.Tensor, class_pixels: tf.Tensor) -> tf.Tensor:
        """Returns each image's part of what the term is divided by, [images].

        Args:
            masks: uint8 [images, height, width], each pixel's class, or 255 if it is ignored.
            class_pixels: As for `loss`, but float64.
        """


TERMS: dict[str, type[Term]] = {}


def term(name: str) -> Callable[[type[Term]], type[Term]]:
    """Makes a class a part of the loss."""

    def register(term_class: type[Term]) -> type[Term]:
        TERMS[name] = term_class
        return term_class

    return register


@term("cross_entropy")
class CrossEntropy(Term):
    """The mean over all valid pixels, each weighted by its true class."""

    def sum_over_pixels(self, pixels: Pixels) -> tf.Tensor:
        by_class = tf.reduce_sum(pixels.one_hot * pixels.log_probabilities, axis=[1, 2])
        return -tf.reduce_sum(by_class * self.class_weights, axis=1)

    def normalizer(self, masks: tf.Tensor, class_pixels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(class_pixels * self.class_weights, axis=1)


@term("dice")
class Dice(Term):
    """One minus the soft Dice, averaged over an image's true classes and then over the images."""

    def weight(self) -> float:
        return self.settings.dice_weight

    def sum_over_pixels(self, pixels: Pixels) -> tuple[tf.Tensor, tf.Tensor]:
        overlap = tf.reduce_sum(pixels.probabilities * pixels.one_hot, axis=[1, 2])
        predicted_area = tf.reduce_sum(pixels.probabilities, axis=[1, 2])
        return overlap, predicted_area

    def loss(self, sums: tuple[tf.Tensor, tf.Tensor], class_pixels: tf.Tensor) -> tf.Tensor:
        overlap, predicted_area = sums  # Each is [images, classes].
        dice = tf.math.divide_no_nan(2 * overlap, predicted_area + class_pixels)
        is_true_class = tf.cast(class_pixels > 0, tf.float32)
        total = tf.reduce_sum((1 - dice) * is_true_class, axis=1)
        return tf.math.divide_no_nan(total, tf.reduce_sum(is_true_class, axis=1))

    def normalizer(self, masks: tf.Tensor, class_pixels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(class_pixels > 0, axis=1)  # An image without a valid pixel is out.

"""The loss and the metrics of segmentation. All follow from sums over each image's pixels.

`tally` takes those sums, `outputs` turns them into a micro-batch's losses and metric sums, and
`summarize` turns the metric sums of a whole data set into the numbers that are reported.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets.formats.masks import IGNORED
from official.layers import device_side
from official.training.task import Outputs


class Tally(NamedTuple):
    """Sums over each image's valid pixels. Those of an image's tiles add up to the image's."""

    cross_entropy: tf.Tensor  # [images], with each pixel weighted by its true class.
    overlap: tf.Tensor  # [images, classes]: a class's probability, summed over its true pixels.
    mass: tf.Tensor  # [images, classes]: a class's probability, summed over all pixels.
    confusion: tf.Tensor  # int64 [images, true class, predicted class]: counts of pixels.

    @classmethod
    def spec(cls, classes: int) -> "Tally":
        """Describes the tally of a single image.

        Args:
            classes: The number of classes.

        Returns:
            A `tf.TensorSpec` in each field.
        """
        return cls(
            cross_entropy=tf.TensorSpec([1]),
            overlap=tf.TensorSpec([1, classes]),
            mass=tf.TensorSpec([1, classes]),
            confusion=tf.TensorSpec([1, classes, classes], tf.int64),
        )


def tally(logits: tf.Tensor, masks: tf.Tensor, weights: Sequence[float]) -> Tally:
    """Compares logits with the true classes.

    Args:
        logits: float32 [images, height, width, classes].
        masks: [images, height, width], each pixel's class or `IGNORED`.
        weights: Each class's weight in the cross-entropy.

    Returns:
        The sums for each image, to which ignored pixels add nothing.
    """
    num_classes = len(weights)
    labels = _flat_labels(masks)  # [images, pixels]
    num_images = tf.shape(labels)[0]
    logits = tf.reshape(logits, [num_images, -1, num_classes])
    is_valid = labels != IGNORED

    # These are [images, pixels, classes]. `one_hot` and `probabilities` are 0 at ignored pixels.
    one_hot = tf.one_hot(labels, num_classes)
    log_probabilities = tf.nn.log_softmax(logits)
    probabilities = tf.exp(log_probabilities) * tf.cast(is_valid, tf.float32)[..., None]

    log_likelihoods = tf.reduce_sum(one_hot * log_probabilities, axis=1)  # [images, classes]
    cross_entropy = -tf.reduce_sum(log_likelihoods * weights, axis=1)
    overlap = tf.reduce_sum(probabilities * one_hot, axis=1)
    mass = tf.reduce_sum(probabilities, axis=1)

    # Each pixel falls into one cell of the confusion matrix, which is counted row after row.
    predictions = tf.argmax(logits, axis=-1)
    cells = labels * num_classes + predictions
    cell_counts = _histograms(cells, is_valid, bins=num_classes**2)
    confusion = tf.reshape(cell_counts, [-1, num_classes, num_classes])
    return Tally(cross_entropy, overlap, mass, confusion)


def normalizers(masks: tf.Tensor, weights: Sequence[float]) -> dict[str, tf.Tensor]:
    """Counts each image's part of what the losses are divided by.

    Args:
        masks: [images, height, width], each pixel's class or `IGNORED`.
        weights: Each class's weight in the cross-entropy.

    Returns:
        "cross_entropy": [images], the summed class weights of the valid pixels.
        "dice": [images], whether the image has any valid pixel.
    """
    labels = _flat_labels(masks)
    is_valid = labels != IGNORED
    class_pixels = _histograms(labels, is_valid, bins=len(weights))  # [images, classes]
    class_pixels = tf.cast(class_pixels, tf.float64)
    return {
        "cross_entropy": tf.reduce_sum(class_pixels * weights, axis=1),
        "dice": tf.reduce_any(class_pixels > 0, axis=1),
    }


def outputs(sums: Tally) -> Outputs:
    """Computes the losses and the metric sums of a micro-batch.

    Args:
        sums: The tally of whole images or crops. Dice is a ratio, so tiles must be added up first.

    Returns:
        The losses, each as [images]:
            "cross_entropy": the weighted sum over the pixels.
            "dice": one minus the soft Dice, averaged over the image's true classes.
        The metrics, each summed over the images. A class is present in an image if it is in the
        truth or in the prediction.
            "confusion": [true class, predicted class].
            "image_dice": an image's hard Dice, averaged over its present classes.
            "images": how many images have a valid pixel.
            "class_dice": [classes], each class's hard Dice in an image.
            "class_images": [classes], in how many images each class is present.
    """
    # The counts of pixels and both kinds of Dice are [images, classes].
    confusion = tf.cast(sums.confusion, tf.float32)
    true_pixels = tf.reduce_sum(confusion, axis=2)
    predicted_pixels = tf.reduce_sum(confusion, axis=1)
    # This is the diagonal. `tf.linalg.diag_part` would make a GPU wait for a copy to the host.
    correct_pixels = tf.reduce_sum(confusion * tf.eye(confusion.shape[-1]), axis=2)
    soft_dice = tf.math.divide_no_nan(2 * sums.overlap, sums.mass + true_pixels)
    hard_dice = tf.math.divide_no_nan(2 * correct_pixels, true_pixels + predicted_pixels)
    is_present = true_pixels + predicted_pixels > 0

    losses = {
        "cross_entropy": sums.cross_entropy,
        "dice": _mean_over_classes(1 - soft_dice, where=true_pixels > 0),
    }
    metrics = {
        "confusion": tf.reduce_sum(sums.confusion, axis=0),
        "image_dice": tf.reduce_sum(_mean_over_classes(hard_dice, where=is_present)),
        "images": tf.math.count_nonzero(tf.reduce_any(is_present, axis=1)),
        "class_dice": tf.reduce_sum(hard_dice, axis=0),
        "class_images": tf.math.count_nonzero(is_present, axis=0),
    }
    return Outputs(losses=losses, metrics=metrics)


def summarize(metrics: Mapping[str, np.ndarray], class_names: Sequence[str]) -> dict[str, Any]:
    """Computes the metrics that are reported.

    Args:
        metrics: The metrics of `outputs`, summed over all micro-batches.
        class_names: A name for each class.

    Returns:
        "dice", "mean_iou", "pixel_accuracy" and "per_image_dice". A class that is in neither the
        truth nor the prediction is left out of these means.
        "per_class": for each name, its "dice", "iou" and "per_image_dice", which are None for
        such a class, and its number of true "pixels".
    """
    confusion = metrics["confusion"]
    true_pixels = confusion.sum(axis=1)
    predicted_pixels = confusion.sum(axis=0)
    correct_pixels = np.diag(confusion)
    union_pixels = true_pixels + predicted_pixels - correct_pixels
    is_present = union_pixels > 0

    dice = _ratio(2 * correct_pixels, true_pixels + predicted_pixels)
    iou = _ratio(correct_pixels, union_pixels)
    per_image_dice = _ratio(metrics["class_dice"], metrics["class_images"])

    per_class = {}
    for label, name in enumerate(class_names):
        per_class[name] = {
            "dice": float(dice[label]) if is_present[label] else None,
            "iou": float(iou[label]) if is_present[label] else None,
            "per_image_dice": float(per_image_dice[label]) if is_present[label] else None,
            "pixels": int(true_pixels[label]),
        }
    return {
        "dice": float(_ratio(dice.sum(), is_present.sum())),
        "mean_iou": float(_ratio(iou.sum(), is_present.sum())),
        "pixel_accuracy": float(_ratio(correct_pixels.sum(), true_pixels.sum())),
        "per_image_dice": float(_ratio(metrics["image_dice"], metrics["images"])),
        "per_class": per_class,
    }


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Divides by a count. Where nothing was counted the total is 0, and so is the result."""
    return total / np.maximum(count, 1)


def _flat_labels(masks: tf.Tensor) -> tf.Tensor:
    """Turns masks [images, height, width] into int64 [images, pixels].

    TensorFlow would compute int32 on the CPU, even for a GPU.
    """
    shape = tf.shape(masks)
    # The number of pixels is spelled out, since -1 cannot be inferred for a batch of no images.
    num_pixels = shape[1] * shape[2]
    return tf.reshape(tf.cast(masks, tf.int64), [shape[0], num_pixels])


def _histograms(values: tf.Tensor, is_counted: tf.Tensor, bins: int) -> tf.Tensor:
    """Counts the values in each row of [images, pixels], as int64 [images, bins].

    This is a segment sum, because `tf.math.bincount` has no deterministic kernel for GPUs. They
    have no segment sum of int64 either, and float64 counts exactly.
    """
    num_images = tf.shape(values)[0]
    first_segments = device_side.arange(num_images)[:, None] * bins  # Each image has its own.
    segments = tf.where(is_counted, first_segments + values, -1)  # The sum drops segment -1.
    ones = tf.ones_like(segments, tf.float64)
    counts = tf.math.unsorted_segment_sum(ones, segments, num_segments=num_images * bins)
    return tf.reshape(tf.cast(counts, tf.int64), [num_images, bins])


def _mean_over_classes(values: tf.Tensor, where: tf.Tensor) -> tf.Tensor:
    """Averages the chosen entries in each row of [images, classes]. A row with none gives 0."""
    is_chosen = tf.cast(where, tf.float32)
    total = tf.reduce_sum(values * is_chosen, axis=1)
    return tf.math.divide_no_nan(total, tf.reduce_sum(is_chosen, axis=1))

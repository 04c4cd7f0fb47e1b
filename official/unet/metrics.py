"""The metrics of segmentation. All follow from each image's confusion matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets.formats import IGNORED
from official.layers import device_side


def confusion(labels: tf.Tensor, predictions: tf.Tensor, classes: int) -> tf.Tensor:
    """From int64 [images, height, width] to counts, int64 [images, true class, predicted class]."""
    cells = labels * classes + predictions  # The matrix is counted row after row.
    counts = _histograms(cells, labels != IGNORED, bins=classes**2)
    return tf.reshape(tf.cast(counts, tf.int64), [-1, classes, classes])


def class_pixels(labels: tf.Tensor, classes: int) -> tf.Tensor:
    """From int64 [images, height, width] to the pixels of each class, float64 [images, classes]."""
    return _histograms(labels, labels != IGNORED, bins=classes)


def sums(confusions: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns what a micro-batch adds to the metrics.

    Args:
        confusions: From `confusion`, for whole images or crops.

    Returns:
        Sums over the images. A class is present in an image if it is in the truth or in the
        prediction.
            "confusion": [true class, predicted class].
            "image_dice": an image's hard Dice, averaged over its present classes.
            "images": how many images have a valid pixel.
            "class_dice": [classes], each class's hard Dice in an image.
            "class_images": [classes], in how many images each class is present.
    """
    # The counts of pixels and the Dice are [images, classes].
    counts = tf.cast(confusions, tf.float32)
    true_pixels = tf.reduce_sum(counts, axis=2)
    predicted_pixels = tf.reduce_sum(counts, axis=1)
    # This is the diagonal. `tf.linalg.diag_part` would make a GPU wait for a copy to the host.
    correct_pixels = tf.reduce_sum(counts * tf.eye(counts.shape[-1]), axis=2)
    dice = tf.math.divide_no_nan(2 * correct_pixels, true_pixels + predicted_pixels)

    is_present = true_pixels + predicted_pixels > 0
    present_classes = tf.reduce_sum(tf.cast(is_present, tf.float32), axis=1)
    image_dice = tf.math.divide_no_nan(tf.reduce_sum(dice, axis=1), present_classes)
    return {
        "confusion": tf.reduce_sum(confusions, axis=0),
        "image_dice": tf.reduce_sum(image_dice),
        "images": tf.math.count_nonzero(present_classes),
        "class_dice": tf.reduce_sum(dice, axis=0),
        "class_images": tf.math.count_nonzero(is_present, axis=0),
    }


def summarize(metrics: Mapping[str, np.ndarray], class_names: Sequence[str]) -> dict[str, Any]:
    """Computes the metrics that are reported.

    Args:
        metrics: Those of `sums`, summed over all micro-batches.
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


def records(confusions: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns each image's "true", "predicted" and "correct" pixels, as int64 [images, classes]."""
    diagonal = tf.constant(np.eye(confusions.shape[-1], dtype=np.int64))
    return {
        "true": tf.reduce_sum(confusions, axis=2),
        "predicted": tf.reduce_sum(confusions, axis=1),
        "correct": tf.reduce_sum(confusions * diagonal, axis=2),
    }


def by_image(pixels: Mapping[str, np.ndarray], class_names: Sequence[str]) -> dict[str, np.ndarray]:
    """From the `records` of all images to each one's scores. NaN marks a class that is absent."""
    with np.errstate(invalid="ignore"):
        dice = 2 * pixels["correct"] / (pixels["true"] + pixels["predicted"])  # [images, classes]
        return {
            "dice": np.nansum(dice, axis=1) / np.isfinite(dice).sum(axis=1),
            "pixel_accuracy": pixels["correct"].sum(axis=1) / pixels["true"].sum(axis=1),
            **{f"dice_{name}": dice[:, label] for label, name in enumerate(class_names)},
        }


def _ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Divides by a count. Where nothing was counted the total is 0, and so is the result."""
    return total / np.maximum(count, 1)


def _histograms(values: tf.Tensor, is_counted: tf.Tensor, bins: int) -> tf.Tensor:
    """Counts the values in each of [images, height, width], as float64 [images, bins].

    This is a segment sum, because `tf.math.bincount` has no deterministic kernel for GPUs. They
    have no segment sum of int64 either, and float64 counts exactly.
    """
    num_images = tf.shape(values)[0]
    first_segments = device_side.arange(num_images)[:, None, None] * bins  # Each has its own.
    segments = tf.where(is_counted, first_segments + values, -1)  # The sum drops segment -1.
    ones = tf.ones_like(segments, tf.float64)
    counts = tf.math.unsorted_segment_sum(ones, segments, num_segments=num_images * bins)
    return tf.reshape(counts, [num_images, bins])

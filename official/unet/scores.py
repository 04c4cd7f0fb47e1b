"""The loss and the metrics of segmentation. All follow from sums over each image's pixels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.training.task import Outputs

IGNORED = 255


class Tally(NamedTuple):
    """Sums for each image. Those of an image's tiles add up to the image's."""

    cross_entropy: tf.Tensor  # [images], weighted by class.
    overlap: tf.Tensor  # [images, classes]: the probability of a class on its own pixels,
    mass: tf.Tensor  # and on all valid pixels.
    confusion: tf.Tensor  # [images, true class, predicted class]

    @classmethod
    def spec(cls, classes: int) -> "Tally":
        each = tf.TensorSpec([1, classes])
        return cls(tf.TensorSpec([1]), each, each, tf.TensorSpec([1, classes, classes], tf.int64))


def tally(logits: tf.Tensor, masks: tf.Tensor, weights: Sequence[float]) -> Tally:
    """Takes logits [images, height, width, classes] and masks [images, height, width]."""
    count, classes = tf.shape(masks)[0], len(weights)
    labels = tf.reshape(tf.cast(masks, tf.int32), [count, -1])
    logits = tf.reshape(logits, [count, -1, classes])
    valid = labels != IGNORED
    truth = tf.one_hot(labels, classes)  # All zeros where the label is ignored.
    log_probabilities = tf.nn.log_softmax(logits)
    probabilities = tf.exp(log_probabilities) * tf.cast(valid, tf.float32)[..., None]
    cells = labels * classes + tf.argmax(logits, -1, tf.int32)
    return Tally(
        -tf.reduce_sum(tf.reduce_sum(truth * log_probabilities, 1) * weights, 1),
        tf.reduce_sum(probabilities * truth, 1),
        tf.reduce_sum(probabilities, 1),
        tf.reshape(_histograms(cells, valid, classes**2), [-1, classes, classes]),
    )


def normalizers(masks: tf.Tensor, weights: Sequence[float]) -> dict[str, tf.Tensor]:
    """For each image: the summed weights of its valid pixels, and whether it has any."""
    labels = tf.reshape(
        tf.cast(masks, tf.int32), [tf.shape(masks)[0], tf.reduce_prod(tf.shape(masks)[1:])]
    )
    pixels = tf.cast(_histograms(labels, labels != IGNORED, len(weights)), tf.float64)
    return {
        "cross_entropy": tf.reduce_sum(pixels * weights, 1),
        "dice": tf.reduce_any(pixels > 0, 1),
    }


def outputs(sums: Tally) -> Outputs:
    confusion = tf.cast(sums.confusion, tf.float32)
    true, predicted = tf.reduce_sum(confusion, 2), tf.reduce_sum(confusion, 1)
    soft_dice = tf.math.divide_no_nan(2 * sums.overlap, sums.mass + true)
    dice = tf.math.divide_no_nan(2 * tf.linalg.diag_part(confusion), true + predicted)
    present = true + predicted > 0
    return Outputs(
        losses={"cross_entropy": sums.cross_entropy, "dice": _mean_where(1 - soft_dice, true > 0)},
        metrics={
            "confusion": tf.reduce_sum(sums.confusion, 0),
            "image_dice": tf.reduce_sum(_mean_where(dice, present)),
            "images": tf.math.count_nonzero(tf.reduce_any(present, 1)),
            "class_dice": tf.reduce_sum(dice, 0),
            "class_images": tf.math.count_nonzero(present, 0),
        },
    )


def summarize(metrics: Mapping[str, np.ndarray], class_names: Sequence[str]) -> dict[str, Any]:
    """Means are over the classes that are in the truth or the prediction; others are absent."""
    confusion = metrics["confusion"]
    hits, true = np.diag(confusion), confusion.sum(1)
    sizes = true + confusion.sum(0)
    present = sizes > 0
    columns = {
        "dice": 2 * hits / np.maximum(sizes, 1),
        "iou": hits / np.maximum(sizes - hits, 1),
        "per_image_dice": metrics["class_dice"] / np.maximum(metrics["class_images"], 1),
    }
    return {
        "dice": float(columns["dice"].sum() / max(present.sum(), 1)),
        "mean_iou": float(columns["iou"].sum() / max(present.sum(), 1)),
        "pixel_accuracy": float(hits.sum() / max(true.sum(), 1)),
        "per_image_dice": float(metrics["image_dice"] / max(metrics["images"], 1)),
        "per_class": {
            name: {k: float(column[i]) if present[i] else None for k, column in columns.items()}
            | {"pixels": int(true[i])}
            for i, name in enumerate(class_names)
        },
    }


def _histograms(values: tf.Tensor, counted: tf.Tensor, bins: int) -> tf.Tensor:
    """Counts each row's values in int64. `bincount` has no deterministic kernel for GPUs."""
    rows = tf.shape(values)[0]
    segments = tf.where(counted, values + tf.range(rows)[:, None] * bins, -1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(segments, tf.int64), segments, rows * bins)
    return tf.reshape(counts, [rows, bins])


def _mean_where(values: tf.Tensor, chosen: tf.Tensor) -> tf.Tensor:
    chosen = tf.cast(chosen, tf.float32)
    return tf.math.divide_no_nan(tf.reduce_sum(values * chosen, 1), tf.reduce_sum(chosen, 1))

"""DETR's set loss. This file needs only TensorFlow, NumPy and SciPy, and may be copied alone.

Each loss is a sum over images, divided by a normalizer that depends on the labels alone:

    queries = match(logits, boxes, targets)
    sums = box_and_class_losses(logits, boxes, targets, queries)
    parts = normalizers(targets.counts, num_queries)
    loss = sum(WEIGHTS[t] * divide_no_nan(total(sums[t]), total(parts[t])) for t in sums)

where `total` adds over all images of the global batch. However the batch is split, the result is
that of the whole. The original divides by each worker's own class weights, and clamps the count of
boxes after dividing it by the number of workers, so its loss changes with that number.

`logits` are [..., images, queries, classes + 1] with "no object" last, and `boxes` are
[..., images, queries, 4] as centre x, centre y, width and height in fractions of the image. Leading
axes, such as the decoder's layers, are matched independently and kept.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.optimize import linear_sum_assignment

WEIGHTS = {"class": 1.0, "l1": 5.0, "giou": 2.0, "mask_focal": 1.0, "mask_dice": 1.0}
NO_OBJECT_WEIGHT = 0.1
UNMATCHED = -1


class Targets(NamedTuple):
    """The true objects, padded to the most that an image has."""

    labels: tf.Tensor  # [images, objects]
    boxes: tf.Tensor  # [images, objects, 4]
    counts: tf.Tensor  # [images]


def normalizers(count: tf.Tensor, num_queries: int) -> dict[str, tf.Tensor]:
    """Each image's part of each term's normalizer."""
    matched = tf.cast(tf.minimum(count, num_queries), tf.float64)
    class_weights = matched + NO_OBJECT_WEIGHT * (num_queries - matched)
    return {term: class_weights if term == "class" else matched for term in WEIGHTS}


def match(logits: tf.Tensor, boxes: tf.Tensor, targets: Targets) -> tf.Tensor:
    """Returns, for each query, its object in the cheapest assignment, or `UNMATCHED`."""
    logits, boxes = tf.stop_gradient(logits), tf.stop_gradient(boxes)[..., None, :]
    truth = tf.one_hot(targets.labels, logits.shape[-1])
    true_boxes = targets.boxes[:, None]
    costs = (
        -WEIGHTS["class"] * tf.matmul(tf.nn.softmax(logits), truth, transpose_b=True)
        + WEIGHTS["l1"] * tf.reduce_sum(tf.abs(boxes - true_boxes), -1)
        - WEIGHTS["giou"] * generalized_iou(boxes, true_boxes)
    )
    matches = tf.numpy_function(_assign, [costs, targets.counts], tf.int32, stateful=False)
    return tf.ensure_shape(matches, logits.shape[:-1])


def box_and_class_losses(
    logits: tf.Tensor, boxes: tf.Tensor, targets: Targets, matches: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns each term's sum for each image."""
    no_object, matched = logits.shape[-1] - 1, matches != UNMATCHED
    labels = _of_matches(targets.labels, matches, no_object)
    true_boxes = _of_matches(targets.boxes, matches, 1)
    cross_entropy = -tf.reduce_sum(
        tf.nn.log_softmax(logits) * tf.one_hot(labels, no_object + 1), -1
    )
    for_each_query = {
        "class": cross_entropy * tf.where(matched, 1.0, NO_OBJECT_WEIGHT),
        "l1": tf.where(matched, tf.reduce_sum(tf.abs(boxes - true_boxes), -1), 0),
        "giou": tf.where(matched, 1 - generalized_iou(boxes, true_boxes), 0),
    }
    return {term: tf.reduce_sum(values, -1) for term, values in for_each_query.items()}


def mask_losses(logits: tf.Tensor, masks: tf.Tensor, valid: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns each term for each matched pair. All are [pairs, h, w], and `valid` is 0 or 1."""

    def total(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values * valid, [1, 2])

    probabilities = tf.sigmoid(logits)
    wrong = probabilities * (1 - masks) + (1 - probabilities) * masks
    balance = 0.25 * masks + 0.75 * (1 - masks)
    focal = balance * tf.square(wrong) * tf.nn.sigmoid_cross_entropy_with_logits(masks, logits)
    return {
        "mask_focal": total(focal) / tf.reduce_sum(valid, [1, 2]),
        "mask_dice": 1
        - (2 * total(probabilities * masks) + 1) / (total(probabilities + masks) + 1),
    }


def cardinality_error(logits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """For each image, how far the number of predicted objects is from the true one."""
    is_object = tf.argmax(logits, -1) != logits.shape[-1] - 1
    return tf.abs(tf.math.count_nonzero(is_object, -1) - tf.cast(count, tf.int64))


def generalized_iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Of boxes that broadcast against each other (Rezatofighi et al. 2019)."""
    (low1, high1), (low2, high2) = (
        (box[..., :2] - box[..., 2:] / 2, box[..., :2] + box[..., 2:] / 2)
        for box in (first, second)
    )
    overlap = _area(tf.maximum(tf.minimum(high1, high2) - tf.maximum(low1, low2), 0))
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - overlap
    hull = _area(tf.maximum(high1, high2) - tf.minimum(low1, low2))
    return overlap / union - (hull - union) / hull


def _area(sides: tf.Tensor) -> tf.Tensor:
    return sides[..., 0] * sides[..., 1]


def _of_matches(values: tf.Tensor, matches: tf.Tensor, unmatched: int) -> tf.Tensor:
    """Looks up each query's object. A row is put in front for `UNMATCHED`."""
    padding = [[0, 0], [1, 0]] + [[0, 0]] * (len(values.shape) - 2)
    images = tf.range(tf.shape(values)[0])[:, None] + tf.zeros_like(matches)
    padded = tf.pad(values, padding, constant_values=unmatched)
    return tf.gather_nd(padded, tf.stack([images, matches + 1], -1))


def _assign(costs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    matches = np.full(costs.shape[:-1], UNMATCHED, np.int32)
    costs = np.nan_to_num(costs, posinf=0, neginf=0)  # The loss will report what is not finite.
    for index in np.ndindex(costs.shape[:-2]):
        queries, objects = linear_sum_assignment(costs[index][:, : counts[index[-1]]])
        matches[index][queries] = objects
    return matches

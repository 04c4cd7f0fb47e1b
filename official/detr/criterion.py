"""DETR's set loss. This file needs only TensorFlow, NumPy and SciPy, and may be copied alone.

Each term of the loss is a sum over images, divided by a normalizer that depends on the targets
alone:

    matches = match(logits, boxes, targets)
    sums = box_and_class_losses(logits, boxes, targets, matches)
    divisors = normalizers(targets.counts, num_queries)
    loss = 0
    for term in sums:
        loss += WEIGHTS[term] * divide_no_nan(total(sums[term]), total(divisors[term]))

where `total` adds over all images of the global batch. However the batch is split, the result is
that of the whole. The original divides by each worker's own class weights, and clamps the count of
boxes after dividing it by the number of workers, so its loss changes with that number.

Boxes are centre x, centre y, width and height, in fractions of the image. The last of the logits
is for "no object". A "..." in a shape stands for any leading axes, such as the decoder's layers,
which are matched independently and kept.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy.optimize import linear_sum_assignment

# The weight of each term. The first three also weigh the costs of the matching.
WEIGHTS = {"class": 1.0, "l1": 5.0, "giou": 2.0, "mask_focal": 1.0, "mask_dice": 1.0}
# Most queries match no object, so their share of the class loss is scaled down.
NO_OBJECT_WEIGHT = 0.1
UNMATCHED = -1

_FOCAL_ALPHA = 0.25  # The weight of an object's pixels. The background's is 1 minus this.


class Targets(NamedTuple):
    """The true objects, padded to the most that an image has."""

    labels: tf.Tensor  # int32 [images, objects]
    boxes: tf.Tensor  # float32 [images, objects, 4]
    counts: tf.Tensor  # int32 [images]: how many of an image's objects are not padding.


def normalizers(count: tf.Tensor, num_queries: int) -> dict[str, tf.Tensor]:
    """Computes what each term is divided by.

    Args:
        count: [images], the number of true objects in each image.
        num_queries: The number of predictions for an image.

    Returns:
        For each term in `WEIGHTS`, each image's part of its normalizer, as float64 [images].
    """
    num_matched = tf.cast(tf.minimum(count, num_queries), tf.float64)
    num_unmatched = num_queries - num_matched
    # The class term is a weighted mean over all queries. The others are means over matched ones.
    divisors = dict.fromkeys(WEIGHTS, num_matched)
    divisors["class"] = num_matched + NO_OBJECT_WEIGHT * num_unmatched
    return divisors


def match(logits: tf.Tensor, boxes: tf.Tensor, targets: Targets) -> tf.Tensor:
    """Assigns each true object to one query, at the lowest total cost (Hungarian matching).

    Args:
        logits: [..., images, queries, classes + 1].
        boxes: [..., images, queries, 4].
        targets: The true objects.

    Returns:
        int32 [..., images, queries]: the index of each query's object, or `UNMATCHED`.
    """
    logits = tf.stop_gradient(logits)
    boxes = tf.stop_gradient(boxes)

    # Every query is compared with every object, so each cost is [..., images, queries, objects].
    probabilities = tf.nn.softmax(logits)
    target_classes = tf.one_hot(targets.labels, depth=logits.shape[-1])
    target_probability = tf.matmul(probabilities, target_classes, transpose_b=True)
    query_boxes = boxes[..., None, :]  # [..., images, queries, 1, 4]
    target_boxes = targets.boxes[:, None]  # [images, 1, objects, 4]
    costs = (
        -WEIGHTS["class"] * target_probability
        + WEIGHTS["l1"] * _l1_distance(query_boxes, target_boxes)
        - WEIGHTS["giou"] * generalized_iou(query_boxes, target_boxes)
    )

    matches = tf.numpy_function(
        _assign, [costs, targets.counts], tf.int32, stateful=False, name="portable"
    )
    return tf.ensure_shape(matches, logits.shape[:-1])


def box_and_class_losses(
    logits: tf.Tensor, boxes: tf.Tensor, targets: Targets, matches: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Scores each query against the object that it is matched with.

    Args:
        logits: [..., images, queries, classes + 1].
        boxes: [..., images, queries, 4].
        targets: The true objects.
        matches: [..., images, queries], from `match`.

    Returns:
        "class", "l1" and "giou", each summed over the queries, as [..., images].
    """
    num_logits = logits.shape[-1]
    no_object = num_logits - 1
    is_matched = matches != UNMATCHED
    target_labels = _gather_matched(targets.labels, matches, if_unmatched=no_object)
    # Unmatched queries get the box (1, 1, 1, 1). Its losses are dropped below, but must be finite.
    target_boxes = _gather_matched(targets.boxes, matches, if_unmatched=1)

    log_probabilities = tf.nn.log_softmax(logits)
    target_classes = tf.one_hot(target_labels, depth=num_logits)
    cross_entropy = -tf.reduce_sum(log_probabilities * target_classes, axis=-1)

    # Each of these is [..., images, queries].
    class_loss = cross_entropy * tf.where(is_matched, 1.0, NO_OBJECT_WEIGHT)
    l1_loss = tf.where(is_matched, _l1_distance(boxes, target_boxes), 0)
    giou_loss = tf.where(is_matched, 1 - generalized_iou(boxes, target_boxes), 0)
    return {
        "class": tf.reduce_sum(class_loss, axis=-1),
        "l1": tf.reduce_sum(l1_loss, axis=-1),
        "giou": tf.reduce_sum(giou_loss, axis=-1),
    }


def mask_losses(logits: tf.Tensor, masks: tf.Tensor, valid: tf.Tensor) -> dict[str, tf.Tensor]:
    """Scores the masks of matched pairs of a query and an object.

    Args:
        logits: [pairs, height, width], the queries' masks.
        masks: [pairs, height, width], the objects' masks, between 0 and 1.
        valid: [pairs, height, width], 1 on the image and 0 on its padding.

    Returns:
        "mask_focal" and "mask_dice", each as [pairs].
    """

    def sum_over_image(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values * valid, axis=[1, 2])

    probabilities = tf.sigmoid(logits)

    # The focal loss (Lin et al. 2017) with a gamma of 2, averaged over the image.
    error_probability = probabilities * (1 - masks) + (1 - probabilities) * masks
    alpha = _FOCAL_ALPHA * masks + (1 - _FOCAL_ALPHA) * (1 - masks)
    pixel_weights = alpha * tf.square(error_probability)
    cross_entropy = tf.nn.sigmoid_cross_entropy_with_logits(labels=masks, logits=logits)
    focal_sum = sum_over_image(pixel_weights * cross_entropy)
    focal_loss = focal_sum / tf.reduce_sum(valid, axis=[1, 2])

    # The Dice loss. Adding 1 above and below defines it for empty masks.
    overlap = sum_over_image(probabilities * masks)
    total_area = sum_over_image(probabilities + masks)
    dice_loss = 1 - (2 * overlap + 1) / (total_area + 1)

    return {"mask_focal": focal_loss, "mask_dice": dice_loss}


def cardinality_error(logits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Measures how far the number of predicted objects is from the true one. It is not trained on.

    Args:
        logits: [..., images, queries, classes + 1].
        count: [images], the number of true objects in each image.

    Returns:
        The absolute difference, as int64 [..., images].
    """
    no_object = logits.shape[-1] - 1
    is_object = tf.argmax(logits, axis=-1) != no_object
    predicted_count = tf.math.count_nonzero(is_object, axis=-1)
    return tf.abs(predicted_count - tf.cast(count, tf.int64))


def generalized_iou(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Computes the generalized intersection over union (Rezatofighi et al. 2019).

    Args:
        first: Boxes, as [..., 4].
        second: Boxes that broadcast against `first`.

    Returns:
        A value for each pair, from -1 for boxes far apart to 1 for equal ones.
    """
    first_top_left, first_bottom_right = _corners(first)
    second_top_left, second_bottom_right = _corners(second)

    overlap_bottom_right = tf.minimum(first_bottom_right, second_bottom_right)
    overlap_top_left = tf.maximum(first_top_left, second_top_left)
    overlap = _area(tf.maximum(overlap_bottom_right - overlap_top_left, 0))
    union = _area(_sides(first)) + _area(_sides(second)) - overlap

    # The hull is the smallest box that encloses both.
    hull_bottom_right = tf.maximum(first_bottom_right, second_bottom_right)
    hull_top_left = tf.minimum(first_top_left, second_top_left)
    hull = _area(hull_bottom_right - hull_top_left)

    iou = overlap / union
    return iou - (hull - union) / hull


def _centre(boxes: tf.Tensor) -> tf.Tensor:
    return boxes[..., :2]


def _sides(boxes: tf.Tensor) -> tf.Tensor:
    return boxes[..., 2:]


def _corners(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    top_left = _centre(boxes) - _sides(boxes) / 2
    bottom_right = _centre(boxes) + _sides(boxes) / 2
    return top_left, bottom_right


def _area(sides: tf.Tensor) -> tf.Tensor:
    return sides[..., 0] * sides[..., 1]


def _l1_distance(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.abs(first - second), axis=-1)


def _gather_matched(values: tf.Tensor, matches: tf.Tensor, if_unmatched: int) -> tf.Tensor:
    """Looks up the label or box of each query's object, in `values` of [images, objects, ...]."""
    # Put a stand-in before each image's objects. All indices move up by one, so that `UNMATCHED`,
    # which is -1, points to the stand-in.
    one_before_objects = [[0, 0], [1, 0]]
    other_axes = [[0, 0]] * (values.shape.rank - 2)
    padded_values = tf.pad(values, one_before_objects + other_axes, constant_values=if_unmatched)
    object_indices = matches + 1

    num_images = tf.shape(values)[0]
    image_indices = tf.broadcast_to(tf.range(num_images)[:, None], tf.shape(matches))
    return tf.gather_nd(padded_values, tf.stack([image_indices, object_indices], axis=-1))


def _assign(costs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Solves each image's assignment. `costs` are [..., images, queries, objects]."""
    # SciPy refuses costs that are not finite. They are hidden here, and show in the loss.
    costs = np.nan_to_num(costs, nan=0, posinf=0, neginf=0)
    matches = np.full(costs.shape[:-1], UNMATCHED, np.int32)
    for index in np.ndindex(costs.shape[:-2]):  # Such as (decoder layer, image).
        image = index[-1]
        costs_without_padding = costs[index][:, : counts[image]]
        queries, objects = linear_sum_assignment(costs_without_padding)
        matches[index][queries] = objects
    return matches

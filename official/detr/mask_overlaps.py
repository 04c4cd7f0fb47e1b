"""Compares predicted masks with the annotated ones, at the image's own size, for mask AP.

The masks of a whole data set would not fit in memory, so evaluation keeps only their overlaps.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official.datasets import Example
from official.datasets.formats import Picture, Thing
from official.errors import UserError
from official.layers import device_side

from .detections import MASK_THRESHOLD

_BAND = 128  # The rows that are enlarged at a time, so that a large image fits in memory.


def annotations(pictures: Sequence[Picture], index: tf.Tensor) -> Example:
    """Returns what `measure` needs of a picture's objects, crowds included, inside `tf.data`.

    Returns:
        "true_masks": uint8 [objects, height, width] of zeros and ones.
        "is_crowd": bool [objects].
    """

    def draw(index: int) -> tuple[np.ndarray, np.ndarray]:
        things, size = pictures[index].things, pictures[index].size
        assert size is not None
        masks = np.array([_mask(thing, *size) for thing in things], np.uint8)
        return masks.reshape(len(things), *size), np.array([t.is_crowd for t in things], bool)

    types = [tf.uint8, tf.bool]
    masks, is_crowd = tf.numpy_function(draw, [index], types, stateful=False, name="portable")
    return {
        "true_masks": tf.ensure_shape(masks, [None, None, None]),
        "is_crowd": tf.ensure_shape(is_crowd, [None]),
    }


def measure(
    masks: tf.Tensor, true_masks: tf.Tensor, is_crowd: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Enlarges the predicted masks of one image, and compares each with each true one.

    Args:
        masks: Probabilities [queries, mask height, mask width].
        true_masks: From `annotations`.
        is_crowd: From `annotations`.

    Returns:
        The IoUs [queries, objects], and the predicted masks' areas [queries] in pixels. As in
        COCO, the IoU with a crowd is the part of the predicted mask that lies in it.
    """
    _, height, width = tf.unstack(tf.shape(true_masks))
    down = _bilinear_weights(masks, true_masks, axis=1)
    widened = tf.matmul(masks, _bilinear_weights(masks, true_masks, axis=2), transpose_b=True)

    def count_in_band(top: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        pixels = tf.minimum(_BAND, height - top) * width
        enlarged = down[top : top + _BAND] @ widened
        predicted = tf.reshape(tf.cast(enlarged > MASK_THRESHOLD, tf.float32), [-1, pixels])
        true = tf.reshape(tf.cast(true_masks[:, top : top + _BAND], tf.float32), [-1, pixels])
        overlaps = tf.matmul(predicted, true, transpose_b=True)
        return overlaps, tf.reduce_sum(predicted, axis=1), tf.reduce_sum(true, axis=1)

    by_band = tf.map_fn(
        count_in_band,
        tf.range(0, height, _BAND),
        parallel_iterations=1,
        fn_output_signature=(tf.float32,) * 3,
    )
    overlaps, areas, true_areas = (tf.reduce_sum(counts, axis=0) for counts in by_band)
    unions = areas[:, None] + tf.where(is_crowd, 0.0, true_areas - overlaps)
    return tf.math.divide_no_nan(overlaps, unions), areas


def _bilinear_weights(small: tf.Tensor, large: tf.Tensor, axis: int) -> tf.Tensor:
    """The matrix [large's length, small's length] that resizes along an axis."""
    old, new = (tf.cast(device_side.arange(tf.shape(x)[axis]), tf.float32) for x in (small, large))
    old_length, new_length = (device_side.size(x, axis, tf.float32) for x in (small, large))
    positions = tf.clip_by_value((new + 0.5) * old_length / new_length - 0.5, 0, old_length - 1)
    return tf.nn.relu(1 - tf.abs(positions[:, None] - old))


def _mask(thing: Thing, height: int, width: int) -> np.ndarray:
    if not thing.is_crowd:
        return thing.mask(height, width)
    if thing.segmentation is not None:
        with contextlib.suppress(UserError):
            return thing.mask(height, width)
    mask = np.zeros([height, width], np.uint8)  # A crowd without a sound mask fills its box.
    left, top, box_width, box_height = map(round, thing.box)
    mask[top : top + box_height, left : left + box_width] = 1
    return mask

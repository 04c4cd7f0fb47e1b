"""Pillow's resizing, bit for bit, in TensorFlow's ops.

Pretrained models were scored on images that Pillow resized, and `tf.image.resize` rounds
differently enough to move their probabilities by 1e-3. Being ops, this also goes into a SavedModel.
"""

from typing import Literal

import tensorflow as tf

__all__ = ["resize"]

Method = Literal["bilinear", "bicubic"]
_BITS = 22  # Of Pillow's fixed-point weights.


def resize(images: tf.Tensor, size: tf.Tensor, method: Method) -> tf.Tensor:
    """Resizes uint8 [..., height, width, channels], with antialiasing.

    Args:
        images: One image, or a batch.
        size: The new height and width.
        method: "bilinear" or "bicubic".
    """
    rank = images.shape.rank
    turn = [*range(rank - 3), rank - 2, rank - 3, rank - 1]
    for length in (size[1], size[0]):  # The width comes first, and is rounded to bytes.
        images = _resize_rows(tf.transpose(images, turn), length, method)
    return images


def _resize_rows(images: tf.Tensor, length: tf.Tensor, method: Method) -> tf.Tensor:
    rows, weights = _taps(tf.shape(images)[-3], length, method)

    def term(tap: tf.Tensor | int) -> tf.Tensor:
        picked = tf.gather(images, rows[tap], axis=images.shape.rank - 3)
        return tf.cast(picked, tf.int32) * weights[tap][:, None, None]

    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(rows)[0],
        lambda tap, total: (tap + 1, total + term(tap)),
        (1, term(0) + 2 ** (_BITS - 1)),
        parallel_iterations=1,
    )
    return tf.saturate_cast(tf.bitwise.right_shift(total, _BITS), tf.uint8)


def _taps(old: tf.Tensor, new: tf.Tensor, method: Method) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows that each new row is made of, and their weights, both as [taps, new rows]."""
    old, new = tf.cast(old, tf.float64), tf.cast(new, tf.float64)
    stretch = tf.maximum(old / new, 1)
    support = stretch * (2 if method == "bicubic" else 1)
    centres = (tf.range(new) + 0.5) * (old / new)
    rows = (
        tf.maximum(tf.floor(centres - support + 0.5), 0)
        + tf.range(tf.math.ceil(2 * support))[:, None]
    )
    x = tf.abs(rows - centres + 0.5) / stretch
    if method == "bicubic":
        weights = tf.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
    else:
        weights = 1 - x
    weights = tf.where((rows < old) & (x * stretch < support), weights, 0)
    weights = weights / tf.reduce_sum(weights, 0) * 2**_BITS
    return tf.cast(tf.minimum(rows, old - 1), tf.int32), tf.cast(
        weights + tf.sign(weights) / 2, tf.int32
    )

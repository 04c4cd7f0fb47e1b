"""Augmentation of a whole micro-batch at once, for images of one size."""

import tensorflow as tf

from official.layers import keyed

__all__ = ["shift_and_flip"]

_SMALL_INTEGERS = (tf.uint8, tf.int8, tf.uint16, tf.int16)


def shift_and_flip(images: tf.Tensor, shift: int, flip: bool) -> tf.Tensor:
    """Moves each image at random, filling with zeros, and may mirror it.

    Args:
        images: [examples, height, width, channels], inside a training step's `forward`.
        shift: The largest move along each axis.
        flip: Whether half of the images are mirrored left to right.
    """
    _, height, width, _ = images.shape
    # A GPU gathers no small integers, and leaves arithmetic on int32 indices to the CPU.
    pixels = tf.cast(images, tf.float32) if images.dtype in _SMALL_INTEGERS else images
    corners = tf.cast(keyed.integers([2], 2 * shift + 1), tf.int64)
    top, left = corners[:, :1], corners[:, 1:]

    padded = tf.pad(pixels, [[0, 0], [shift, shift], [shift, shift], [0, 0]])
    rows = tf.range(height, dtype=tf.int64)[None]
    columns = tf.range(width, dtype=tf.int64)[None]
    if flip:
        columns = tf.where(keyed.uniform([1]) < 0.5, columns, width - 1 - columns)
    moved = tf.gather(padded, top + rows, axis=1, batch_dims=1)
    moved = tf.gather(moved, left + columns, axis=2, batch_dims=1)
    return tf.cast(moved, images.dtype)

"""Augmentation of a whole micro-batch at once, for images of one size."""

import tensorflow as tf

from official.layers import keyed

__all__ = ["shift_and_flip"]


def shift_and_flip(images: tf.Tensor, shift: int, flip: bool) -> tf.Tensor:
    """Moves each image at random, filling with zeros, and may mirror it.

    Args:
        images: [examples, height, width, channels], inside a training step's `forward`.
        shift: The largest move along each axis.
        flip: Whether half of the images are mirrored left to right.
    """
    _, height, width, _ = images.shape
    padded = tf.pad(images, [[0, 0], [shift, shift], [shift, shift], [0, 0]])
    top, left = tf.unstack(keyed.integers([2], 2 * shift + 1), axis=1)
    columns = tf.range(width)[None]
    if flip:
        columns = tf.where(keyed.uniform([1]) < 0.5, columns, width - 1 - columns)
    rows = tf.gather(padded, top[:, None] + tf.range(height), axis=1, batch_dims=1)
    return tf.gather(rows, left[:, None] + columns, axis=2, batch_dims=1)

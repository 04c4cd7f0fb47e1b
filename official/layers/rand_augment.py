"""A policy like RandAugment (Cubuk et al. 2020), for a whole micro-batch at once.

Each example draws two changes. Every change is computed for all examples, with a strength of zero
for those that have not drawn it, so the graph has no branches and stays on a GPU.
"""

import math

import numpy as np
import tensorflow as tf

from official.layers import keyed

__all__ = ["rand_augment"]

_CHANGES = (
    *("none", "rotate", "shear_x", "shear_y", "move_x", "move_y"),
    *("autocontrast", "brightness", "contrast", "saturation", "sharpness"),
    *("posterize", "solarize"),
)
_DRAWS = 2
# The limits at a magnitude of 1.
_MOST_ANGLE = math.radians(30)
_MOST_SHEAR = 0.3
_MOST_MOVE = 0.45  # As a fraction of the side.
_MOST_ENHANCEMENT = 0.9
_MOST_BITS_DROPPED = 4

_LUMA = (0.299, 0.587, 0.114)
_FILL = 128.0

Strengths = dict[str, tf.Tensor]  # For each change, [examples, 1, 1, 1] between -1 and 1.


def rand_augment(images: tf.Tensor, magnitude: float) -> tf.Tensor:
    """Changes each image in two of thirteen ways, of geometry or of colour.

    Args:
        images: float32 RGB [examples, height, width, 3] between 0 and 255, inside a training
            step's `forward`.
        magnitude: From 0 to 1. RandAugment's usual 9 of 30 is 0.3.
    """
    count = len(_CHANGES)
    drawn = tf.cast(keyed.uniform([_DRAWS], high=count), tf.int64)
    is_drawn = tf.reduce_max(tf.one_hot(drawn, count), axis=1)
    signs = tf.where(keyed.uniform([count]) < 0.5, -1.0, 1.0)
    columns = tf.unstack((magnitude * signs * is_drawn)[:, :, None, None, None], axis=1)
    strengths = dict(zip(_CHANGES, columns, strict=True))
    return _warp(_recolour(images, strengths), strengths)


def _recolour(images: tf.Tensor, strengths: Strengths) -> tf.Tensor:
    def enhance(name: str, dull: tf.Tensor | float) -> tf.Tensor:
        """Moves the images towards a duller version of themselves, or away from it."""
        enhanced = images + _MOST_ENHANCEMENT * strengths[name] * (images - dull)
        return tf.clip_by_value(enhanced, 0, 255)

    def grey() -> tf.Tensor:
        return tf.reduce_sum(images * _LUMA, axis=3, keepdims=True)

    darkest = tf.reduce_min(images, axis=[1, 2], keepdims=True)
    spread = tf.reduce_max(images, axis=[1, 2], keepdims=True) - darkest
    stretches = (strengths["autocontrast"] != 0) & (spread > 0)
    images = tf.where(stretches, (images - darkest) * tf.math.divide_no_nan(255.0, spread), images)

    images = enhance("brightness", dull=0)
    images = enhance("contrast", dull=tf.reduce_mean(grey(), axis=[1, 2], keepdims=True))
    images = enhance("saturation", dull=grey())
    images = enhance("sharpness", dull=tf.nn.avg_pool2d(images, 3, strides=1, padding="SAME"))

    steps = 2 ** tf.round(_MOST_BITS_DROPPED * tf.abs(strengths["posterize"]))
    images = tf.where(steps > 1, tf.floor(images / steps) * steps, images)
    threshold = 256 * (1 - tf.abs(strengths["solarize"]))
    return tf.where(images < threshold, images, 255 - images)


def _warp(images: tf.Tensor, strengths: Strengths) -> tf.Tensor:
    """Takes each pixel from the nearest one to where the geometric changes lead."""
    _, height, width, channels = images.shape
    centre_y, centre_x = (height - 1) / 2, (width - 1) / 2
    y = np.arange(height, dtype=np.float32)[:, None, None] - centre_y
    x = np.arange(width, dtype=np.float32)[:, None] - centre_x

    sheared_x = x + _MOST_SHEAR * strengths["shear_x"] * y
    sheared_y = y + _MOST_SHEAR * strengths["shear_y"] * x
    angles = _MOST_ANGLE * strengths["rotate"]
    cos, sin = tf.cos(angles), tf.sin(angles)
    columns = cos * sheared_x - sin * sheared_y + _MOST_MOVE * width * strengths["move_x"]
    rows = sin * sheared_x + cos * sheared_y + _MOST_MOVE * height * strengths["move_y"]
    columns, rows = tf.round(columns + centre_x), tf.round(rows + centre_y)

    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    places = tf.cast(rows, tf.int64) * width + tf.cast(columns, tf.int64)
    places = tf.where(is_inside, places, 0)[..., 0]  # [examples, height, width]
    pixels = tf.reshape(images, [-1, height * width, channels])
    return tf.where(is_inside, tf.gather(pixels, places, batch_dims=1), _FILL)

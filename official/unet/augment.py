"""Cuts a randomly placed, turned, mirrored and warped square out of an image and its mask."""

import math

import tensorflow as tf

from official.datasets.source import Example

from .scores import IGNORED
from .settings import UNetSettings

_WARP_SPACING = 32  # Pixels between the independent displacements of the elastic deformation.


def crop(example: Example, key: tf.Tensor, settings: UNetSettings, fill: list[float]) -> Example:
    """Both are sampled at the same points. Outside the image, it is `fill` and the mask ignored."""
    placing, warping, lighting = tf.unstack(tf.random.experimental.stateless_split(key, 3))
    image, mask = example["image"], example["mask"]
    sides = tf.shape(mask)
    points = _points(sides, placing, settings) + _warp(warping, settings)
    nearest = tf.cast(tf.round(points), tf.int32)
    inside = tf.reduce_all((nearest >= 0) & (nearest < sides), -1)
    mask = tf.where(inside, _pick(mask, nearest), tf.constant(IGNORED, mask.dtype))
    contrast, brightness = tf.unstack(
        tf.random.stateless_uniform([2], lighting, -1, 1) * settings.intensity
    )
    pixels = (_bilinear(image, points) - fill) * (1 + contrast) + tf.constant(fill) * (
        1 + brightness
    )
    return {"image": tf.where(inside[..., None], pixels, fill), "mask": mask}


def _points(sides: tf.Tensor, key: tf.Tensor, settings: UNetSettings) -> tf.Tensor:
    """Where in the image each pixel of the crop comes from, as [size, size, (y, x)]."""
    size = settings.crop_size
    place, mirror, turn = tf.unstack(tf.random.stateless_uniform([3, 2], key))
    slack = tf.cast(sides - size, tf.float32)
    corner = tf.minimum(slack, 0) + tf.floor(place * (tf.abs(slack) + 1))
    may_mirror = tf.constant([settings.flip == "both", settings.flip != "none"])
    signs = tf.where(may_mirror & (mirror < 0.5), -1.0, 1.0)
    angle = (2 * turn[0] - 1) * math.radians(settings.rotation)
    steps = tf.range(size, dtype=tf.float32) - (size - 1) / 2
    y, x = signs[0] * steps[:, None], signs[1] * steps[None, :]
    cos, sin = tf.cos(angle), tf.sin(angle)
    return tf.stack([cos * y + sin * x, cos * x - sin * y], -1) + corner + (size - 1) / 2


def _warp(key: tf.Tensor, settings: UNetSettings) -> tf.Tensor | float:
    if not settings.elastic:
        return 0.0
    knots = settings.crop_size // _WARP_SPACING + 2
    displacements = tf.random.stateless_normal([knots, knots, 2], key, stddev=settings.elastic)
    return tf.image.resize(displacements, [settings.crop_size] * 2, "bicubic")


def _pick(array: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    return tf.gather_nd(array, tf.clip_by_value(points, 0, tf.shape(array)[:2] - 1))


def _bilinear(image: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    corner = tf.cast(tf.floor(points), tf.int32)
    down, right = tf.split(points - tf.floor(points), 2, -1)
    a, b, c, d = (
        tf.cast(_pick(image, corner + offset), tf.float32)
        for offset in ([0, 0], [0, 1], [1, 0], [1, 1])
    )
    top, bottom = a + (b - a) * right, c + (d - c) * right
    return top + (bottom - top) * down

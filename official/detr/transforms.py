"""Resizes and augments an image together with its boxes and masks."""

import tensorflow as tf

from official.datasets import resampling
from official.datasets.source import Example

from . import mask_head, model
from .settings import DetrSettings

_LONGEST = 1333 / 800


def size_for(sides: tf.Tensor, image_size: int, scale: tf.Tensor | float = 1.0) -> tf.Tensor:
    """Brings the shorter side to `scale * image_size`, unless the longer would pass its limit."""
    short, long = (
        tf.cast(side, tf.float64) for side in (tf.reduce_min(sides), tf.reduce_max(sides))
    )
    wanted = tf.round(tf.cast(scale, tf.float64) * image_size)
    wanted = tf.minimum(wanted, round(_LONGEST * image_size) * short / long)
    new_short, new_long = tf.maximum(tf.round(wanted), 1), tf.floor(wanted * long / short)
    return tf.cast(tf.where(sides == tf.reduce_min(sides), new_short, new_long), tf.int32)


def resize(pixels: tf.Tensor, image_size: int, scale: tf.Tensor | float = 1.0) -> tf.Tensor:
    sides = tf.shape(pixels)[-3:-1]
    new = size_for(sides, image_size, scale)
    resized = tf.cond(
        tf.reduce_all(new == sides),
        lambda: pixels,
        lambda: resampling.resize(pixels, new, "bilinear"),
    )
    return tf.ensure_shape(resized, [*pixels.shape[:-3], None, None, 3])


def prepare(example: Example, key: tf.Tensor | None, settings: DetrSettings) -> Example:
    """Takes boxes as corners in pixels, and gives them as the criterion does. A `key` augments."""
    scale, original_size = 1.0, tf.shape(example["image"])[:2]
    if key is not None:
        numbers = tf.random.stateless_uniform([8], key)
        example = tf.cond(numbers[0] < 0.5, lambda: _mirror(example), lambda: example)
        example = tf.cond(numbers[1] < 0.5, lambda: _crop(example, numbers[2:7]), lambda: example)
        scale = 0.6 + 0.04 * tf.floor(numbers[7] * 11)  # At 800: 480, 512, ..., 800.
    low, high = tf.split(example["boxes"] / _extent(example["image"]), 2, axis=1)
    prepared = example | {
        "image": resize(example["image"], settings.image_size, scale),
        "boxes": tf.concat([(low + high) / 2, high - low], 1),
        "count": tf.shape(low)[0],
        "original_size": original_size,
    }
    if "masks" in example:
        prepared["masks"] = _shrink(example["masks"], tf.shape(prepared["image"])[:2])
    return prepared


def _shrink(masks: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
    """To the mask head's cells, each of which then holds the part of it that the object covers."""
    grid, count = model.cells(sides, mask_head.STRIDE), tf.shape(masks)[0]
    # Resizing refuses an empty batch, so one mask is added and dropped.
    padded = tf.pad(masks, [[0, 1], [0, 0], [0, 0]])[..., None]
    return tf.image.resize(padded, grid, "area")[:count, ..., 0]


def _extent(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.tile(tf.shape(image)[1::-1], [2]), tf.float32)


def _mirror(example: Example) -> Example:
    left, top, right, bottom = tf.unstack(example["boxes"], axis=1)
    width = _extent(example["image"])[0]
    mirrored = {
        "image": tf.reverse(example["image"], [1]),
        "boxes": tf.stack([width - right, top, width - left, bottom], 1),
    }
    return (
        example
        | mirrored
        | ({"masks": tf.reverse(example["masks"], [2])} if "masks" in example else {})
    )


def _crop(example: Example, numbers: tf.Tensor) -> Example:
    """The paper's crop: sides of 384 to 600, at a shorter side of 400, 500 or 600."""
    sides = tf.cast(tf.shape(example["image"])[:2], tf.float32)
    unit = tf.reduce_min(sides) / (400 + 100 * tf.floor(numbers[0] * 3))
    least, most = 384 * unit, tf.minimum(600 * unit, sides)
    size = tf.maximum(tf.floor(least + numbers[1:3] * (most - least)), 1)
    corner = tf.floor(numbers[3:5] * (sides - size + 1))
    (top, left), (bottom, right) = (
        tf.unstack(tf.cast(p, tf.int32)) for p in (corner, corner + size)
    )
    image = example["image"][top:bottom, left:right]
    boxes = tf.clip_by_value(example["boxes"] - tf.tile(corner[::-1], [2]), 0, _extent(image)[None])
    kept = tf.where(tf.reduce_all(boxes[:, 2:] > boxes[:, :2], 1))[:, 0]
    of_objects = {"boxes": boxes, "labels": example["labels"]}
    if "masks" in example:
        of_objects["masks"] = example["masks"][:, top:bottom, left:right]
    return example | {"image": image} | {k: tf.gather(v, kept) for k, v in of_objects.items()}

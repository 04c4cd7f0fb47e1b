"""Brings an image of any size to the square that the model sees, by a centre or a random crop."""

import math

import tensorflow as tf

from official.datasets import resampling

from .settings import ResNetSettings

# A model that trained on resized crops has seen objects enlarged. To match that, evaluation keeps
# only this fraction of the shorter side: ImageNet's usual 224 pixels of 256.
CENTRE = 0.875
_CROP_ATTEMPTS = 10
_MAX_ASPECT_RATIO = 4 / 3


def prepare(pixels: tf.Tensor, settings: ResNetSettings) -> tf.Tensor:
    """Resizes by the shorter side and crops the centre, as evaluation and prediction do.

    Args:
        pixels: uint8 [height, width, 1 or 3], or a batch of such images.
        settings: The run's `image_size` and `augmentation`.

    Returns:
        uint8 [image_size, image_size, 3], or a batch of such images.
    """
    size = settings.image_size
    if settings.augmentation == "resized_crop":
        resized = _resize_and_crop_centre(pixels, shorter_side=int(size / CENTRE), crop_side=size)
        return _as_rgb(resized, size)

    # Resizing is slow, so images that have the right size skip it. Arrays in memory show their
    # size when the graph is traced, and files only when it runs.
    if pixels.shape[-3:-1].as_list() == [size, size]:
        return _as_rgb(pixels, size)
    has_right_size = tf.reduce_all(tf.shape(pixels)[-3:-1] == size)
    resized = tf.cond(
        has_right_size,
        true_fn=lambda: pixels,
        false_fn=lambda: _resize_and_crop_centre(pixels, shorter_side=size, crop_side=size),
    )
    return _as_rgb(resized, size)


def resized_crop(image: tf.Tensor, key: tf.Tensor, settings: ResNetSettings) -> tf.Tensor:
    """Crops a random rectangle and resizes it to a square (Szegedy et al. 2015).

    Args:
        image: uint8 [height, width, 1 or 3].
        key: The example's random seed, integers [2]. The same key gives the same crop.
        settings: The run's `image_size` and `min_crop_area`.

    Returns:
        uint8 [image_size, image_size, 3].
    """
    draws = tf.random.stateless_uniform([4, _CROP_ATTEMPTS], seed=key)  # Between 0 and 1.
    area_draws, aspect_draws, top_draws, left_draws = tf.unstack(draws)

    image_sides = tf.cast(tf.shape(image)[:2], tf.float32)  # [height, width]
    crop_sides = _first_crop_that_fits(
        image_sides, area_draws, aspect_draws, settings.min_crop_area
    )
    # Only the size needs several attempts. Its position takes just the first of its draws.
    corner_draws = tf.stack([top_draws[0], left_draws[0]])
    num_positions = image_sides - crop_sides + 1
    top, left = tf.unstack(tf.cast(corner_draws * num_positions, tf.int32))
    height, width = tf.unstack(tf.cast(crop_sides, tf.int32))
    crop = tf.image.crop_to_bounding_box(image, top, left, height, width)

    size = settings.image_size
    resized = tf.image.resize(crop, [size, size], antialias=True)
    rounded = tf.saturate_cast(resized + 0.5, tf.uint8)
    return _as_rgb(rounded, size)


def _first_crop_that_fits(
    image_sides: tf.Tensor, area_draws: tf.Tensor, aspect_draws: tf.Tensor, min_area: float
) -> tf.Tensor:
    """Returns the [height, width] of the first attempt that fits, or else of the whole image."""
    area_fractions = 1 - area_draws * (1 - min_area)  # Uniform between min_area and 1.
    areas = tf.reduce_prod(image_sides) * area_fractions
    log_aspect_ratios = (2 * aspect_draws - 1) * math.log(_MAX_ASPECT_RATIO)
    aspect_ratios = tf.exp(log_aspect_ratios)  # Width over height, between 3/4 and 4/3.

    squared_sides = tf.stack([areas / aspect_ratios, areas * aspect_ratios], axis=1)
    attempts = tf.round(tf.sqrt(squared_sides))  # [attempts, 2]
    attempts = tf.maximum(attempts, 1)
    candidates = tf.concat([attempts, [image_sides]], axis=0)
    fits = tf.reduce_all(candidates <= image_sides, axis=1)
    return tf.boolean_mask(candidates, fits)[0]


def _resize_and_crop_centre(pixels: tf.Tensor, shorter_side: int, crop_side: int) -> tf.Tensor:
    sides = tf.shape(pixels)[-3:-1]  # [height, width]
    resized_sides = sides * shorter_side // tf.reduce_min(sides)
    resized = resampling.resize(pixels, resized_sides, method="bicubic")
    top, left = tf.unstack((resized_sides - crop_side) // 2)
    return resized[..., top : top + crop_side, left : left + crop_side, :]


def _as_rgb(pixels: tf.Tensor, size: int) -> tf.Tensor:
    """Repeats a grey image's channel, and gives the result its static shape."""
    if pixels.shape[-1] != 3:
        rgb_shape = tf.concat([tf.shape(pixels)[:-1], [3]], axis=0)
        pixels = tf.broadcast_to(pixels, rgb_shape)
    batch_shape = pixels.shape[:-3]  # It is empty for a single image.
    return tf.ensure_shape(pixels, [*batch_shape, size, size, 3])

"""Brings an image of any size to the square that the model sees, by a centre or a random crop."""

import math
from typing import Any, Literal

import tensorflow as tf

from official.datasets import Croppable, Decoded, Window, as_croppable, resampling

from .settings import ResNetSettings

_CROP_ATTEMPTS = 10
_MAX_ASPECT_RATIO = 4 / 3


def prepare(pixels: tf.Tensor | Croppable, settings: ResNetSettings) -> tf.Tensor:
    """Resizes by the shorter side and crops the centre, as evaluation and prediction do.

    Args:
        pixels: uint8 [height, width, 1 or 3], or a batch of such images. Or an image of which
            only the centre is decoded, with exactly the same result.
        settings: The run's `image_size`, `augmentation`, `centre_crop` and `resizing`.

    Returns:
        uint8 [image_size, image_size, 3], or a batch of such images.
    """
    image = as_croppable(pixels)
    size = settings.image_size
    if settings.augmentation == "resized_crop":
        return resize_and_crop_centre(image, settings)

    # Resizing is slow, and changes nothing in an image that has the right size. Arrays in memory
    # show their size when the graph is traced, and files only when it runs.
    if isinstance(image, Decoded) and image.whole().shape[-3:-1].as_list() == [size, size]:
        return _as_rgb(image.whole(), size)
    resized = tf.cond(
        tf.reduce_all(image.size == size),
        true_fn=image.whole,
        false_fn=lambda: _resized_centre(image, settings),
    )
    return _as_rgb(resized, size)


def resize_and_crop_centre(pixels: tf.Tensor | Croppable, settings: ResNetSettings) -> tf.Tensor:
    """As `prepare`, without its short cuts."""
    return _as_rgb(_resized_centre(as_croppable(pixels), settings), settings.image_size)


def describe(settings: ResNetSettings) -> dict[str, Any]:
    """The numbers with which `standalone.preprocess` does what `prepare` does."""
    return {
        "resize_shorter_side": _shorter_side(settings),
        "interpolation": _interpolation(settings),
        "centre_crop": [settings.image_size, settings.image_size],
        "crop_rounding": "down" if settings.resizing == "transformers" else "half to even",
    }


def resized_crop(
    image: tf.Tensor | Croppable, key: tf.Tensor, settings: ResNetSettings
) -> tf.Tensor:
    """Crops a random rectangle and resizes it to a square (Szegedy et al. 2015).

    Args:
        image: uint8 [height, width, 1 or 3], or an image of which only the crop is decoded.
        key: The example's random seed, integers [2]. The same key gives the same crop.
        settings: The run's `image_size` and `min_crop_area`.

    Returns:
        uint8 [image_size, image_size, 3].
    """
    image = as_croppable(image)
    size = settings.image_size
    window = _random_window(image.size, key, settings.min_crop_area)
    resized = image.resized_crop(window, tf.constant([size, size]), _resize_for_training)
    return _as_rgb(resized, size)


def _random_window(image_size: tf.Tensor, key: tf.Tensor, min_area: float) -> Window:
    draws = tf.random.stateless_uniform([4, _CROP_ATTEMPTS], seed=key)  # Between 0 and 1.
    area_draws, aspect_draws, top_draws, left_draws = tf.unstack(draws)

    image_sides = tf.cast(image_size, tf.float32)  # [height, width]
    crop_sides = _first_crop_that_fits(image_sides, area_draws, aspect_draws, min_area)
    # Only the size needs several attempts. Its position takes just the first of its draws.
    corner_draws = tf.stack([top_draws[0], left_draws[0]])
    num_positions = image_sides - crop_sides + 1
    return Window(tf.cast(corner_draws * num_positions, tf.int32), tf.cast(crop_sides, tf.int32))


def _resize_for_training(pixels: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Bilinear. Down to half the size it uses every pixel, so only below that is it antialiased."""
    resized = tf.cond(
        tf.reduce_all(tf.shape(pixels)[:2] > 2 * size),
        true_fn=lambda: tf.image.resize(pixels, size, antialias=True),
        false_fn=lambda: tf.image.resize(pixels, size),
    )
    return tf.cast(resized + 0.5, tf.uint8)  # An average of bytes needs no clipping.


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
    return candidates[tf.where(fits)[0, 0]]


def _shorter_side(settings: ResNetSettings) -> int:
    if settings.augmentation == "resized_crop":
        # The model has seen objects enlarged. To match that, only the centre is kept.
        return int(settings.image_size / settings.centre_crop)
    return settings.image_size


def _interpolation(settings: ResNetSettings) -> Literal["bilinear", "bicubic"]:
    return "bilinear" if settings.resizing == "timm_bilinear" else "bicubic"


def _resized_centre(image: Croppable, settings: ResNetSettings) -> tf.Tensor:
    resized_size = image.size * _shorter_side(settings) // tf.reduce_min(image.size)
    margins = resized_size - settings.image_size
    if settings.resizing == "transformers":
        corner = margins // 2
    else:  # timm rounds a half to the even number.
        corner = tf.cast(tf.round(tf.cast(margins, tf.float32) / 2), tf.int32)
    centre = Window(corner, size=tf.constant([settings.image_size] * 2))
    method = _interpolation(settings)
    return resampling.resize_window(image.crop, image.size, resized_size, centre, method)


def _as_rgb(pixels: tf.Tensor, size: int) -> tf.Tensor:
    """Repeats a grey image's channel, and gives the result its static shape."""
    if pixels.shape[-1] != 3:
        rgb_shape = tf.concat([tf.shape(pixels)[:-1], [3]], axis=0)
        pixels = tf.broadcast_to(pixels, rgb_shape)
    batch_shape = pixels.shape[:-3]  # It is empty for a single image.
    return tf.ensure_shape(pixels, [*batch_shape, size, size, 3])

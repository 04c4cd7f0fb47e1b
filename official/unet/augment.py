"""Cuts a randomly placed, scaled, rotated, mirrored and warped square out of an image and its mask.

The geometric changes are applied to a grid of points, one for each pixel of the crop, which says
where in the image that pixel comes from. So the image is interpolated only once, and the mask is
sampled at the same points. Points are (y, x), in pixels of the image. That pair is their first
axis, since TensorFlow's elementwise ops are slow along a last axis as short as two.
"""

import dataclasses
import math

import tensorflow as tf

from official.datasets import Example
from official.datasets.formats import IGNORED

from .settings import UNetSettings

_WARP_SPACING = 32  # Pixels between the independent displacements of the elastic deformation.


def crop(example: Example, key: tf.Tensor, settings: UNetSettings, fill: list[float]) -> Example:
    """Makes one training example from a whole image.

    Args:
        example: "image" [height, width, channels] and "mask" [height, width].
        key: The seed of all random choices, as integers [2].
        settings: The crop's size and the strength of each augmentation.
        fill: The mean of each channel. It fills the part of the crop that is outside the image,
            and contrast is changed around it.

    Returns:
        "image" as float32 [crop_size, crop_size, channels], and "mask" [crop_size, crop_size],
        which is `IGNORED` outside the image.
    """
    if not settings.augment:
        settings = dataclasses.replace(
            settings, flip="none", rotation=0, zoom=1, elastic=0, intensity=0
        )
    keys = tf.random.experimental.stateless_split(key, num=3)
    grid_key, warp_key, intensity_key = tf.unstack(keys)

    height, width = tf.unstack(tf.shape(example["mask"]), num=2)
    points = _random_grid(example["mask"], grid_key, settings)  # [2, crop_size, crop_size]
    if settings.elastic:
        points += _elastic_displacements(warp_key, settings)

    # Labels must not be blended, so the mask takes the nearest pixel.
    y, x = tf.unstack(tf.cast(tf.round(points), tf.int32))
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    mask = _gather_pixels(example["mask"][..., None], y, x)[0]
    mask = tf.where(is_inside, mask, tf.constant(IGNORED, mask.dtype))

    planes = _sample_bilinear(example["image"], points)  # [channels, crop_size, crop_size]
    mean = tf.constant(fill)[:, None, None]
    planes = _jitter_intensity(planes, intensity_key, strength=settings.intensity, mean=mean)
    planes = tf.where(is_inside, planes, mean)
    return {"image": tf.transpose(planes, [1, 2, 0]), "mask": mask}


def _random_grid(mask: tf.Tensor, key: tf.Tensor, settings: UNetSettings) -> tf.Tensor:
    """The points of a mirrored, rotated, scaled and shifted square: [2, crop_size, crop_size]."""
    size = settings.crop_size
    draws = tf.random.stateless_uniform([3, 2], key)  # Between 0 and 1.
    position_draws = draws[0]  # For y and x.
    flip_draws = draws[1]  # For y and x.
    angle_draw, zoom_draw = tf.unstack(draws[2])

    # Start with each pixel's offset from the centre of the crop.
    centre = (size - 1) / 2
    offsets = tf.range(size, dtype=tf.float32) - centre

    flips_vertically = settings.flip == "both"
    flips_horizontally = settings.flip in ("horizontal", "both")
    is_flipped = tf.constant([flips_vertically, flips_horizontally]) & (flip_draws < 0.5)
    signs = tf.where(is_flipped, -1.0, 1.0)
    y = signs[0] * offsets[:, None]
    x = signs[1] * offsets[None, :]

    signed_draw = 2 * angle_draw - 1  # Between -1 and 1.
    angle = signed_draw * math.radians(settings.rotation)
    cos = tf.cos(angle)
    sin = tf.sin(angle)
    rotated = tf.stack([cos * y + sin * x, cos * x - sin * y])

    scale = settings.zoom ** (2 * zoom_draw - 1)  # The image's pixels for one of the crop.
    extent = tf.round(size * scale)

    # The slack is negative where the image is smaller than the crop. The crop then starts before
    # the image, so that the image lies at a random place inside it.
    slack = tf.cast(tf.shape(mask), tf.float32) - extent
    first_corner = tf.minimum(slack, 0)
    num_corners = tf.abs(slack) + 1
    corner = first_corner + tf.floor(position_draws * num_corners)
    if settings.rare_crops:
        focus_key = tf.random.experimental.stateless_fold_in(key, 1)
        use_draw, class_draw, pixel_draw = tf.unstack(tf.random.stateless_uniform([3], focus_key))

        def corner_near_a_class() -> tf.Tensor:
            place_in_crop = tf.floor(extent * (0.25 + position_draws / 2))
            near = _pixel_of_any_class(mask, class_draw, pixel_draw) - place_in_crop
            return tf.clip_by_value(near, first_corner, first_corner + num_corners - 1)

        has_class = tf.reduce_any(mask != IGNORED)
        is_placed = (use_draw < settings.rare_crops) & has_class
        corner = tf.cond(is_placed, corner_near_a_class, lambda anywhere=corner: anywhere)
    return rotated * scale + corner[:, None, None] + (extent - 1) / 2


def _pixel_of_any_class(mask: tf.Tensor, class_draw: tf.Tensor, pixel_draw: tf.Tensor) -> tf.Tensor:
    """A random point of one of the mask's classes. A small class is as likely as a large one."""

    def pick(rows: tf.Tensor, draw: tf.Tensor) -> tf.Tensor:
        count = tf.cast(tf.shape(rows)[0], tf.float64)
        return rows[tf.cast(tf.cast(draw, tf.float64) * count, tf.int32)]

    labels, _ = tf.unique(tf.reshape(mask, [-1]))
    label = pick(tf.boolean_mask(labels, labels != IGNORED), class_draw)
    return tf.cast(pick(tf.where(mask == label), pixel_draw), tf.float32)


def _elastic_displacements(key: tf.Tensor, settings: UNetSettings) -> tf.Tensor:
    """A smooth random field [2, crop_size, crop_size], interpolated from a coarse one."""
    size = settings.crop_size
    knots = size // _WARP_SPACING + 2
    coarse = tf.random.stateless_normal([knots, knots, 2], key, stddev=settings.elastic)
    return tf.transpose(tf.image.resize(coarse, [size, size], method="bicubic"), [2, 0, 1])


def _jitter_intensity(
    image: tf.Tensor, key: tf.Tensor, strength: float, mean: tf.Tensor
) -> tf.Tensor:
    """Scales the contrast and the brightness, each by a factor within `strength` of one."""
    changes = tf.random.stateless_uniform([2], key, minval=-1, maxval=1) * strength
    contrast_change, brightness_change = tf.unstack(changes)
    deviation = (image - mean) * (1 + contrast_change)
    brightness = mean * (1 + brightness_change)
    return deviation + brightness


def _sample_bilinear(image: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Interpolates an image at points [2, height, width], to float32 [channels, height, width]."""
    floored = tf.floor(points)
    y_fraction, x_fraction = tf.unstack(points - floored)
    y, x = tf.unstack(tf.cast(floored, tf.int32))

    def neighbour(down: int, right: int) -> tf.Tensor:
        return tf.cast(_gather_pixels(image, y + down, x + right), tf.float32)

    top = _lerp(neighbour(down=0, right=0), neighbour(down=0, right=1), x_fraction)
    bottom = _lerp(neighbour(down=1, right=0), neighbour(down=1, right=1), x_fraction)
    return _lerp(top, bottom, y_fraction)


def _lerp(start: tf.Tensor, end: tf.Tensor, fraction: tf.Tensor) -> tf.Tensor:
    return start + (end - start) * fraction


def _gather_pixels(image: tf.Tensor, y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Returns [channels, *y.shape]. A point outside the image takes the nearest edge pixel."""
    height, width = tf.unstack(tf.shape(image)[:2])
    indices = tf.clip_by_value(y, 0, height - 1) * width + tf.clip_by_value(x, 0, width - 1)
    pixels = tf.gather(tf.reshape(image, [height * width, image.shape[-1]]), indices)
    return tf.transpose(pixels, [2, 0, 1])

"""Resizes and augments an image together with its boxes and masks."""

import tensorflow as tf

from official.datasets import resampling
from official.datasets.source import Example

from . import grids, mask_head
from .settings import DetrSettings

_LONGER_SIDE_LIMIT = 1333 / 800  # As a multiple of --image_size.


def prepare(example: Example, key: tf.Tensor | None, settings: DetrSettings) -> Example:
    """Turns an annotated image into what the model and the criterion take.

    Args:
        example: An example of a `DetectionSource`, whose boxes are corners in pixels.
        key: The seed of the augmentation. None turns augmentation off.
        settings: They give the size to resize to.

    Returns:
        The example, with:
            "image": uint8 [height, width, 3], resized.
            "boxes": [objects, 4], as centre x, centre y, width and height in fractions of it.
            "labels": int32 [objects].
            "count": The number of objects, which tells them from padding in a batch.
            "original_size": int32 [2], the height and width before any change.
            "masks", if it had any: float32 [objects, height, width] at the mask head's stride.
            "picture", unchanged.
    """
    original_size = tf.shape(example["image"])[:2]
    scale = 1.0
    if key is not None:
        example, scale = _augment(example, key)

    corners = example["boxes"] / _box_limits(example["image"])
    top_left, bottom_right = tf.split(corners, 2, axis=1)
    centres = (top_left + bottom_right) / 2
    sides = bottom_right - top_left

    prepared = dict(example)
    prepared["image"] = resize(example["image"], settings.image_size, scale)
    prepared["boxes"] = tf.concat([centres, sides], axis=1)
    prepared["count"] = tf.shape(corners)[0]
    prepared["original_size"] = original_size
    if "masks" in example:
        resized_size = tf.shape(prepared["image"])[:2]
        prepared["masks"] = _shrink_masks(example["masks"], resized_size)
    return prepared


def resize(pixels: tf.Tensor, image_size: int, scale: tf.Tensor | float = 1.0) -> tf.Tensor:
    """Resizes to the size that `size_for` gives.

    Args:
        pixels: uint8 [height, width, 3], or a batch of such images.
        image_size: See `size_for`.
        scale: See `size_for`.

    Returns:
        The resized pixels, as uint8.
    """
    old_size = tf.shape(pixels)[-3:-1]
    new_size = size_for(old_size, image_size, scale)
    resized = tf.cond(
        tf.reduce_all(new_size == old_size),
        true_fn=lambda: pixels,
        false_fn=lambda: resampling.resize(pixels, new_size, "bilinear"),
    )
    batch_shape = pixels.shape[:-3]
    return tf.ensure_shape(resized, [*batch_shape, None, None, 3])


def size_for(sides: tf.Tensor, image_size: int, scale: tf.Tensor | float = 1.0) -> tf.Tensor:
    """Computes the size at which the model sees an image. The aspect ratio is kept.

    Args:
        sides: int32 [2], the image's height and width.
        image_size: The new shorter side, unless the longer would then pass 1333/800 of this.
        scale: A factor for the shorter side. The limit of the longer one stays.

    Returns:
        int32 [2], the new height and width.
    """
    shorter = tf.cast(tf.reduce_min(sides), tf.float64)
    longer = tf.cast(tf.reduce_max(sides), tf.float64)
    max_longer = round(_LONGER_SIDE_LIMIT * image_size)

    requested_shorter = tf.round(tf.cast(scale, tf.float64) * image_size)
    exact_shorter = tf.minimum(requested_shorter, max_longer * shorter / longer)
    # One side is rounded and the other rounded down, as in the transformers library.
    new_shorter = tf.maximum(tf.round(exact_shorter), 1)
    new_longer = tf.floor(exact_shorter * longer / shorter)

    is_shorter = sides == tf.reduce_min(sides)
    return tf.cast(tf.where(is_shorter, new_shorter, new_longer), tf.int32)


def _augment(example: Example, key: tf.Tensor) -> tuple[Example, tf.Tensor]:
    """Flips and crops, each half of the time. Also returns a random scale to resize with."""
    draws = tf.random.stateless_uniform([8], seed=key)  # Each is in [0, 1).
    should_flip = draws[0] < 0.5
    should_crop = draws[1] < 0.5
    flipped = tf.cond(should_flip, lambda: _flip(example), lambda: example)

    def crop() -> Example:
        return _random_crop(
            flipped, zoom_draw=draws[2], size_draws=draws[3:5], corner_draws=draws[5:7]
        )

    cropped = tf.cond(should_crop, crop, lambda: flipped)

    # These are the paper's 11 scales. At an image size of 800, they give 480, 512, ..., 800.
    scale_index = tf.floor(draws[7] * 11)
    scale = 0.6 + 0.04 * scale_index
    return cropped, scale


def _flip(example: Example) -> Example:
    """Swaps left and right."""
    width = tf.cast(tf.shape(example["image"])[1], tf.float32)
    left, top, right, bottom = tf.unstack(example["boxes"], axis=1)

    flipped = dict(example)
    flipped["image"] = tf.reverse(example["image"], axis=[1])
    flipped["boxes"] = tf.stack([width - right, top, width - left, bottom], axis=1)
    if "masks" in example:
        flipped["masks"] = tf.reverse(example["masks"], axis=[2])
    return flipped


def _random_crop(
    example: Example, zoom_draw: tf.Tensor, size_draws: tf.Tensor, corner_draws: tf.Tensor
) -> Example:
    """Takes the paper's crop, given uniform random numbers. The pairs are for height and width.

    The paper resizes the shorter side to 400, 500 or 600, and then crops sides of 384 to 600. Here
    the same part is cut from the image as it is, so that it is resized only once.
    """
    image_sides = tf.cast(tf.shape(example["image"])[:2], tf.float32)
    paper_shorter_side = 400 + 100 * tf.floor(zoom_draw * 3)
    paper_pixel = tf.reduce_min(image_sides) / paper_shorter_side  # In pixels of this image.
    min_side = 384 * paper_pixel
    max_sides = tf.minimum(600 * paper_pixel, image_sides)

    crop_sides = tf.floor(min_side + size_draws * (max_sides - min_side))
    crop_sides = tf.maximum(crop_sides, 1)
    num_offsets = image_sides - crop_sides + 1
    corner = tf.floor(corner_draws * num_offsets)

    top, left = tf.unstack(tf.cast(corner, tf.int32))
    height, width = tf.unstack(tf.cast(crop_sides, tf.int32))
    return _crop(example, top, left, height, width)


def _crop(
    example: Example, top: tf.Tensor, left: tf.Tensor, height: tf.Tensor, width: tf.Tensor
) -> Example:
    """Cuts out a rectangle, and drops the objects whose boxes lie outside it."""
    rows = slice(top, top + height)
    columns = slice(left, left + width)
    image = example["image"][rows, columns]

    offset = tf.cast(tf.stack([left, top, left, top]), tf.float32)
    boxes = tf.clip_by_value(example["boxes"] - offset, 0, _box_limits(image)[None])
    top_left, bottom_right = tf.split(boxes, 2, axis=1)
    has_area = tf.reduce_all(bottom_right > top_left, axis=1)
    kept_objects = tf.where(has_area)[:, 0]

    cropped = dict(example)
    cropped["image"] = image
    cropped["boxes"] = tf.gather(boxes, kept_objects)
    cropped["labels"] = tf.gather(example["labels"], kept_objects)
    if "masks" in example:
        cropped["masks"] = tf.gather(example["masks"][:, rows, columns], kept_objects)
    return cropped


def _shrink_masks(masks: tf.Tensor, image_sides: tf.Tensor) -> tf.Tensor:
    """Resizes masks to the mask head's grid. A cell holds the fraction that the object covers."""
    grid_size = grids.unpadded_sizes(image_sides, mask_head.STRIDE)
    # Resizing refuses an empty batch, so one blank mask is added here and dropped below.
    padded = tf.pad(masks, [[0, 1], [0, 0], [0, 0]])
    resized = tf.image.resize(padded[..., None], grid_size, method="area")
    return resized[:-1, :, :, 0]


def _box_limits(image: tf.Tensor) -> tf.Tensor:
    """Returns the largest left, top, right and bottom that a box in this image can have."""
    height = tf.shape(image)[0]
    width = tf.shape(image)[1]
    return tf.cast(tf.stack([width, height, width, height]), tf.float32)

"""Resizes and augments an image together with its boxes and masks."""

import tensorflow as tf

from official.datasets import Croppable, Example, Window, as_croppable, resampling

from . import grids, mask_head
from .settings import DetrSettings

_LONGER_SIDE_LIMIT = 1333 / 800  # As a multiple of --image_size.


def prepare(example: Example, key: tf.Tensor | None, settings: DetrSettings) -> Example:
    """Turns an annotated image into what the model and the criterion take.

    Args:
        example: An example of a `DetectionSource`, whose boxes are corners in pixels. Its
            "image" may be a `Croppable`, of which augmentation then decodes only the crop.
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
    image = as_croppable(example["image"])
    objects = {name: value for name, value in example.items() if name != "image"}
    if key is None:
        pixels = resize(image.whole(), settings.image_size)
        visible_size = image.size
    else:
        pixels, objects, visible_size = _augment(image, objects, key, settings.image_size)

    corners = objects["boxes"] / _box_limits(visible_size)
    top_left, bottom_right = tf.split(corners, 2, axis=1)
    centres = (top_left + bottom_right) / 2
    sides = bottom_right - top_left

    prepared = dict(objects)
    prepared["image"] = pixels
    prepared["boxes"] = tf.concat([centres, sides], axis=1)
    prepared["count"] = tf.shape(corners)[0]
    prepared["original_size"] = image.size
    if "masks" in objects:
        prepared["masks"] = _shrink_masks(objects["masks"], tf.shape(pixels)[:2])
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
    return _resize_to(pixels, size_for(tf.shape(pixels)[-3:-1], image_size, scale))


def _resize_to(pixels: tf.Tensor, new_size: tf.Tensor) -> tf.Tensor:
    old_size = tf.shape(pixels)[-3:-1]
    resized = tf.cond(
        tf.reduce_all(new_size == old_size),
        true_fn=lambda: pixels,
        false_fn=lambda: resampling.resize(pixels, new_size, "bilinear"),
    )
    batch_shape = pixels.shape[:-3]
    return tf.ensure_shape(resized, [*batch_shape, None, None, 3])


def _resize_for_training(pixels: tf.Tensor, new_size: tf.Tensor) -> tf.Tensor:
    """Enlarging needs no antialiasing. TensorFlow's is quicker, and only rounds otherwise."""
    return tf.cond(
        tf.reduce_all(new_size > tf.shape(pixels)[:2]),
        true_fn=lambda: tf.cast(tf.image.resize(pixels, new_size) + 0.5, tf.uint8),
        false_fn=lambda: _resize_to(pixels, new_size),
    )


def longest_side(image_size: int) -> int:
    return round(_LONGER_SIDE_LIMIT * image_size)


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
    max_longer = longest_side(image_size)

    requested_shorter = tf.round(tf.cast(scale, tf.float64) * image_size)
    exact_shorter = tf.minimum(requested_shorter, max_longer * shorter / longer)
    # One side is rounded and the other rounded down, as in the transformers library.
    new_shorter = tf.maximum(tf.round(exact_shorter), 1)
    new_longer = tf.floor(exact_shorter * longer / shorter)

    is_shorter = sides == tf.reduce_min(sides)
    return tf.cast(tf.where(is_shorter, new_shorter, new_longer), tf.int32)


def _augment(
    image: Croppable, objects: Example, key: tf.Tensor, image_size: int
) -> tuple[tf.Tensor, Example, tf.Tensor]:
    """Flips and crops, each half of the time, and resizes by a random scale.

    Returns:
        The pixels, the objects in the crop before it is resized, and that crop's size.
    """
    draws = tf.random.stateless_uniform([8], seed=key)  # Each is in [0, 1).
    should_flip = draws[0] < 0.5
    should_crop = draws[1] < 0.5
    flipped = tf.cond(should_flip, lambda: _flip(objects, image.size), lambda: objects)

    def crop() -> tuple[Window, Example]:
        window = _random_window(
            image.size, zoom_draw=draws[2], size_draws=draws[3:5], corner_draws=draws[5:7]
        )
        return window, _crop(flipped, window)

    window, cropped = tf.cond(should_crop, crop, lambda: (Window.whole(image.size), flipped))

    # These are the paper's 11 scales. At an image size of 800, they give 480, 512, ..., 800.
    scale_index = tf.floor(draws[7] * 11)
    new_size = size_for(window.size, image_size, scale=0.6 + 0.04 * scale_index)

    # The window is one of the flipped image. Its mirror image is decoded, and flipped last.
    unflipped_window = window.flipped(image.size, axes=tf.stack([False, should_flip]))
    resized = image.resized_crop(unflipped_window, new_size, _resize_for_training)
    pixels = tf.cond(should_flip, lambda: tf.reverse(resized, axis=[1]), lambda: resized)
    return pixels, cropped, window.size


def _flip(objects: Example, image_size: tf.Tensor) -> Example:
    """Swaps left and right."""
    width = tf.cast(image_size[1], tf.float32)
    left, top, right, bottom = tf.unstack(objects["boxes"], axis=1)

    flipped = dict(objects)
    flipped["boxes"] = tf.stack([width - right, top, width - left, bottom], axis=1)
    if "masks" in objects:
        flipped["masks"] = tf.reverse(objects["masks"], axis=[2])
    return flipped


def _random_window(
    image_size: tf.Tensor, zoom_draw: tf.Tensor, size_draws: tf.Tensor, corner_draws: tf.Tensor
) -> Window:
    """Takes the paper's crop, given uniform random numbers. The pairs are for height and width.

    The paper resizes the shorter side to 400, 500 or 600, and then crops sides of 384 to 600. Here
    the same part is cut from the image as it is, so that it is resized only once.
    """
    image_sides = tf.cast(image_size, tf.float32)
    paper_shorter_side = 400 + 100 * tf.floor(zoom_draw * 3)
    paper_pixel = tf.reduce_min(image_sides) / paper_shorter_side  # In pixels of this image.
    min_side = 384 * paper_pixel
    max_sides = tf.minimum(600 * paper_pixel, image_sides)

    crop_sides = tf.floor(min_side + size_draws * (max_sides - min_side))
    crop_sides = tf.maximum(crop_sides, 1)
    num_offsets = image_sides - crop_sides + 1
    corner = tf.floor(corner_draws * num_offsets)
    return Window(tf.cast(corner, tf.int32), tf.cast(crop_sides, tf.int32))


def _crop(objects: Example, window: Window) -> Example:
    """Moves the objects into a window, and drops those whose boxes lie outside it."""
    top, left = tf.unstack(window.corner, num=2)
    offset = tf.cast(tf.stack([left, top, left, top]), tf.float32)
    boxes = tf.clip_by_value(objects["boxes"] - offset, 0, _box_limits(window.size)[None])
    top_left, bottom_right = tf.split(boxes, 2, axis=1)
    has_area = tf.reduce_all(bottom_right > top_left, axis=1)
    kept_objects = tf.where(has_area)[:, 0]

    cropped = dict(objects)
    cropped["boxes"] = tf.gather(boxes, kept_objects)
    cropped["labels"] = tf.gather(objects["labels"], kept_objects)
    if "masks" in objects:
        masks = window.cut(objects["masks"][..., None])[..., 0]
        cropped["masks"] = tf.gather(masks, kept_objects)
    return cropped


def _shrink_masks(masks: tf.Tensor, image_sides: tf.Tensor) -> tf.Tensor:
    """Resizes masks to the mask head's grid. A cell holds the fraction that the object covers."""
    grid_size = grids.unpadded_sizes(image_sides, mask_head.STRIDE)
    # Resizing refuses an empty batch, so one blank mask is added here and dropped below.
    padded = tf.pad(masks, [[0, 1], [0, 0], [0, 0]])
    resized = tf.image.resize(padded[..., None], grid_size, method="area")
    return resized[:-1, :, :, 0]


def _box_limits(image_size: tf.Tensor) -> tf.Tensor:
    """Returns the largest left, top, right and bottom that a box in such an image can have."""
    height, width = tf.unstack(image_size, num=2)
    return tf.cast(tf.stack([width, height, width, height]), tf.float32)

"""For --image_size: brings an image to the size that the network sees, and its logits back."""

import tensorflow as tf

from official.datasets import Example


def new_sides(sides: tf.Tensor, shorter_side: int) -> tf.Tensor:
    """From an image's height and width to those that the network sees, both int32 [2]."""
    sides = tf.cast(sides, tf.int64)
    return tf.cast(sides * shorter_side // tf.reduce_min(sides), tf.int32)


def resize_image(image: tf.Tensor, shorter_side: int) -> tf.Tensor:
    """Resizes [height, width, channels], and returns float32 in the same pixel values."""
    return tf.image.resize(image, new_sides(tf.shape(image)[:2], shorter_side), antialias=True)


def resize_example(example: Example, shorter_side: int) -> Example:
    """Resizes the "image", and its "mask" without blending labels."""
    image = resize_image(example["image"], shorter_side)
    mask = tf.image.resize(example["mask"][..., None], tf.shape(image)[:2], method="nearest")
    return {"image": image, "mask": mask[..., 0]}


def resize_window(
    logits: tf.Tensor, whole_sides: tf.Tensor, corner: tf.Tensor, sides: tf.Tensor
) -> tf.Tensor:
    """Computes only a window of what a bilinear `tf.image.resize` gives, which may be huge.

    Args:
        logits: [height, width, classes].
        whole_sides: The height and width of the whole result.
        corner: The top left corner of the window in it.
        sides: The window's height and width. It ends at the result's edge.
    """
    stops = tf.minimum(corner + sides, whole_sides)
    for axis in (0, 1):
        length = tf.shape(logits)[axis]
        centres = tf.cast(tf.range(corner[axis], stops[axis]), tf.float64) + 0.5
        positions = tf.maximum(centres * (length / whole_sides[axis]) - 0.5, 0)
        lower = tf.cast(positions, tf.int32)
        upper = tf.minimum(lower + 1, length - 1)
        fractions = tf.cast(positions - tf.floor(positions), tf.float32)
        fractions = fractions[:, None, None] if axis == 0 else fractions[:, None]
        start, end = (tf.gather(logits, indices, axis=axis) for indices in (lower, upper))
        logits = start + (end - start) * fractions
    return logits

"""Makes any picture look like the training data, for prediction and the exported model."""

from typing import Any

import tensorflow as tf

from official.training.task import Facts

MID_GREY = 127.5  # A background that is brighter than this counts as light.


def prepare(images: tf.Tensor, facts: Facts) -> tf.Tensor:
    """Gives pictures the size, the channels and the background of the training data.

    Args:
        images: uint8 [examples, any height, any width, 1 or 3].
        facts: The run's "image_shape" and "light_background".

    Returns:
        float32 [examples, height, width, channels], between 0 and 255.
    """
    height, width, channels = facts["image_shape"]
    images = tf.cast(images, tf.float32)
    if channels == 1:
        images = tf.reduce_mean(images, axis=3, keepdims=True)
        background_matches = _has_light_background(images) == facts["light_background"]
        images = tf.where(background_matches, images, 255 - images)
    images = tf.image.resize(images, [height, width], antialias=True)

    # If the model takes colour, this repeats the one channel of a grey picture.
    num_examples = tf.shape(images)[0]
    images = tf.broadcast_to(images, [num_examples, height, width, channels])
    return tf.ensure_shape(images, [None, height, width, channels])


def describe(facts: Facts) -> dict[str, Any]:
    """Says what `prepare` does, for those who must do it themselves."""
    height, width, channels = facts["image_shape"]
    steps = {"channels": "RGB", "resize": [height, width], "interpolation": "bilinear"}
    if channels == 1:
        background = "light" if facts["light_background"] else "dark"
        steps |= {"channels": "grey", "background": background}
    return {**steps, "values": [0, 255]}


def _has_light_background(images: tf.Tensor) -> tf.Tensor:
    """Judges each grey image by its four corners. Returns bool [examples, 1, 1, 1]."""
    top_left = images[:, :1, :1]
    top_right = images[:, :1, -1:]
    bottom_left = images[:, -1:, :1]
    bottom_right = images[:, -1:, -1:]
    corner_mean = (top_left + top_right + bottom_left + bottom_right) / 4
    return corner_mean > MID_GREY

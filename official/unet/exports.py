"""The U-Net for other runtimes, which take an image of the network's size and do not tile it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.layers import stock
from official.training.export import Export
from official.training.task import Facts

from . import tiles
from .settings import UNetSettings

OUTPUT_MEANINGS = {
    "mask": "Each pixel's likeliest of class_names.",
    "mask_bytes": "The same, as a grey PNG file.",
    "probabilities": "At each pixel, for each of class_names.",
    "logits": "At each pixel, for each of class_names. Their softmax gives probabilities.",
}
_TOLERANCE = 1e-3  # The norm at each pixel magnifies rounding where all its channels are small.

Logits = Callable[[tf.Tensor], tf.Tensor]  # From images in stored pixel values.


def of_fixed_size(logits_of: Logits, settings: UNetSettings, facts: Facts) -> Export:
    """For ONNX and LiteRT."""

    def segment(images: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = logits_of(images)
        return {"mask": tiles.likeliest(logits), "probabilities": tf.nn.softmax(logits)}

    sides = settings.export_sides(default=settings.image_size or settings.crop_size)
    dtype = tf.uint8 if facts["dtype"] == "uint8" else tf.float32  # Few runtimes have uint16.
    images = tf.TensorSpec([None, *sides, facts["channels"]], dtype, name="images")
    fitting = "resize" if settings.image_size else "cut_or_pad_to"
    return Export(segment, images, _preprocessing(facts) | {fitting: sides}, _TOLERANCE)


def for_keras(
    network: keras.Model, logits_of: Logits, settings: UNetSettings, facts: Facts
) -> Export:
    """The network behind its normalization, for images of any size that it can halve."""
    images = keras.Input([None, None, facts["channels"]], name="images")
    mean, std = np.array(facts["mean"]), np.array(facts["std"])
    normalized = keras.layers.Rescaling((1 / std).tolist(), (-mean / std).tolist())(images)
    model = keras.Model(images, stock.copy_of(network)(normalized), name="segmenter")

    steps = _preprocessing(facts) | {"pad_to_multiple_of": 2**settings.halvings}
    if settings.image_size:
        steps["resize_shorter_side"] = settings.image_size
    spec = tf.TensorSpec(images.shape, name="images")
    return Export(lambda x: {"logits": logits_of(x)}, spec, steps, _TOLERANCE, model)


def _preprocessing(facts: Facts) -> dict[str, Any]:
    channels = {1: "grey", 3: "RGB"}.get(facts["channels"], "as in the training images")
    values = (
        [0, 255] if facts["dtype"] == "uint8" else f"as in the {facts['dtype']} training images"
    )
    return {"channels": channels, "values": values}

"""DETR for other runtimes, which take images of one size."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from official.errors import UserError
from official.training.export import Export

from . import stock
from .model import Detr
from .settings import DetrSettings

OUTPUT_MEANINGS = {
    "scores": "Each query's probability of its label. Keep those above about 0.5.",
    "labels": "Each query's likeliest of class_names.",
    "category_ids": "That class's id in the annotations.",
    "boxes": "Left, top, width and height, in pixels of the image that was given.",
    "masks": "Each query's probabilities, on a grid that spans the image.",
    "logits": 'For each of class_names, and last for "no object".',
    "relative_boxes": "Centre x, centre y, width and height, in fractions of the image.",
}
_TOLERANCE = 1e-3


def of_fixed_size(
    detect: Callable[[tf.Tensor], dict[str, tf.Tensor]], settings: DetrSettings
) -> Export:
    """For ONNX and LiteRT. With one image a call, every shape in the graph is a constant."""
    sides = settings.export_sides(default=settings.image_size)
    images = tf.TensorSpec([1, *sides, 3], tf.uint8, name="images")
    return Export(detect, images, _preprocessing(sides), _TOLERANCE)


def for_keras(network: Detr, settings: DetrSettings) -> Export:
    if settings.masks:
        raise UserError(
            "DETR's mask head has no form in Keras's own layers.",
            advice="Use another --export_format.",
        )
    sides = settings.export_sides(default=settings.image_size)

    def last_layer(images: tf.Tensor) -> dict[str, tf.Tensor]:
        predictions = network(images, tf.constant([sides] * len(images)))
        return {"logits": predictions.logits[-1], "relative_boxes": predictions.boxes[-1]}

    images = tf.TensorSpec([None, *sides, 3], name="images")
    model = stock.copy_of(network, sides)
    return Export(last_layer, images, _preprocessing(sides), _TOLERANCE, model)


def _preprocessing(sides: list[int]) -> dict[str, Any]:
    return {"channels": "RGB", "resize": sides, "interpolation": "bilinear", "values": [0, 255]}

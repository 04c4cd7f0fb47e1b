"""How the trained model is used: for `--mode predict`, `api.load` and every export."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from official.errors import UserError
from official.training import ImageServing, SavePicture, Standalone, Tensors

from . import detections, grids, mask_head, masks, standalone, stock, transforms

if TYPE_CHECKING:
    from .task import DetrTask


class DetrServing(ImageServing):
    """Gives every query's detection, however low its score. `report` keeps the confident ones."""

    task: "DetrTask"
    output_meanings: ClassVar = {
        "scores": "Each query's probability of its label. Keep those above about 0.5.",
        "labels": "Each query's likeliest of class_names.",
        "category_ids": "That class's id in the annotations.",
        "boxes": "Left, top, width and height, in pixels of the image that was given.",
        "masks": "Each query's probabilities, on a grid that spans the image.",
        "logits": 'For each of class_names, and last for "no object".',
        "relative_boxes": "Centre x, centre y, width and height, in fractions of the image.",
    }

    @property
    def input(self) -> tf.TensorSpec:
        """ONNX and LiteRT take one image a call."""
        takes_one = not self.may_loop and self.settings.export_format != "keras"
        return tf.TensorSpec([1 if takes_one else None, None, None, 3], tf.uint8, name="images")

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        return transforms.resize(images, self.settings.image_size)

    def infer(self, prepared: tf.Tensor) -> Tensors:
        """Finds the objects in uint8 [images, height, width, 3].

        Returns:
            "scores", "labels" and "category_ids": [images, queries].
            "boxes": [images, queries, 4], as left, top, width and height in pixels of `prepared`.
            "masks", only with --masks: probabilities as [images, queries, mask height, mask width].
        """
        model, sizes = self.task.model, grids.sizes_of(prepared)
        predictions = model(tf.cast(prepared, tf.float32), sizes)
        outputs = self.task.decode(prepared, predictions, sizes, training=False)
        category_ids = tf.constant(self.facts["category_ids"], tf.int64)
        outputs["category_ids"] = tf.gather(category_ids, outputs["labels"])
        if self.settings.masks:
            features = predictions.features
            outputs["masks"] = masks.of_all_queries(model.mask_head, features, self.may_loop)
        return outputs

    def postprocess(self, outputs: Tensors, images: tf.Tensor) -> Tensors:
        own_sides = tf.shape(images)[1:3]
        resized_sides = transforms.size_for(own_sides, self.settings.image_size)
        zoom = tf.cast(own_sides, tf.float32) / tf.cast(resized_sides, tf.float32)
        zoom_y, zoom_x = zoom[0], zoom[1]
        return outputs | {"boxes": outputs["boxes"] * tf.stack([zoom_x, zoom_y, zoom_x, zoom_y])}

    def report(
        self, image: np.ndarray, outputs: Mapping[str, np.ndarray], save: SavePicture
    ) -> dict[str, Any]:
        return detections.report(image, self._confident(image, outputs), save)

    def detect(self, image: np.ndarray) -> list[dict[str, Any]]:
        """Returns the confident detections in one image, uint8 [height, width, 3]."""
        outputs = self._graph(image[None])
        return self._confident(image, {name: rows[0].numpy() for name, rows in outputs.items()})

    @functools.cached_property
    def _graph(self) -> Callable[[np.ndarray], Tensors]:
        return tf.function(self.serve, input_signature=[self.input], autograph=False)

    def _confident(
        self, image: np.ndarray, outputs: Mapping[str, np.ndarray]
    ) -> list[dict[str, Any]]:
        threshold = self.settings.score_threshold
        return detections.as_coco_results(outputs, image.shape[:2], self.facts, threshold)

    def in_one_shape(self, outputs: Tensors) -> Tensors:
        """Masks are brought to a square."""
        if not self.settings.masks:
            return outputs
        side = self.settings.image_size // mask_head.STRIDE
        squares = tf.image.resize(outputs["masks"][..., None], [side, side])[..., 0]
        return outputs | {"masks": squares}

    def keras_model(self) -> keras.Model:
        if self.settings.masks:
            raise UserError(
                "DETR's mask head has no form in Keras's own layers.",
                advice="Use another --export_format.",
            )
        return stock.copy_of(self.task.model)

    def standalone(self) -> Standalone:
        parameters = {
            "resize_shorter_side": self.settings.image_size,
            "longest_side": transforms.longest_side(self.settings.image_size),
            "category_ids": self.facts["category_ids"],
        }
        return Standalone(standalone, parameters)

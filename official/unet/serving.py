"""How the trained model is used: for `--mode predict`, `api.load` and every export."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.datasets import resampling
from official.datasets.formats import mask_pairs, pages
from official.layers import stock
from official.training import ImageServing, Input, SavePicture, Standalone, Tensors, prediction

from . import overlays, resizing, standalone, tiles

if TYPE_CHECKING:
    from .task import UNetTask


class UNetServing(ImageServing):
    """Gives each pixel a class. Images keep the channels and the type of the training images."""

    task: "UNetTask"
    input_suffixes = mask_pairs.SUFFIXES
    shared_pictures = ("legend.png",)
    output_meanings: ClassVar = {
        "mask": "For each pixel, the index of its likeliest class in class_names.",
        "mask_bytes": "The same, as a grey PNG file.",
        "probabilities": "At each pixel, for each of class_names.",
        "logits": "At each pixel, for each of class_names. Their softmax gives probabilities.",
    }

    @property
    def input(self) -> tf.TensorSpec:
        shape = [None, None, None, self.facts["channels"]]
        return tf.TensorSpec(shape, self.facts["dtype"], name="images")

    def pages(self, file: Path) -> list[pages.Page]:
        return pages.list_pages(str(file), self.facts.get("pixel_rule", "slices"))

    def read(self, source: Input) -> np.ndarray:
        image = self.pages(source)[0] if isinstance(source, Path) else source
        facts, converts = self.facts, self.settings.convert_images
        return prediction.read_as(
            image, facts["channels"], facts["dtype"], facts.get("brightest"), converts
        )

    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        if not self.settings.image_size:
            return images
        sides = resizing.new_sides(tf.shape(images)[1:3], self.settings.image_size)
        return resampling.resize(tf.cast(images, tf.float32), sides, "bilinear")

    def infer(self, prepared: tf.Tensor) -> Tensors:
        logits = self.task.evaluated_logits(prepared)
        return {"logits": logits, **_answer(logits)}

    def postprocess(self, outputs: Tensors, images: tf.Tensor) -> Tensors:
        logits = outputs["logits"]
        if self.settings.image_size:
            logits = tf.image.resize(logits, tf.shape(images)[1:3])
        return _answer(logits)

    def serve(self, images: tf.Tensor) -> Tensors:
        """Returns "mask", uint8 [images, height, width]. Tiles keep the memory bounded."""
        if not self.may_loop:
            return super().serve(images)

        def at_once() -> tf.Tensor:
            return self.infer(images)["mask"]

        def in_tiles() -> tf.Tensor:
            spec = tf.TensorSpec([None, None], tf.uint8)
            labels_of = self.task.tiler.labels
            return tf.map_fn(labels_of, images, parallel_iterations=1, fn_output_signature=spec)

        if self.settings.image_size:
            return {"mask": in_tiles()}
        pixels = tf.reduce_prod(tf.shape(images, tf.int64)[:3])
        return {"mask": tf.cond(pixels <= self.settings.tile_size**2, at_once, in_tiles)}

    def report(
        self, image: np.ndarray, outputs: Mapping[str, np.ndarray], save: SavePicture
    ) -> dict[str, Any]:
        labels, colours = outputs["mask"], self.task.colours
        mask_path = save(overlays.mask_picture(labels, colours), "mask.png")
        return {
            "page": 0,
            "mask": mask_path,
            "overlay": save(overlays.overlay(image, labels, colours), "overlay.jpg"),
            "legend": save(self._legend, "legend.png"),
            "summary": mask_path,
        }

    @functools.cached_property
    def _legend(self) -> Image.Image:
        return overlays.legend(self.facts["class_names"], self.task.colours)

    def in_one_shape(self, outputs: Tensors) -> Tensors:
        return {"mask_bytes": tf.io.encode_png(outputs["mask"][..., None])}

    def keras_model(self) -> keras.Model:
        """The network behind its normalization, for images of any size that it can halve."""
        images = keras.Input([None, None, self.facts["channels"]], name="images")
        mean, std = np.array(self.facts["mean"]), np.array(self.facts["std"])
        normalized = keras.layers.Rescaling((1 / std).tolist(), (-mean / std).tolist())(images)
        return keras.Model(images, stock.copy_of(self.task.model)(normalized), name="segmenter")

    def standalone(self) -> Standalone:
        must_pad = self.settings.export_format == "keras"  # LiteRT's file pads by itself.
        parameters = {
            "resize_shorter_side": self.settings.image_size,
            "pad_to_multiple_of": 2**self.settings.halvings if must_pad else None,
            "padding": self.facts["mean"],
        }
        return Standalone(standalone, parameters)


def _answer(logits: tf.Tensor) -> Tensors:
    return {"mask": tiles.likeliest(logits), "probabilities": tf.nn.softmax(logits)}

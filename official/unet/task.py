"""The U-Net's task, which gives each pixel a class. data.py describes its examples and facts."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.arithmetic import round_up
from official.datasets.formats import mask_pairs, mask_survey, pages
from official.datasets.source import Batch
from official.training.drawing import Drawing
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, model, overlays, scores, tiles
from .settings import UNetSettings

_NUM_SAMPLES = 3  # TensorBoard shows this many evaluation images.
_MAX_SAMPLE_SIDE = 512  # Of a larger one, it shows the top left corner.


class UNetTask(Task[UNetSettings]):
    """Trains on crops, and evaluates and predicts whole images in tiles.

    A batch has "image" [images, height, width, channels] and "mask" [images, height, width].
    """

    monitor = "dice"
    facts_type = mask_survey.Survey
    eval_micro_batch_size = 1  # Images are evaluated whole, each at its own size.
    input_suffixes = mask_pairs.SUFFIXES

    def __init__(self, settings: UNetSettings, data: Data) -> None:
        super().__init__(settings, data)
        self.class_names = data.facts["class_names"]
        equal_weights = [1.0] * len(self.class_names)
        self.weights = list(settings.class_weights or equal_weights)  # Of the classes, in the loss.
        self.tiler = tiles.Tiler(
            logits_of=self._logits_of_one_image, depth=settings.depth, tile_size=settings.tile_size
        )

    @classmethod
    def load_data(cls, settings: UNetSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
        return overlays.draw_example(example["image"], example["mask"], facts)

    def build_model(self) -> keras.Model:
        return model.build(
            channels=self.data.facts["channels"],
            classes=len(self.data.facts["class_names"]),
            depth=self.settings.depth,
            base_filters=self.settings.base_filters,
        )

    def logits(self, images: tf.Tensor) -> tf.Tensor:
        """Normalizes images and runs the network on them.

        Args:
            images: [images, height, width, channels] of any size, in stored pixel values.

        Returns:
            float32 [images, height, width, classes].
        """
        facts = self.data.facts
        normalized = (tf.cast(images, tf.float32) - facts["mean"]) / facts["std"]

        # The network halves the sides `depth` times, so they are padded to a multiple of 2**depth.
        multiple = 2**self.settings.depth
        height = tf.shape(images)[1]
        width = tf.shape(images)[2]
        extra_rows = round_up(height, multiple) - height
        extra_columns = round_up(width, multiple) - width
        padded = tf.pad(normalized, [[0, 0], [0, extra_rows], [0, extra_columns], [0, 0]])
        return self.model(padded)[:, :height, :width]

    def _logits_of_one_image(self, image: tf.Tensor) -> tf.Tensor:
        batch_of_one = image[None]
        return self.logits(batch_of_one)[0]

    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Scores crops in training, and one whole image in evaluation.

        Args:
            batch: "image" [images, height, width, channels] and "mask" [images, height, width].
            training: Whether these are training crops.
        """
        if training:
            sums = scores.tally(self.logits(batch["image"]), batch["mask"], self.weights)
        else:
            # An evaluation micro-batch is a single image.
            sums = self._tally_in_tiles(batch["image"][0], batch["mask"][0])
        return scores.outputs(sums)

    def _tally_in_tiles(self, image: tf.Tensor, mask: tf.Tensor) -> scores.Tally:
        """Scores one whole image, without ever holding all of its logits."""

        def tally_tile(logits: tf.Tensor, corner: tf.Tensor) -> scores.Tally:
            tile_mask = tiles.window(mask, corner, sides=tf.shape(logits)[:2])
            return scores.tally(logits[None], tile_mask[None], self.weights)

        spec = scores.Tally.spec(classes=len(self.weights))
        per_tile = self.tiler.map(tally_tile, image, spec)
        return tf.nest.map_structure(lambda sums: tf.reduce_sum(sums, axis=0), per_tile)

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        return scores.normalizers(batch["mask"], self.weights)

    def loss_weight(self, term: str) -> float:
        return self.settings.dice_weight if term == "dice" else 1.0

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        return scores.summarize(metrics, self.class_names)

    def pictures(self) -> Mapping[str, np.ndarray]:
        """A few images, each beside its true and its predicted classes."""
        pictures = {}
        for index, example in enumerate(self.data.samples(_NUM_SAMPLES)):
            image = example["image"][:_MAX_SAMPLE_SIDE, :_MAX_SAMPLE_SIDE].numpy()
            mask = example["mask"][:_MAX_SAMPLE_SIDE, :_MAX_SAMPLE_SIDE].numpy()
            panels = [
                overlays.plain_picture(image),
                overlays.overlay(image, mask),
                overlays.overlay(image, self.segment(image)),
            ]
            pictures[f"samples/{index}"] = np.hstack([np.asarray(panel) for panel in panels])
        return pictures

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        """Saves a mask and an overlay for each page of a file, and yields their paths."""
        facts = self.data.facts
        file_pages = pages.list_pages(str(file))
        for page in file_pages:
            stored = pages.read(page)
            image = pages.convert(
                stored, channels=facts["channels"], dtype=facts["dtype"], page=page
            )
            labels = self.segment(image)

            page_prefix = f"{page.number:04d}." if len(file_pages) > 1 else ""
            mask_path = save(overlays.mask_picture(labels), f"{page_prefix}mask.png")
            overlay_path = save(overlays.overlay(image, labels), f"{page_prefix}overlay.jpg")
            yield {
                "page": page.number,
                "mask": mask_path,
                "overlay": overlay_path,
                "summary": mask_path,
            }

    def segment(self, image: np.ndarray) -> np.ndarray:
        """Turns [height, width, channels] into uint8 labels [height, width], as an export does."""
        served = self.serve_graph(image[None])
        return served["mask"].numpy()[0]

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """The exported model's function.

        Args:
            images: [images, height, width, channels], with the dtype of the training images.

        Returns:
            "mask": each pixel's class, as uint8 [images, height, width].
        """
        mask_spec = tf.TensorSpec([None, None], tf.uint8)
        masks = tf.map_fn(
            self.tiler.labels, images, parallel_iterations=1, fn_output_signature=mask_spec
        )
        return {"mask": masks}

    def endpoints(self) -> Mapping[str, Endpoint]:
        facts = self.data.facts
        shape = [None, None, None, facts["channels"]]
        images_spec = tf.TensorSpec(shape, facts["dtype"], name="images")
        return {"serve": (self.serve, [images_spec])}

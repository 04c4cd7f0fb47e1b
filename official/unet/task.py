"""The U-Net's task, which gives each pixel a class. data.py describes its examples and facts."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.arithmetic import round_up
from official.datasets.formats import mask_pairs, mask_survey, pages
from official.datasets.source import Batch
from official.errors import UserError
from official.training import export, prediction
from official.training.drawing import Drawing
from official.training.export import Export
from official.training.prediction import Input, Stages
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, exports, model, overlays, scores, tiles, weights
from .settings import UNetSettings

ENCODER_RATE_FACTOR = 0.25  # A pretrained ResNet has less to learn than the decoder.
HEAD_RATE_FACTOR = 4  # Behind a ResNet, the head starts at zero.
_NUM_SAMPLES = 3  # TensorBoard shows this many evaluation images.
_MAX_SAMPLE_SIDE = 512  # Of a larger one, it shows the top left corner.
_PREDICTED_TOGETHER = 4  # Each may be huge, and twice as many are in memory.


class UNetTask(Task[UNetSettings]):
    """Trains on crops, and evaluates and predicts whole images in tiles.

    A batch has "image" [images, height, width, channels] and "mask" [images, height, width].
    """

    monitor = "dice"
    facts_type = mask_survey.Survey
    eval_micro_batch_size = 1  # Images are evaluated whole, each at its own size.
    input_suffixes = mask_pairs.SUFFIXES
    output_meanings = exports.OUTPUT_MEANINGS

    def __init__(self, settings: UNetSettings, data: Data) -> None:
        super().__init__(settings, data)
        self.class_names = data.facts["class_names"]
        self.colours = overlays.colours_of(data.facts)
        self.tiler = tiles.Tiler(
            logits_of=lambda image: self._served_logits(image[None])[0],
            depth=settings.halvings,
            tile_size=settings.tile_size,
            margin=model.resnet_reach(settings.resnet_size) if settings.resnet_size else None,
            image_size=settings.image_size,
        )

    @functools.cached_property
    def weights(self) -> list[float]:
        """Of the classes, in the loss."""
        return data.weights_of(self.settings, self.data.facts)

    @classmethod
    def load_data(cls, settings: UNetSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
        return overlays.draw_example(example["image"], example["mask"], facts)

    def build_model(self) -> keras.Model:
        settings = self.settings
        channels, classes = self.data.facts["channels"], len(self.data.facts["class_names"])
        if settings.resnet_size:
            network = model.build_on_resnet(channels, classes, settings.resnet_size)
        else:
            network = model.build(channels, classes, settings.depth, settings.base_filters)
        for layer in network.layers:
            if settings.freeze_backbone and model.is_in_encoder(layer.name):
                layer.trainable = False
        return network

    def rate_factor(self, variable: keras.Variable) -> float:
        has_pretrained_resnet = self.settings.pretrained and self.settings.resnet_size
        if has_pretrained_resnet and model.is_in_encoder(variable.path):
            return ENCODER_RATE_FACTOR
        if self.settings.resnet_size and variable.path.startswith("head/"):
            return HEAD_RATE_FACTOR
        return 1

    @classmethod
    def pretrained_facts(cls, settings: UNetSettings) -> Facts:
        source = weights.find(settings)
        if source.model == "resnet" or not source.run:
            raise UserError(
                f"{source.name} is only an encoder, and segments nothing before training."
            )
        return source.run.data.facts

    def load_pretrained(self) -> None:
        if self.settings.pretrained:
            weights.load(self.settings, self.model, self.data.facts)

    def logits(
        self, images: tf.Tensor, training: bool = False, with_mirror_image: bool = False
    ) -> tf.Tensor:
        """Normalizes images and runs the network on them.

        Args:
            images: [images, height, width, channels] of any size, in stored pixel values.
            training: Whether batch norm, if there is any, takes the statistics of these images.
            with_mirror_image: Averages the logits with those of the mirror images.

        Returns:
            float32 [images, height, width, classes].
        """
        facts = self.data.facts
        normalized = (tf.cast(images, tf.float32) - facts["mean"]) / facts["std"]

        # The sides are padded, so that the network can halve them evenly.
        multiple = 2**self.settings.halvings
        height = tf.shape(images)[1]
        width = tf.shape(images)[2]
        extra_rows = round_up(height, multiple) - height
        extra_columns = round_up(width, multiple) - width
        padded = tf.pad(normalized, [[0, 0], [0, extra_rows], [0, extra_columns], [0, 0]])
        logits = self.model(padded, training=training)
        if with_mirror_image:  # Mirrored after padding, a tile is pooled as the whole image is.
            mirrored = self.model(tf.reverse(padded, axis=[2]))
            logits = (logits + tf.reverse(mirrored, axis=[2])) / 2
        return logits[:, :height, :width]

    def _served_logits(self, images: tf.Tensor) -> tf.Tensor:
        if self.settings.tta_flip:
            return self.logits(images, with_mirror_image=True)
        return self.logits(images)

    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Scores crops in training, and one whole image in evaluation.

        Args:
            batch: "image" [images, height, width, channels] and "mask" [images, height, width].
            training: Whether these are training crops.
        """
        images, masks = batch["image"], batch["mask"]
        if not training:  # An evaluation micro-batch is a single image.
            sums = self._tally_in_tiles(images[0], masks[0])
        elif self.settings.resnet_size:  # Only this network has batch norm.
            sums = scores.tally(self.logits(images, training=True), masks, self.weights)
        else:
            sums = scores.tally(self.logits(images), masks, self.weights)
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
            corner = np.s_[:_MAX_SAMPLE_SIDE, :_MAX_SAMPLE_SIDE]
            whole = example["image"].numpy()
            image, mask = whole[corner], example["mask"].numpy()[corner]
            # Resized by itself, the corner would have another scale.
            labels = self.segment(whole if self.settings.image_size else image)[corner]
            panels = [
                overlays.plain_picture(image),
                overlays.overlay(image, mask, self.colours),
                overlays.overlay(image, labels, self.colours),
            ]
            pictures[f"samples/{index}"] = np.hstack([np.asarray(panel) for panel in panels])
        return pictures

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        """Saves a mask and an overlay for each page of a file, and a legend. Yields the paths."""
        file_pages = self._pages_of(file)
        for page in file_pages:
            image = self._read(page)
            prefix = f"{page.number:04d}." if len(file_pages) > 1 else ""
            pictures = self._save_pictures(image, self.segment(image), save, prefix)
            yield {"page": page.number, **pictures}

    def prediction_stages(self) -> Stages:
        spec = self._images_spec
        logits_at_once = tf.function(self._served_logits, input_signature=[spec], autograph=False)

        def read(image: Input) -> np.ndarray | None:
            if isinstance(image, np.ndarray):
                return self._read(image)
            first, *others = self._pages_of(image)
            return None if others else self._read(first)

        def run(images: np.ndarray) -> tf.Tensor:
            fit_one_tile = images[..., 0].size <= self.settings.tile_size**2
            if fit_one_tile and not self.settings.image_size:
                return tiles.likeliest(logits_at_once(images))
            return self.serve_graph(images)["mask"]

        def report(image: np.ndarray, labels: np.ndarray, save: SavePicture) -> dict[str, Any]:
            return {"page": 0, **self._save_pictures(image, labels, save)}

        return Stages(read, run, report, _PREDICTED_TOGETHER)

    def _pages_of(self, file: Path) -> list[pages.Page]:
        return pages.list_pages(str(file), self.data.facts.get("pixel_rule", "slices"))

    def _read(self, image: pages.Page | np.ndarray) -> np.ndarray:
        return prediction.read_as(image, self.data.facts["channels"], self.data.facts["dtype"])

    def _save_pictures(
        self, image: np.ndarray, labels: np.ndarray, save: SavePicture, prefix: str = ""
    ) -> dict[str, str]:
        mask_path = save(overlays.mask_picture(labels, self.colours), f"{prefix}mask.png")
        return {
            "mask": mask_path,
            "overlay": save(overlays.overlay(image, labels, self.colours), f"{prefix}overlay.jpg"),
            "legend": save(self._legend, "legend.png"),
            "summary": mask_path,
        }

    @functools.cached_property
    def _legend(self) -> Image.Image:
        return overlays.legend(self.class_names, self.colours)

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

    def _serve_as_png(self, rgb: tf.Tensor) -> dict[str, tf.Tensor]:
        """Masks of several sizes make no tensor, so each is a file's bytes."""
        image = rgb
        if self.data.facts["channels"] == 1:
            image = tf.cast(tf.reduce_mean(tf.cast(rgb, tf.float32), -1, keepdims=True), tf.uint8)
        return {"mask_bytes": tf.io.encode_png(self.tiler.labels(image)[..., None])}

    @property
    def _images_spec(self) -> tf.TensorSpec:
        facts = self.data.facts
        return tf.TensorSpec([None, None, None, facts["channels"]], facts["dtype"], name="images")

    def endpoints(self) -> Mapping[str, Endpoint]:
        return {"serve": (self.serve, [self._images_spec])}

    def bytes_endpoint(self) -> Endpoint | None:
        facts = self.data.facts
        takes_usual_images = facts["dtype"] == "uint8" and facts["channels"] in (1, 3)
        return export.for_encoded_images(self._serve_as_png) if takes_usual_images else None

    def fixed_size_export(self) -> Export:
        return exports.of_fixed_size(self._served_logits, self.settings, self.data.facts)

    def keras_export(self) -> Export:
        return exports.for_keras(self.model, self.logits, self.settings, self.data.facts)

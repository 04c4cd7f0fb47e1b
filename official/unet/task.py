"""Gives each pixel a class."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.datasets.source import Batch
from official.training import drawing
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import data, model, pairs, pictures, scores, tiles
from .settings import UNetSettings

_SAMPLES, _SAMPLE_SIDE = 3, 512


class UNetTask(Task[UNetSettings]):
    monitor = "dice"
    eval_micro_batch_size = 1  # Images are evaluated whole, each at its own size.
    input_suffixes = pairs.SUFFIXES

    def __init__(self, settings: UNetSettings, data: Data) -> None:
        super().__init__(settings, data)
        self.class_names = data.facts["class_names"]
        self.weights = list(settings.class_weights or [1.0] * len(self.class_names))
        self.tiler = tiles.Tiler(
            lambda x: self.logits(x[None])[0], settings.depth, settings.tile_size
        )

    @classmethod
    def load_data(cls, settings: UNetSettings, known: Facts | None) -> Data:
        return data.load(settings, known)

    def build_model(self) -> keras.Model:
        facts, settings = self.data.facts, self.settings
        return model.build(
            facts["channels"], len(facts["class_names"]), settings.depth, settings.base_filters
        )

    def logits(self, images: tf.Tensor) -> tf.Tensor:
        """Takes images of any size, with values as they are stored."""
        x = (tf.cast(images, tf.float32) - self.data.facts["mean"]) / self.data.facts["std"]
        sides = tf.shape(x)[1:3]
        more = -sides % 2**self.settings.depth
        x = tf.pad(x, [[0, 0], [0, more[0]], [0, more[1]], [0, 0]])
        return self.model(x)[:, : sides[0], : sides[1]]

    def forward(self, batch: Batch, training: bool) -> Outputs:
        if training:
            return scores.outputs(
                scores.tally(self.logits(batch["image"]), batch["mask"], self.weights)
            )

        def tally(logits: tf.Tensor, corner: tf.Tensor) -> scores.Tally:
            mask = tiles.window(batch["mask"][0], corner, tf.shape(logits))
            return scores.tally(logits[None], mask[None], self.weights)

        of_tiles = self.tiler.map(tally, batch["image"][0], scores.Tally.spec(len(self.weights)))
        return scores.outputs(scores.Tally(*(tf.reduce_sum(sums, 0) for sums in of_tiles)))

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
        shown = {}
        for index, example in enumerate(self.data.samples(_SAMPLES)):
            image, mask = (
                example[k][:_SAMPLE_SIDE, :_SAMPLE_SIDE].numpy() for k in ("image", "mask")
            )
            views = (np.full_like(mask, scores.IGNORED), mask, self.segment(image))
            shown[f"samples/{index}"] = np.hstack([np.asarray(_overlay(image, v)) for v in views])
        return shown

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        pages = pictures.pages(str(file))
        for page in pages:
            image = pictures.conform(pictures.read(page), self.data.facts, page)
            labels = self.segment(image)
            number = f"{page.number:04d}." if len(pages) > 1 else ""
            mask = save(_as_png(labels), f"{number}mask.png")
            overlay = save(_overlay(image, labels), f"{number}overlay.jpg")
            yield {"page": page.number, "mask": mask, "overlay": overlay, "summary": mask}

    def segment(self, image: np.ndarray) -> np.ndarray:
        return self.serve_graph(image[None])["mask"].numpy()[0]

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Segments [examples, height, width, channels], of the training data's type."""
        spec = tf.TensorSpec([None, None], tf.uint8)
        return {
            "mask": tf.map_fn(
                self.tiler.labels, images, parallel_iterations=1, fn_output_signature=spec
            )
        }

    def endpoints(self) -> Mapping[str, Endpoint]:
        shape, dtype = [None, None, None, self.data.facts["channels"]], self.data.facts["dtype"]
        return {"serve": (self.serve, [tf.TensorSpec(shape, dtype, "images")])}


def _as_png(labels: np.ndarray) -> Image.Image:
    """The pixels are class indices; the palette only makes them visible. Class 0 is black."""
    mask = Image.fromarray(labels)
    mask.putpalette(bytes(3) + drawing.PALETTE[:-1].tobytes())
    return mask


def _overlay(image: np.ndarray, labels: np.ndarray) -> Image.Image:
    shown = image[..., :3] if image.shape[-1] >= 3 else image[..., 0]
    if shown.dtype != np.uint8:  # Sixteen bits are seldom all used.
        shown = (shown // (int(shown.max()) // 256 + 1)).astype(np.uint8)
    picture = Image.fromarray(shown).convert("RGB")
    opacity = Image.fromarray(labels).point(lambda label: 0 if label == scores.IGNORED else 110)
    picture.paste(_as_png(labels).convert("RGB"), mask=opacity)
    return picture

"""The U-Net's task, which gives each pixel a class. data.py describes its examples and facts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.arithmetic import round_up
from official.datasets.formats import mask_survey
from official.errors import UserError
from official.training import Batch, Data, Drawing, ExampleReport, Facts, Outputs, Task

from . import data, metrics, model, overlays, tiles, weights
from .criterion import Criterion, PixelSums
from .metrics import summarize
from .serving import UNetServing
from .settings import UNetSettings

ENCODER_RATE_FACTOR = 0.25  # A pretrained ResNet has less to learn than the decoder.
HEAD_RATE_FACTOR = 4  # Behind a ResNet, the head starts at zero.
_NUM_SAMPLES = 3  # TensorBoard shows this many evaluation images.
_MAX_SAMPLE_SIDE = 512  # Of a larger one, it shows the top left corner.
_MOST_LOGITS = 2**23  # An image with more is scored in blocks, to bound the memory.
_LEAST_BLOCK_SIZE = 768


class UNetTask(Task[UNetSettings]):
    """Trains on crops, and evaluates and predicts whole images in tiles.

    A batch has "image" [images, height, width, channels] and "mask" [images, height, width].
    """

    monitor = "dice"
    facts_type = mask_survey.Survey
    eval_micro_batch_size = 1  # Images are evaluated whole, each at its own size.

    def __init__(self, settings: UNetSettings, data: Data) -> None:
        super().__init__(settings, data)
        self.class_names = data.facts["class_names"]
        self.colours = overlays.colours_of(data.facts)
        self.tiler = tiles.Tiler(
            logits_of=lambda image: self.evaluated_logits(image[None])[0],
            depth=settings.halvings,
            tile_size=settings.tile_size,
            margin=model.resnet_reach(settings.resnet_size) if settings.resnet_size else None,
            image_size=settings.image_size,
        )

    @functools.cached_property
    def criterion(self) -> Criterion:
        return Criterion(self.settings, data.weights_of(self.settings, self.data.facts))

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
        height, width = keras.ops.shape(images)[1:3]  # Those of crops are known while tracing.
        extra_rows = round_up(height, multiple) - height
        extra_columns = round_up(width, multiple) - width
        padded = tf.pad(normalized, [[0, 0], [0, extra_rows], [0, extra_columns], [0, 0]])
        padded = tf.ensure_shape(padded, [None, None, None, facts["channels"]])  # For LiteRT.
        logits = self.model(padded, training=training)
        if with_mirror_image:  # Mirrored after padding, a tile is pooled as the whole image is.
            mirrored = self.model(tf.reverse(padded, axis=[2]))
            logits = (logits + tf.reverse(mirrored, axis=[2])) / 2
        return logits[:, :height, :width]

    def evaluated_logits(self, images: tf.Tensor) -> tf.Tensor:
        """As `logits`, for evaluation and prediction."""
        return self.logits(images, with_mirror_image=self.settings.tta_flip)

    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Scores crops in training, and one whole image in evaluation. losses.py has the terms.

        Args:
            batch: "image" [images, height, width, channels] and "mask" [images, height, width].
            training: Whether these are training crops.
        """
        images, masks = batch["image"], batch["mask"]
        if training:
            sums = self.criterion.sum_over_pixels(self.logits(images, training=True), masks)
        else:  # An evaluation micro-batch is a single image.
            sums = self._sum_over_blocks(images[0], masks[0])
        outputs = self.criterion.outputs(sums)
        if training:
            return outputs
        return dataclasses.replace(outputs, records=metrics.records(sums.confusion))

    def _sum_over_blocks(self, image: tf.Tensor, mask: tf.Tensor) -> PixelSums:
        """Scores one whole image. What the loss is shown does not depend on --tile_size."""

        @tf.function(autograph=False)
        def score(logits: tf.Tensor, block_mask: tf.Tensor) -> PixelSums:
            return self.criterion.sum_over_pixels(logits[None], block_mask[None])

        any_logits = tf.TensorSpec([None, None, self.criterion.classes])
        graph = score.get_concrete_function(any_logits, tf.TensorSpec([None, None], tf.uint8))
        spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, graph.structured_outputs)

        def score_block(logits: tf.Tensor, corner: tf.Tensor) -> PixelSums:
            return graph(logits, tiles.window(mask, corner, sides=tf.shape(logits)[:2]))

        block_size = max(math.isqrt(_MOST_LOGITS // self.criterion.classes), _LEAST_BLOCK_SIZE)
        per_block = self.tiler.map(score_block, image, spec, block_size)
        return tf.nest.map_structure(lambda sums: tf.reduce_sum(sums, axis=0), per_block)

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        return self.criterion.normalizers(batch["mask"])

    def loss_weight(self, term: str) -> float:
        return self.criterion.terms[term].weight()

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        return summarize(metrics, self.class_names)

    def report_examples(self, records: Mapping[str, np.ndarray]) -> ExampleReport | None:
        if "correct" not in records:  # A subclass has a `forward` of its own.
            return None
        columns = metrics.by_image(records, self.class_names)
        dice = columns["dice"]

        def draw(index: int, example: Mapping[str, np.ndarray]) -> Drawing:
            image, mask = example["image"], example["mask"]
            labels = self._segment(image).numpy()
            drawing = overlays.draw_mistakes(image, mask, labels, self.data.facts)
            return dataclasses.replace(drawing, caption=f"Dice {dice[index]:.2f}, mistakes tinted")

        return ExampleReport(columns, wrongness=1 - dice, draw=draw)

    def pictures(self) -> Mapping[str, np.ndarray]:
        """A few images, each beside its true and its predicted classes."""
        pictures = {}
        for index, example in enumerate(self.data.samples(_NUM_SAMPLES)):
            corner = np.s_[:_MAX_SAMPLE_SIDE, :_MAX_SAMPLE_SIDE]
            whole = example["image"].numpy()
            image, mask = whole[corner], example["mask"].numpy()[corner]
            # Resized by itself, the corner would have another scale.
            labels = self._segment(whole if self.settings.image_size else image).numpy()[corner]
            panels = [
                overlays.plain_picture(image),
                overlays.overlay(image, mask, self.colours),
                overlays.overlay(image, labels, self.colours),
            ]
            pictures[f"samples/{index}"] = np.hstack([np.asarray(panel) for panel in panels])
        return pictures

    @functools.cached_property
    def _segment(self) -> Callable[[np.ndarray], tf.Tensor]:
        image = tf.TensorSpec([None, None, self.data.facts["channels"]], self.data.facts["dtype"])
        return tf.function(self.tiler.labels, input_signature=[image], autograph=False)

    def serving(self) -> UNetServing:
        return UNetServing(self)

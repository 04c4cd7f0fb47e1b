"""DETR's task: what it trains on, its loss and metrics, and how it predicts.

A batch has these keys. Each is padded to the largest image or the most objects in the batch.

    "image"          uint8 [images, height, width, 3], resized
    "image_shape"    int32 [images, 3]: each image's shape without padding
    "original_size"  int32 [images, 2]: its height and width before resizing
    "picture"        int64 [images]: its index in the annotations
    "count"          int32 [images]: its number of objects
    "labels"         int32 [images, objects]
    "boxes"          float32 [images, objects, 4]: centre x, centre y, width, height, as fractions
    "masks"          float32 [images, objects, height / 4, width / 4], only with --masks

With --masks, evaluation also has the keys of `mask_overlaps.annotations`.
"""

import functools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.arithmetic import round_up
from official.datasets.source import Batch
from official.errors import UserError
from official.training import export, prediction
from official.training.drawing import Drawing
from official.training.export import Export
from official.training.prediction import Stages
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import (
    average_precision,
    criterion,
    data,
    detections,
    exports,
    mask_head,
    mask_overlaps,
    masks,
    mirroring,
    model,
    transforms,
    weights,
)
from .settings import DetrSettings

log = logging.getLogger(__name__)

NEW_HEAD_RATE_FACTOR = 10  # In fine-tuning, the class and mask heads have the most to learn.

_BOX_AND_CLASS_TERMS = ("class", "l1", "giou")
_MASK_TERMS = ("mask_focal", "mask_dice")
_NUM_SAMPLE_PICTURES = 3
_PREDICTED_TOGETHER = 4  # Images, if they have one size.
_PADDING_AT_800 = 128  # At an --image_size of 800, sides may be padded to a multiple of this.


class DetrTask(Task[DetrSettings]):
    """Finds the objects in an image."""

    monitor = "ap"
    facts_type = data.StoredFacts
    output_meanings = exports.OUTPUT_MEANINGS
    eval_micro_batch_size = 1  # Padding would change no result, but would take time to compute.
    compiles_itself = True  # XLA cannot compile the matching, which SciPy does.

    @classmethod
    def load_data(cls, settings: DetrSettings, known: Facts | None) -> Data:
        pretrained_classes = None
        if settings.pretrained and not known:
            pretrained_classes = weights.classes_of(weights.find(settings))
        return data.load(settings, known, pretrained_classes)

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
        return detections.draw_example(example, facts)

    def build_model(self) -> keras.Model:
        settings = self.settings
        size = model.SIZES[settings.detr_size]
        head = mask_head.MaskHead(size) if settings.masks else None
        network = model.Detr(
            size,
            classes=len(self.data.facts["class_names"]),
            num_queries=settings.num_queries,
            dropout=settings.dropout,
            mask_head=head,
        )
        if settings.pretrained:
            for layer in network.backbone.layers:
                # As in the original, a pretrained stem and first stage are never trained.
                is_early_layer = layer.name.startswith(("stem", "layer1"))
                if is_early_layer or settings.freeze_backbone:
                    layer.trainable = False
        return network

    def forward(self, batch: Batch, training: bool) -> Outputs:
        # The first axis of the logits, boxes, matches and sums is the decoder's layers.
        predictions = self._run_model(batch, training)
        logits, boxes, features = predictions
        targets = criterion.Targets(batch["labels"], batch["boxes"], batch["count"])
        matches = criterion.match(logits, boxes, targets)
        sums = criterion.box_and_class_losses(logits, boxes, targets, matches)

        # The last layer gives the prediction, and the earlier ones give the auxiliary losses.
        losses = {}
        for term in _BOX_AND_CLASS_TERMS:  # Two loops, because logs list the terms in this order.
            losses[term] = sums[term][-1]  # [images]
        for term in _BOX_AND_CLASS_TERMS:
            losses[f"aux_{term}"] = sums[term][:-1]  # [earlier layers, images]

        cardinality_errors = criterion.cardinality_error(logits[-1], targets.counts)
        metrics = {"cardinality_error": tf.reduce_sum(cardinality_errors)}

        if self.settings.masks:
            mask_outputs = self.score_masks(features, matches[-1], batch)
            losses.update(mask_outputs.losses)
            metrics.update(mask_outputs.metrics)

        return Outputs(losses, metrics, self._records(batch, predictions, training))

    def _records(
        self, batch: Batch, predictions: model.Predictions, training: bool
    ) -> dict[str, tf.Tensor]:
        """AP is no sum over images, so `summarize` computes it from every image's detections."""
        records = self._decode(batch["image"], predictions, batch["original_size"], training)
        records["picture"] = batch["picture"]  # Which image of the ground truth each row is.
        if "true_masks" in batch:  # An evaluation micro-batch is a single image.
            predicted = masks.of_all_queries(self.model.mask_head, predictions.features)[0]
            height, width = tf.unstack(tf.shape(batch["masks"])[2:])  # Without a GPU's padding.
            ious, areas = mask_overlaps.measure(
                predicted[:, :height, :width], batch["true_masks"][0], batch["is_crowd"][0]
            )
            most_objects = max(len(picture.things) for picture in self.data.extras.pictures)
            ious = tf.pad(ious, [[0, 0], [0, most_objects - tf.shape(ious)[1]]])
            records |= {"mask_ious": ious[None], "mask_areas": areas[None]}
        return records

    def _decode(
        self,
        images: tf.Tensor,
        predictions: model.Predictions,
        original_sizes: tf.Tensor,
        training: bool,
    ) -> dict[str, tf.Tensor]:
        """Returns the detections of `detections.decode`. The images have no padding."""
        logits, boxes = predictions.logits[-1], predictions.boxes[-1]
        if self.settings.tta_flip and not training:
            mirrored = tf.reverse(tf.cast(images, tf.float32), axis=[2])
            mirror = self.model(mirrored, _sizes_of(images))
            logits, boxes = mirroring.merge(logits, boxes, mirror.logits[-1], mirror.boxes[-1])
        return detections.decode(logits, boxes, original_sizes)

    def _run_model(self, batch: Batch, training: bool) -> model.Predictions:
        pixels = tf.cast(batch["image"], tf.float32)
        sizes = batch["image_shape"][:, :2]
        use_xla = training and self.settings.enable_xla

        # cuDNN tunes, and XLA compiles, anew for each shape. More padding leaves few shapes, and
        # changes no prediction.
        if use_xla or tf.config.get_visible_devices("GPU"):
            multiple = self.settings.image_size * _PADDING_AT_800 // 800
            sides = tf.shape(pixels)[1:3]
            extra_rows, extra_columns = tf.unstack(round_up(sides, multiple) - sides)
            # `tf.image.pad_to_bounding_box` has assertions, for which a GPU would have to wait.
            pixels = tf.pad(pixels, [[0, 0], [0, extra_rows], [0, extra_columns], [0, 0]])

        def call_model(pixels: tf.Tensor, sizes: tf.Tensor) -> model.Predictions:
            return self.model(pixels, sizes, training=training, static_shapes=use_xla)

        if use_xla:
            return tf.function(call_model, jit_compile=True, autograph=False)(pixels, sizes)
        return call_model(pixels, sizes)

    def score_masks(self, features: model.Features, matches: tf.Tensor, batch: Batch) -> Outputs:
        """Returns `masks.score` for a batch with "masks"."""
        return masks.score(self.model.mask_head, features, matches, batch["masks"])

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        by_term = criterion.normalizers(batch["count"], self.settings.num_queries)
        terms = list(_BOX_AND_CLASS_TERMS)
        if self.settings.masks:
            terms += _MASK_TERMS
        normalizers = {term: by_term[term] for term in terms}
        # The auxiliary layers are summed and not averaged, so each counts as much as the last.
        for term in _BOX_AND_CLASS_TERMS:
            normalizers[f"aux_{term}"] = by_term[term]
        return normalizers

    def loss_weight(self, term: str) -> float:
        return criterion.WEIGHTS[term.removeprefix("aux_")]

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        summary: dict[str, Any] = {}
        if records:  # Only evaluation keeps them.
            ground_truth = self.data.extras
            summary = average_precision.summarize(
                ground_truth.pictures, ground_truth.labels, self.data.facts["class_names"], records
            )
        if self.settings.masks:
            num_masks = max(metrics["masks"], 1)
            summary["mask_iou"] = float(metrics["mask_iou"] / num_masks)
        summary["cardinality_error"] = float(metrics["cardinality_error"]) / examples
        return summary

    def rate_factor(self, variable: keras.Variable) -> float:
        if not self.settings.pretrained:
            return 1
        if variable.path.startswith(("detr/class_", "mask_head/")):
            return NEW_HEAD_RATE_FACTOR
        if variable.path.startswith("detr/"):  # The transformer and the box head.
            return 1
        return self.settings.backbone_rate_factor  # Its paths are like "stem/kernel".

    @classmethod
    def pretrained_facts(cls, settings: DetrSettings) -> Facts:
        facts = weights.classes_of(weights.find(settings))
        if facts is None:
            raise UserError(
                f"{settings.pretrained} is only a backbone, and detects nothing before training."
            )
        return facts

    def load_pretrained(self) -> None:
        if self.settings.pretrained:
            weights.load(self.settings, self.model, self.data.facts)
        elif self.settings.detr_size == "r50" and not self.settings.use_synthetic_data:
            log.warning(
                "DETR-R50 learns very little from random weights. Give --pretrained "
                "facebook/detr-resnet-50, or microsoft/resnet-50 for the paper's recipe."
            )

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Gives every query's detection, however low its score. This is the exported function.

        Args:
            images: uint8 [images, height, width, 3], of any size.

        Returns:
            "scores", "labels" and "category_ids": [images, queries].
            "boxes": [images, queries, 4], as left, top, width and height in pixels of `images`.
            "masks", only with --masks: probabilities as [images, queries, mask height, mask width].
        """
        resized = transforms.resize(images, self.settings.image_size)
        return self._serve_resized(resized, _sizes_of(images))

    def _serve_resized(
        self, images: tf.Tensor, original_sizes: tf.Tensor, in_parts: bool = True
    ) -> dict[str, tf.Tensor]:
        predictions = self.model(tf.cast(images, tf.float32), _sizes_of(images))
        outputs = self._decode(images, predictions, original_sizes, training=False)
        category_ids = tf.constant(self.data.facts["category_ids"], tf.int64)
        outputs["category_ids"] = tf.gather(category_ids, outputs["labels"])
        if self.settings.masks:
            head = self.model.mask_head
            outputs["masks"] = masks.of_all_queries(head, predictions.features, in_parts)
        return outputs

    def _serve_one(self, image: tf.Tensor) -> dict[str, tf.Tensor]:
        """Its outputs have one shape for all images, so masks are brought to a square."""
        outputs = {name: rows[0] for name, rows in self.serve(image[None]).items()}
        if self.settings.masks:
            side = self.settings.image_size // mask_head.STRIDE
            outputs["masks"] = tf.image.resize(outputs["masks"][..., None], [side, side])[..., 0]
        return outputs

    def detect(self, pixels: np.ndarray) -> list[dict[str, Any]]:
        """Finds the objects in one image.

        Args:
            pixels: uint8 [height, width, 3].

        Returns:
            The detections that reach --score_threshold, from `detections.as_coco_results`.
        """
        outputs = self.serve_graph(pixels[None])
        decoded = {name: values[0].numpy() for name, values in outputs.items()}
        return self._confident(pixels, decoded)

    def _confident(
        self, pixels: np.ndarray, decoded: Mapping[str, np.ndarray]
    ) -> list[dict[str, Any]]:
        return detections.as_coco_results(
            decoded,
            image_sides=pixels.shape[:2],
            facts=self.data.facts,
            threshold=self.settings.score_threshold,
        )

    def pictures(self) -> Mapping[str, np.ndarray]:
        drawings = {}
        for index, example in enumerate(self.data.samples(_NUM_SAMPLE_PICTURES)):
            pixels = example["image"].numpy()
            drawing = detections.draw(pixels, self.detect(pixels))
            drawings[f"samples/{index}"] = np.asarray(drawing)
        return drawings

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        pixels = prediction.read_rgb(file, self.data.facts)
        yield detections.report(pixels, self.detect(pixels), save)

    def prediction_stages(self) -> Stages:
        def report(pixels: np.ndarray, decoded: Any, save: SavePicture) -> dict[str, Any]:
            return detections.report(pixels, self._confident(pixels, decoded), save)

        read = functools.partial(prediction.read_rgb, facts=self.data.facts)
        return Stages(read, self.serve_graph, report, _PREDICTED_TOGETHER)

    def endpoints(self) -> Mapping[str, Endpoint]:
        signature = [tf.TensorSpec([None, None, None, 3], tf.uint8, name="images")]
        return {"serve": (self.serve, signature)}

    def bytes_endpoint(self) -> Endpoint:
        return export.for_encoded_images(self._serve_one)

    def fixed_size_export(self) -> Export:
        def detect(images: tf.Tensor) -> dict[str, tf.Tensor]:
            return self._serve_resized(images, _sizes_of(images), in_parts=False)

        return exports.of_fixed_size(detect, self.settings)

    def keras_export(self) -> Export:
        return exports.for_keras(self.model, self.settings)


def _sizes_of(images: tf.Tensor) -> tf.Tensor:
    """Returns the height and width of each image in a batch without padding, as [images, 2]."""
    shape = tf.shape(images)
    height_and_width = shape[1:3]
    return tf.repeat(height_and_width[None], repeats=shape[0], axis=0)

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

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.arithmetic import round_up
from official.errors import UserError
from official.training import Batch, Data, Drawing, ExampleReport, Facts, Outputs, Task

from . import (
    average_precision,
    criterion,
    data,
    detections,
    grids,
    mask_head,
    mask_overlaps,
    masks,
    mirroring,
    model,
    weights,
)
from .serving import DetrServing
from .settings import DetrSettings

log = logging.getLogger(__name__)

_BOX_AND_CLASS_TERMS = ("class", "l1", "giou")
_MASK_TERMS = ("mask_focal", "mask_dice")
_NUM_SAMPLE_PICTURES = 3
_PADDING_AT_800 = 128  # At an --image_size of 800, sides may be padded to a multiple of this.


class DetrTask(Task[DetrSettings]):
    """Finds the objects in an image."""

    monitor = "ap"
    facts_type = data.StoredFacts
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
        records = self.decode(batch["image"], predictions, batch["original_size"], training)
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

    def decode(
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
            mirror = self.model(mirrored, grids.sizes_of(images))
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

    def report_examples(self, records: Mapping[str, np.ndarray]) -> ExampleReport | None:
        if "picture" not in records:  # A subclass has a `forward` of its own.
            return None
        truth, facts, threshold = self.data.extras, self.data.facts, self.settings.score_threshold
        counts = average_precision.count_matches(
            truth.pictures, truth.labels, len(facts["class_names"]), records, threshold
        )
        missed, false = counts["missed"], counts["false_detections"]

        def draw(index: int, example: Mapping[str, np.ndarray]) -> Drawing:
            decoded = {name: records[name][index] for name in ("scores", "labels", "boxes")}
            sides = example["original_size"].tolist()
            found = detections.as_coco_results(decoded, sides, facts, threshold)
            caption = f"{missed[index]} missed, {false[index]} false; truth in white"
            drawing = detections.draw_over_truth(example, found, facts)
            return dataclasses.replace(drawing, caption=caption)

        return ExampleReport(counts, wrongness=missed + false, draw=draw)

    def rate_factor(self, variable: keras.Variable) -> float:
        if not self.settings.pretrained:
            return 1
        if variable.path.startswith(("detr/class_", "mask_head/")):
            return self.settings.head_rate_factor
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

    def pictures(self) -> Mapping[str, np.ndarray]:
        drawings = {}
        for index, example in enumerate(self.data.samples(_NUM_SAMPLE_PICTURES)):
            pixels = example["image"].numpy()
            drawing = detections.draw(pixels, self._serving.detect(pixels))
            drawings[f"samples/{index}"] = np.asarray(drawing)
        return drawings

    def serving(self) -> DetrServing:
        return DetrServing(self)

    @functools.cached_property
    def _serving(self) -> DetrServing:
        """It is kept, so that its graph is traced only once."""
        return self.serving()

"""Finds the objects in an image."""

import collections
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.datasets import images
from official.datasets.source import Batch
from official.errors import UserError
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

from . import average_precision, criterion, data, detections, mask_head, model, transforms, weights
from .settings import DetrSettings

log = logging.getLogger("official.detr")
NEW_HEAD_RATE_FACTOR = 10  # In fine-tuning, the class and mask heads have the most to learn.
_SAMPLES = 3


class DetrTask(Task[DetrSettings]):
    monitor = "ap"
    eval_micro_batch_size = 1  # Padding would change nothing, but would be computed.

    @classmethod
    def load_data(cls, settings: DetrSettings, known: Facts | None) -> Data:
        needs_theirs = settings.pretrained and not known
        return data.load(
            settings, known, weights.classes_of(weights.find(settings)) if needs_theirs else None
        )

    def build_model(self) -> keras.Model:
        settings, size = self.settings, model.SIZES[self.settings.detr_size]
        head = mask_head.MaskHead(size) if settings.masks else None
        network = model.Detr(
            size, len(self.data.facts["class_names"]), settings.num_queries, settings.dropout, head
        )
        for layer in network.backbone.layers if settings.pretrained else ():
            if settings.freeze_backbone or layer.name.startswith(("stem", "layer1")):
                layer.trainable = False
        return network

    def forward(self, batch: Batch, training: bool) -> Outputs:
        pixels, sizes = tf.cast(batch["image"], tf.float32), batch["image_shape"][:, :2]
        logits, boxes, features = self.model(pixels, sizes, training=training)
        targets = criterion.Targets(batch["labels"], batch["boxes"], batch["count"])
        matches = criterion.match(logits, boxes, targets)
        sums = criterion.box_and_class_losses(logits, boxes, targets, matches)
        # The earlier layers of the decoder give the auxiliary losses.
        losses = {term: of_layers[-1] for term, of_layers in sums.items()}
        losses |= {f"aux_{term}": of_layers[:-1] for term, of_layers in sums.items()}
        metrics = {
            "cardinality_error": tf.reduce_sum(
                criterion.cardinality_error(logits[-1], batch["count"])
            )
        }
        if self.settings.masks:
            of_masks = self.score_masks(features, matches[-1], batch)
            losses, metrics = losses | dict(of_masks.losses), metrics | dict(of_masks.metrics)
        found = detections.decode(logits[-1], boxes[-1], batch["original_size"])
        return Outputs(losses, metrics, records=found | {"picture": batch["picture"]})

    def score_masks(self, features: model.Features, matches: tf.Tensor, batch: Batch) -> Outputs:
        """Only matched queries have a true mask, so only theirs are computed."""
        pairs = tf.cast(tf.where(matches != criterion.UNMATCHED), tf.int32)
        # One pair is added and dropped: oneDNN gives an empty batch the wrong shape.
        logits = self.model.mask_head(features, tf.pad(pairs, [[0, 1], [0, 0]]))[:-1]
        true = tf.gather_nd(
            batch["masks"], tf.stack([pairs[:, 0], tf.gather_nd(matches, pairs)], 1)
        )
        valid = model.inside(logits, tf.gather(features.sizes, pairs[:, 0]), mask_head.STRIDE)[
            ..., 0
        ]
        ours, theirs = (logits > 0) & (valid > 0), true >= 0.5
        overlap, union = (
            tf.math.count_nonzero(m, [1, 2], dtype=tf.float32)
            for m in (ours & theirs, ours | theirs)
        )
        metrics = {
            "mask_iou": tf.reduce_sum(tf.math.divide_no_nan(overlap, union)),
            "masks": tf.shape(pairs)[0],
        }
        return Outputs(criterion.mask_losses(logits, true, valid), metrics)

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        parts = criterion.normalizers(batch["count"], self.settings.num_queries)
        of_boxes = {term: part for term, part in parts.items() if not term.startswith("mask")}
        return (parts if self.settings.masks else of_boxes) | {
            f"aux_{t}": part for t, part in of_boxes.items()
        }

    def loss_weight(self, term: str) -> float:
        return criterion.WEIGHTS[term.removeprefix("aux_")]

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        figures, truth = {}, self.data.extras
        if records:
            figures = average_precision.summarize(
                truth.pictures, truth.labels, self.data.facts["class_names"], records
            )
        if self.settings.masks:
            figures["mask_iou"] = float(metrics["mask_iou"] / max(metrics["masks"], 1))
        return figures | {"cardinality_error": float(metrics["cardinality_error"]) / examples}

    def rate_factor(self, variable: keras.Variable) -> float:
        if not self.settings.pretrained:
            return 1
        if variable.path.startswith(("detr/class_", "mask_head/")):
            return NEW_HEAD_RATE_FACTOR
        return 1 if variable.path.startswith("detr/") else self.settings.backbone_rate_factor

    @classmethod
    def pretrained_facts(cls, settings: DetrSettings) -> Facts:
        if (facts := weights.classes_of(weights.find(settings))) is None:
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
        """Gives every query's detection for uint8 [examples, height, width, 3] of any size."""
        count, pixels = tf.shape(images)[0], transforms.resize(images, self.settings.image_size)
        own_sizes, sizes = (tf.repeat(tf.shape(x)[None, 1:3], count, 0) for x in (images, pixels))
        logits, boxes, features = self.model(tf.cast(pixels, tf.float32), sizes)
        found = detections.decode(logits[-1], boxes[-1], own_sizes)
        found["category_ids"] = tf.gather(
            tf.constant(self.data.facts["category_ids"], tf.int64), found["labels"]
        )
        if self.settings.masks:
            masks = self.model.mask_head(
                features, tf.cast(tf.where(found["labels"] >= 0), tf.int32)
            )
            found["masks"] = tf.sigmoid(
                tf.reshape(masks, [count, -1, tf.shape(masks)[1], tf.shape(masks)[2]])
            )
        return found

    def detect(self, pixels: np.ndarray) -> list[dict[str, Any]]:
        found = {name: value[0].numpy() for name, value in self.serve_graph(pixels[None]).items()}
        return detections.listed(
            found, pixels.shape[:2], self.data.facts, self.settings.score_threshold
        )

    def pictures(self) -> Mapping[str, np.ndarray]:
        samples = (example["image"].numpy() for example in self.data.samples(_SAMPLES))
        return {
            f"samples/{i}": np.asarray(detections.draw(x, self.detect(x)))
            for i, x in enumerate(samples)
        }

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        pixels = images.read_rgb(file)
        found = self.detect(pixels)
        picture = save(detections.draw(pixels, found), "boxes.jpg")
        counts = collections.Counter(detection["label"] for detection in found)
        summary = ", ".join(f"{count} {label}" for label, count in counts.items()) or "nothing"
        yield {"detections": found, "picture": picture, "summary": summary}

    def endpoints(self) -> Mapping[str, Endpoint]:
        return {"serve": (self.serve, [tf.TensorSpec([None, None, None, 3], tf.uint8, "images")])}

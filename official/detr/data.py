"""Chooses the data, decides what the classes are, and makes the sources to train and evaluate."""

import dataclasses
import logging

import numpy as np
import tensorflow as tf

from official.datasets import Croppable, Example, Source, cropping
from official.datasets.formats import (
    AnnotatedImages,
    Annotations,
    DetectionSource,
    DetectionSplits,
    categories,
    detection_folders,
    pixel_range,
)
from official.errors import UserError
from official.training import Data, Facts, HoldOut

from . import generated, mask_overlaps, transforms, weights
from .settings import DetrSettings

log = logging.getLogger(__name__)

HELD_OUT = 0.2  # The fraction of the images to evaluate on, if a part must be held out.


@dataclasses.dataclass(frozen=True)
class StoredFacts:
    """What a run keeps of its data. The lists are in the order of the labels."""

    category_ids: list[int]  # Each class's id in the annotation files, and in predictions.
    class_names: list[str]
    pixel_range: tuple[float, float] | None = None  # Black and white, beyond 8 bits.

    def __post_init__(self) -> None:
        if not 0 < len(self.class_names) == len(self.category_ids):
            raise ValueError("class_names and category_ids must have an item for each class")
        if max(map(abs, self.category_ids)) > categories.MAX_ID:
            raise ValueError("category_ids must fit 64 bits")
        if not np.isfinite(self.pixel_range or ()).all():
            raise ValueError("pixel_range must be finite")


def load(settings: DetrSettings, known: Facts | None, pretrained: Facts | None = None) -> Data:
    """Opens the data that the settings name. The facts are the fields of `StoredFacts`.

    Args:
        settings: The run's settings.
        known: The facts of the run's existing weights, which the data must fit. None for a new run.
        pretrained: The facts of a pretrained DETR. They are kept if they cover the data's
            categories, so that its class head can be kept too.

    Returns:
        Sources whose examples are those of `transforms.prepare`. `extras` is the `DetectionSource`
        behind the evaluation examples, whose annotations are the ground truth for AP.
    """
    dataset = _open(settings)
    all_annotations = dataset.all_annotations()
    ids_by_name = categories.merge(all_annotations)
    facts = known or _choose_classes(ids_by_name, pretrained)
    if not facts["class_names"]:
        raise UserError(
            f"{dataset.description} has no annotated objects.", advice="Check the export."
        )

    description = dataset.description
    if black_and_white := _pixel_range(dataset, known):
        dataset = detection_folders.on_scale(dataset, black_and_white)
        facts = {**facts, "pixel_range": black_and_white}
        description += f", {pixel_range.describe(black_and_white)}"

    def make_source(split: AnnotatedImages, is_trained_on: bool) -> DetectionSource:
        annotations = split.annotations
        _check_object_counts(annotations, settings.num_queries, is_trained_on)
        labels = categories.labels_by_id(annotations, facts["class_names"])
        return DetectionSource(annotations.pictures, split.load_image, labels, masks=settings.masks)

    def prepare_for_training(image: Croppable, fields: Example, key: tf.Tensor) -> Example:
        augmentation_key = key if settings.augment else None
        return transforms.prepare({"image": image, **fields}, augmentation_key, settings)

    def for_evaluation(source: DetectionSource) -> Source:
        def prepare(image: Croppable, fields: Example, key: tf.Tensor) -> Example:
            example = transforms.prepare({"image": image, **fields}, key=None, settings=settings)
            if settings.masks:
                example |= mask_overlaps.annotations(source.pictures, fields["picture"])
            return example

        return cropping.map_image(source, prepare)

    train_source = eval_source = None
    if dataset.train is not None:
        train_source = make_source(dataset.train, is_trained_on=settings.mode == "train")
    if dataset.eval is not None:
        eval_source = make_source(dataset.eval, is_trained_on=False)

    num_boxes = sum(annotations.count_objects() for annotations in all_annotations)
    data = Data(
        train=cropping.map_image(train_source, prepare_for_training) if train_source else None,
        eval=None if eval_source is None else for_evaluation(eval_source),
        description=f"{description}, {num_boxes:,} boxes in {len(ids_by_name)} classes",
        facts=facts,
        extras=eval_source,
        account=dataset.account,
        eval_is_test=dataset.eval is not None and dataset.eval.annotations.is_test,
    )
    if train_source is None:
        return data
    # An image has objects of many classes, so the split is not stratified.
    rule = HoldOut(for_evaluation(train_source), HELD_OUT, extras=train_source)
    return data.split(rule, settings)


def _open(settings: DetrSettings) -> DetectionSplits:
    if settings.use_synthetic_data:
        return generated.noise(settings.image_size, max_objects=settings.num_queries)
    if settings.data_dir or settings.train_annotations or settings.eval_annotations:
        return detection_folders.open_splits(
            settings.data_dir,
            data_format=settings.data_format,
            train_annotations=settings.train_annotations,
            eval_annotations=settings.eval_annotations,
            eval_only=settings.mode == "eval",
            with_masks=settings.masks,
            skip_bad_files=settings.skip_bad_files,
            label_column=settings.label_column,
            clip_boxes=settings.clip_boxes,
        )
    return generated.digit_scenes(with_masks=settings.masks)


def _pixel_range(dataset: DetectionSplits, known: Facts | None) -> list[float] | None:
    if dataset.account is None:  # The images are generated.
        return None
    if known:  # Weights keep the scale that they were trained with.
        return known.get("pixel_range")
    splits = dataset.all_annotations()
    return pixel_range.measure([p.file_name for split in splits for p in split.pictures])


def _choose_classes(ids_by_name: dict[str, int], pretrained: Facts | None) -> Facts:
    """Keeps the pretrained classes if they include all of the data's. Else takes the data's."""
    if pretrained:
        pretrained_categories = set(
            zip(pretrained["class_names"], pretrained["category_ids"], strict=True)
        )
        if pretrained_categories.issuperset(ids_by_name.items()):
            return {name: pretrained[name] for name in weights.CLASS_FACTS}
    return {"category_ids": list(ids_by_name.values()), "class_names": list(ids_by_name)}


def _check_object_counts(annotations: Annotations, num_queries: int, is_trained_on: bool) -> None:
    """Refuses a training image with more objects than queries, and warns of any other."""
    counts = np.array([len(picture.single_objects()) for picture in annotations.pictures], int)
    if not (counts > num_queries).any():
        return
    message = (
        f"{annotations.pictures[counts.argmax()].file_name} has {counts.max()} boxes, but the "
        f"model finds at most {num_queries} ({np.sum(counts > num_queries):,} such in all). "
        "Raise --num_queries, or cut the images up."
    )
    if is_trained_on:
        raise UserError(message)
    log.warning(message)

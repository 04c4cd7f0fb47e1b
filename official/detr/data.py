"""Finds annotated images, decides what the classes are, and makes the sources."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from official.datasets import folders, images, scenes, splits
from official.datasets.source import Example, Source, digest, on_host
from official.errors import UserError
from official.training.task import Data, Facts

from . import coco, locate, transforms
from .coco import Annotations, Picture, Thing
from .settings import DetrSettings

log = logging.getLogger("official.detr")
HELD_OUT = 0.2
Pixels = Callable[[tf.Tensor], tf.Tensor]  # From the index of a picture to uint8 RGB.


class Detections(Source):
    """Pictures with their objects, crowds left out. `labels` gives each category's class."""

    def __init__(
        self, pictures: Sequence[Picture], pixels: Pixels, labels: Mapping[int, int], masks: bool
    ) -> None:
        self.pictures, self.labels, self._pixels, self._masks = pictures, labels, pixels, masks
        things = [self._things(index) for index in range(len(pictures))]
        boxes = np.array([t.box for own in things for t in own], np.float32).reshape(-1, 4)
        arrays = [
            np.cumsum([0, *map(len, things)]),
            np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
            np.array([labels[t.category] for own in things for t in own], np.int32),
            np.array([picture.size or (0, 0) for picture in pictures], np.int32).reshape(-1, 2),
        ]
        self._fingerprint = digest(arrays)
        self._starts, self._boxes, self._labels, self._sizes = map(on_host, arrays)

    def __len__(self) -> int:
        return len(self.pictures)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        image, own = self._pixels(index), slice(self._starts[index], self._starts[index + 1])
        same_size = tf.reduce_all(tf.shape(image)[:2] == self._sizes[index])
        with tf.control_dependencies([tf.Assert(same_size, ["its size is not the annotated one"])]):
            example = {
                "image": tf.identity(image),
                "boxes": self._boxes[own],
                "labels": self._labels[own],
            }
        if self._masks:
            drawn = tf.numpy_function(self._draw, [index], tf.uint8, stateful=False)
            example["masks"] = tf.ensure_shape(drawn, [None] * 3)
        return example | {"picture": index}

    def fingerprint(self) -> str:
        return self._fingerprint

    def name(self, index: int) -> str:
        return self.pictures[index].file_name

    def _things(self, index: int) -> list[Thing]:
        return [thing for thing in self.pictures[index].things if not thing.is_crowd]

    def _draw(self, index: int) -> np.ndarray:
        height, width = self.pictures[index].size or (0, 0)
        masks = [thing.mask(height, width) for thing in self._things(index)]
        return np.array(masks, np.uint8).reshape(len(masks), height, width)


def load(settings: DetrSettings, known: Facts | None, pretrained: Facts | None = None) -> Data:
    """`pretrained` are the classes of the first weights, which are kept if they cover the data."""
    description, found = _find(settings)
    categories = _categories([annotations for annotations, _ in found.values()])
    facts: Facts = {"category_ids": list(categories.values()), "class_names": list(categories)}
    if pretrained and categories.items() <= set(
        zip(pretrained["class_names"], pretrained["category_ids"], strict=True)
    ):
        facts = pretrained
    facts = known or facts
    if not facts["class_names"]:
        raise UserError(f"{description} has no annotated objects. Check the export.")
    sources = {}
    for use, (annotations, pixels) in found.items():
        _check_counts(annotations, settings, trains=use == "train" and settings.mode == "train")
        labels = _labels(annotations, facts["class_names"])
        sources[use] = Detections(annotations.pictures, pixels, labels, settings.masks)
    boxes = sum(len(p.things) for annotations, _ in found.values() for p in annotations.pictures)
    description += f", {boxes:,} boxes in {len(categories)} classes"
    train, truth = sources.get("train"), sources["eval" if "eval" in sources else "train"]

    def for_training(example: Example, key: tf.Tensor) -> Example:
        return transforms.prepare(example, key if settings.augment else None, settings)

    held = truth.map(lambda example, _: transforms.prepare(example, None, settings))
    data = Data(train.map(for_training) if train else None, held, description, facts, extras=truth)
    if "eval" in sources:
        return data
    return data.hold_out(*splits.at_random(np.zeros(len(truth), int), HELD_OUT))


def _find(settings: DetrSettings) -> tuple[str, dict[str, tuple[Annotations, Pixels]]]:
    if settings.use_synthetic_data:
        return "synthetic noise", {"train": _noise(settings, 1280), "eval": _noise(settings, 2)}
    named = {"train": settings.train_annotations, "eval": settings.eval_annotations}
    files = {
        use: folders.existing(path, f"--{use}_annotations") for use, path in named.items() if path
    }
    if not (files or settings.data_dir):
        return scenes.DESCRIPTION, {
            "train": _scenes("train", 16_000, settings),
            "eval": _scenes("eval", 500, settings),
        }
    root = folders.existing(settings.data_dir or next(iter(files.values())))
    if settings.data_dir and not (settings.mode == "eval" and "eval" in files):
        files = locate.annotation_files(root, files)
    if root.is_file():
        root = root.parents[1] if root.parent.name == "annotations" else root.parent
    if settings.mode == "eval" and "eval" in files:
        files = {"eval": files["eval"]}
    index = locate.ImageIndex(root)
    return str(root), {use: _open(path, index, settings) for use, path in files.items()}


def _open(
    path: Path, index: locate.ImageIndex, settings: DetrSettings
) -> tuple[Annotations, Pixels]:
    annotations = coco.read(path, settings.masks)
    for picture in annotations.pictures:
        found = index.find(picture.file_name, path)
        try:
            if found is None:
                raise UserError(
                    f"{path} names {picture.file_name}, which is not in the data folder."
                )
            picture.file_name = found
            _measure(picture, path)
        except UserError:
            if not settings.skip_bad_files:
                raise
            picture.file_name = (
                found or f"{path}/{picture.file_name.replace('/', '|')}"
            )  # No such file.
    coco.clean_boxes(annotations)
    paths = on_host(
        [picture.file_name.encode(errors="surrogateescape") for picture in annotations.pictures],
        tf.string,
    )
    return annotations, lambda i: images.load_rgb(tf.gather(paths, i))


def _measure(picture: Picture, annotations: Path) -> None:
    with images.opened(picture.file_name) as image:
        size = images.upright_size(image)
    if picture.size not in (None, size):
        raise UserError(
            f"{picture.file_name} shows as {size[1]} x {size[0]}, but {annotations} has it as "
            f"{picture.size[1]} x {picture.size[0]}, so its boxes would miss. It was turned or "
            "resized after it was annotated."
        )
    picture.size = size


def _categories(files: Sequence[Annotations]) -> dict[str, int]:
    """From name to id, in the order of the ids. Splits may number their categories differently."""
    ids: dict[str, int] = {}
    for annotations in files:
        ids = {name: id for id, name in _distinct_names(annotations).items()} | ids
    return dict(sorted(ids.items(), key=lambda item: item[::-1]))


def _distinct_names(annotations: Annotations) -> dict[int, str]:
    uses = collections.Counter(annotations.categories.values())
    return {
        i: f"{name} ({i})" if uses[name] > 1 else name for i, name in annotations.categories.items()
    }


def _labels(annotations: Annotations, class_names: Sequence[str]) -> dict[int, int]:
    numbers = {name: label for label, name in enumerate(class_names)}
    names = _distinct_names(annotations)
    if strangers := [name for name in names.values() if name not in numbers]:
        raise UserError(
            f"{annotations.origin} has the category {strangers[0]!r}, which these weights do not "
            "know. Train a new run on it, from them with --pretrained."
        )
    return {category: numbers[name] for category, name in names.items()}


def _check_counts(annotations: Annotations, settings: DetrSettings, trains: bool) -> None:
    for picture in annotations.pictures:
        things = [thing for thing in picture.things if not thing.is_crowd]
        if len(things) > settings.num_queries:
            message = (
                f"{picture.file_name} has {len(things)} boxes, but the model finds at most "
                f"{settings.num_queries}. Raise --num_queries, or cut the image up."
            )
            if trains:
                raise UserError(message)
            log.warning(message)
        if settings.masks and (
            bare := [thing.id for thing in things if thing.segmentation is None]
        ):
            raise UserError(
                f"Annotation {bare[0]} in {annotations.origin} has no segmentation. Drop --masks."
            )


def _scenes(split: str, count: int, settings: DetrSettings) -> tuple[Annotations, Pixels]:
    made, pictures = scenes.compose(split, count), []
    for index, (labels, boxes) in enumerate(
        zip(made.labels.tolist(), made.boxes.tolist(), strict=True)
    ):
        things = [Thing(i, label, boxes[i]) for i, label in enumerate(labels) if label >= 0]
        if settings.masks:
            things = [
                dataclasses.replace(t, segmentation=made.instances[index] == i + 1)
                for i, t in enumerate(things)
            ]
        pictures.append(Picture(f"Scene {index}", (scenes.SIDE, scenes.SIDE), things))
    grey = on_host(made.images)
    annotations = Annotations(
        scenes.DESCRIPTION, pictures, {digit: str(digit) for digit in range(10)}
    )
    return annotations, lambda i: tf.image.grayscale_to_rgb(tf.gather(grey, i))


def _noise(settings: DetrSettings, count: int) -> tuple[Annotations, Pixels]:
    """Seven objects an image, as in COCO."""
    side, step = settings.image_size, settings.image_size / 8
    things = [
        Thing(
            i,
            i,
            (i * step, 0, step, side),
            segmentation=[[i * step, 0, (i + 1) * step, 0, i * step, side]],
        )
        for i in range(min(7, settings.num_queries))
    ]
    image = on_host(np.random.RandomState(0).randint(0, 256, (side, side * 4 // 3, 3), np.uint8))
    pictures = [Picture("Noise", (side, side * 4 // 3), things)] * count
    return Annotations("Noise", pictures, {i: str(i) for i in range(len(things))}), lambda _: image

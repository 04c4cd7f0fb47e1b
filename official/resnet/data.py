"""Finds the images, numbers their classes, and brings each to the size that the model sees."""

import math
import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official.datasets import digits, folders, resampling, splits
from official.datasets.formats import class_splits, idx, labelled_images
from official.datasets.source import Example, Source, on_host
from official.errors import UserError
from official.training.task import Data, Facts

from .settings import IMAGENET_SIZES, ResNetSettings

HELD_OUT = 0.1
CENTRE = 0.875  # After training on resized crops, evaluation takes this much of the shorter side.


def load(settings: ResNetSettings, known: Facts | None) -> Data:
    description, found = _find(settings)
    own_names = list(next(iter(found.values())).names.values())
    names = known["class_names"] if known else own_names
    if settings.mode == "train" and len(names) < 2:
        raise UserError(f"{description} has only the class {names[0]}. Give it two or more.")
    if len(own_names) == len(names) == 1000 and _are_imagenet_ids(own_names):
        names = own_names  # The files have ids where the model has words, in the same order.
    sources = {use: _numbered(split, names, description) for use, split in found.items()}

    def for_training(example: Example, key: tf.Tensor) -> Example:
        if settings.augmentation != "resized_crop":
            return for_evaluation(example, key)
        return example | {"image": resized_crop(example["image"], key, settings)}

    def for_evaluation(example: Example, key: tf.Tensor) -> Example:
        return example | {"image": prepare(example["image"], settings)}

    data = Data(
        sources["train"].map(for_training) if "train" in sources else None,
        sources["eval" if "eval" in sources else "train"].map(for_evaluation),
        f"{description}, {len(own_names)} classes",
        known or {"class_names": names},
    )
    return (
        data
        if "eval" in sources
        else data.hold_out(*splits.at_random(found["train"].labels, HELD_OUT))
    )


def prepare(pixels: tf.Tensor, settings: ResNetSettings) -> tf.Tensor:
    """Resizes a uint8 image, or a batch of them, by its shorter side and takes the centre."""
    size = settings.image_size
    shorter = int(size / CENTRE) if settings.augmentation == "resized_crop" else size
    if pixels.shape[-3:-1].as_list() == [shorter, size] == [size, size]:
        return _as_rgb(pixels, size)
    sides = tf.shape(pixels)[-3:-1]

    def resize_and_crop() -> tf.Tensor:
        resized = sides * shorter // tf.reduce_min(sides)
        top, left = tf.unstack((resized - size) // 2)
        return resampling.resize(pixels, resized, "bicubic")[
            ..., top : top + size, left : left + size, :
        ]

    fits = tf.reduce_all(sides == size) & (shorter == size)
    return _as_rgb(tf.cond(fits, lambda: pixels, resize_and_crop), size)


def resized_crop(image: tf.Tensor, key: tf.Tensor, settings: ResNetSettings) -> tf.Tensor:
    """Takes the first of ten random rectangles that fits, or else the whole image."""
    area, aspect, top, left = tf.unstack(tf.random.stateless_uniform([4, 10], key))
    sides = tf.cast(tf.shape(image)[:2], tf.float32)
    area = tf.reduce_prod(sides) * (1 - area * (1 - settings.min_crop_area))
    aspect = tf.exp((2 * aspect - 1) * math.log(4 / 3))
    tries = tf.maximum(tf.round(tf.sqrt(tf.stack([area / aspect, area * aspect], 1))), 1)
    tries = tf.concat([tries, [sides]], 0)
    chosen = tries[tf.where(tf.reduce_all(tries <= sides, 1))[0, 0]]
    corner = tf.cast(tf.stack([top[0], left[0]]) * (sides - chosen + 1), tf.int32)
    crop = tf.image.crop_to_bounding_box(
        image, *tf.unstack(corner), *tf.unstack(tf.cast(chosen, tf.int32))
    )
    resized = tf.image.resize(crop, [settings.image_size] * 2, antialias=True)
    return _as_rgb(tf.saturate_cast(resized + 0.5, tf.uint8), settings.image_size)


def _as_rgb(pixels: tf.Tensor, size: int) -> tf.Tensor:
    if pixels.shape[-1] != 3:
        pixels = tf.broadcast_to(pixels, tf.concat([tf.shape(pixels)[:-1], [3]], 0))
    return tf.ensure_shape(pixels, [*pixels.shape[:-3], size, size, 3])


def _find(settings: ResNetSettings) -> tuple[str, class_splits.Splits]:
    if settings.data_dir:
        kind, found = labelled_images.recognise(folders.existing(settings.data_dir))
        return f"{settings.data_dir} ({kind})", found
    if not settings.use_synthetic_data:
        return digits.DESCRIPTION, class_splits.from_arrays(digits.read_splits())
    classes, side = 1000 if settings.resnet_size in IMAGENET_SIZES else 10, settings.image_size
    pixels = np.random.RandomState(0).randint(0, 256, (256, side, side, 3), np.uint8)
    noise = idx.Labelled(pixels, np.arange(256, dtype=np.int32) % classes)
    [split] = class_splits.from_arrays({"": noise}, [str(i) for i in range(classes)]).values()
    uses = {"train": np.arange(12_800) % 256, "eval": np.arange(32)}
    return "synthetic noise", {
        use: class_splits.Split(split.source.select(ids), split.labels[ids], split.names)
        for use, ids in uses.items()
    }


def _numbered(split: class_splits.Split, names: Sequence[str], where: str) -> Source:
    """Gives each example the number that its class has in `names`."""
    if list(split.names.items()) == list(enumerate(names)):
        return split.source
    number = {name: index for index, name in enumerate(names)}
    table = np.zeros(max(split.names) + 1, np.int32)
    for label in np.unique(split.labels):
        if split.names[label] not in number:
            raise UserError(
                f"{where} has the class {split.names[label]!r}, which is not among the "
                f"{len(names)} that the model learns ({', '.join(names[:3])}, ...). "
                "Rename or remove it."
            )
        table[label] = number[split.names[label]]
    numbers = on_host(table)
    return split.source.map(
        lambda example, _: example | {"label": tf.gather(numbers, example["label"])}
    )


def _are_imagenet_ids(names: Sequence[str]) -> bool:
    numbers = [[str(first + i) for i in range(len(names))] for first in (0, 1)]
    return list(names) in numbers or all(re.fullmatch(r"n\d{8}", name) for name in names)

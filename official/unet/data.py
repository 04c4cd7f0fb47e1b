"""Finds images and masks, learns their classes and brightness, and makes the sources."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from official.datasets import folders, scenes
from official.datasets.source import ArraySource, Example, Source, digest
from official.errors import UserError
from official.training.task import Data, Facts

from . import augment, masks, pairs, pictures
from .pictures import Page
from .settings import UNetSettings

log = logging.getLogger("official.unet")
HELD_OUT = 0.2  # The last ones, since neighbouring slices and frames are nearly the same picture.
_SAMPLES_OF_BRIGHTNESS = 32
_BYTES_KEPT = 256 * 2**20  # Decoding a whole image for one crop is costly, so small sets are kept.

Item = tuple[Page, Page]  # An image and its mask.


def load(settings: UNetSettings, known: Facts | None) -> Data:
    data = _find(settings, known)
    if known and any(known[k] != data.facts[k] for k in ("class_names", "channels", "dtype")):
        raise UserError(
            f"The run was made for other data than {data.description}. Give --data_dir."
        )
    facts, classes = known or data.facts, len(data.facts["class_names"])
    if len(settings.class_weights) not in (0, classes):
        raise UserError(f"--class_weights needs a weight for each of the {classes} classes.")
    train = data.train and data.train.map(
        lambda example, key: augment.crop(example, key, settings, facts["mean"])
    )
    description = f"{data.description}, {classes} classes"
    return dataclasses.replace(data, train=train, description=description, facts=facts)


class PairedFiles(Source):
    """Whole images as they are stored, and masks as classes."""

    def __init__(self, items: Sequence[Item], facts: Facts, root: Path) -> None:
        self._items, self._facts, self._root = items, facts, root
        self._coding = masks.Coding(**facts["coding"])
        self._kept: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._room = _BYTES_KEPT

    def __len__(self) -> int:
        return len(self._items)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        types = [tf.as_dtype(self._facts["dtype"]), tf.uint8]
        image, mask = tf.numpy_function(self._read, [index], types, stateful=False)
        return {
            "image": tf.ensure_shape(image, [None, None, self._facts["channels"]]),
            "mask": tf.ensure_shape(mask, [None, None]),
        }

    def fingerprint(self) -> str:
        names = (os.path.relpath(str(image), self._root) for image, _ in self._items)
        return digest(map(folders.plain, names))

    def name(self, index: int) -> str:
        return str(self._items[index][0])

    def _read(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if (index := int(index)) in self._kept:
            return self._kept[index]
        image, mask = self._items[index]
        pixels = pictures.conform(pictures.read(image), self._facts, image)
        labels = self._coding.decode(masks.read(mask), mask)
        _check_sizes((image, mask), pixels.shape[:2], labels.shape)
        if (size := pixels.nbytes + labels.nbytes) <= self._room:
            self._kept[index], self._room = (pixels, labels), self._room - size
        return pixels, labels


def _find(settings: UNetSettings, known: Facts | None) -> Data:
    if not settings.data_dir:
        return _made_up(settings)
    root = folders.existing(str(settings.data_dir))
    found = {
        use: [item for pair in listed for item in _pages_of(pair, settings)]
        for use, listed in pairs.find(root).items()
    }
    facts = known or _survey(found, root, settings)
    sources = {use: PairedFiles(items, facts, root) for use, items in found.items()}
    data = Data(sources.get("train"), sources.get("eval", sources.get("train")), str(root), facts)
    if "eval" in sources:
        return data
    count = len(found["train"])
    held = min(max(round(HELD_OUT * count), 1), count - 1)
    return data.hold_out(np.arange(count - held, count), f"the last {held} by name")


def _pages_of(pair: pairs.Pair, settings: UNetSettings) -> list[Item]:
    try:
        image, mask = map(pictures.pages, pair)
    except UserError:
        if not settings.skip_bad_files:
            raise
        return [(Page(pair[0]), Page(pair[1]))]  # It fails again later, and is counted then.
    if len(image) != len(mask):
        raise UserError(f"{pair[0]} has {len(image)} pages, but {pair[1]} has {len(mask)}.")
    return list(zip(image, mask, strict=True))


def _survey(found: dict[str, list[Item]], root: Path, settings: UNetSettings) -> Facts:
    """Reads every pair once, so that a fault shows now and not hours into the run."""

    def inspect(item: Item, measure: bool) -> tuple[masks.Mask, np.ndarray] | None:
        try:
            pixels, mask = pictures.read(item[0]), masks.read(item[1])
            _check_sizes(item, pixels.shape[:2], mask.values.shape)
        except UserError:
            if settings.skip_bad_files:
                return None
            raise
        stride = max(1, max(pixels.shape[:2]) // 256)
        sample = pixels[::stride, ::stride] if measure else pixels[:1, :1]
        return dataclasses.replace(mask, values=np.unique(mask.values)), sample.copy()

    items = [*found.get("train", []), *found.get("eval", [])]
    measured = set(found.get("train", items)[:: -(-len(items) // _SAMPLES_OF_BRIGHTNESS)])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(inspect, items, (item in measured for item in items))
        good = {item: result for item, result in zip(items, results, strict=True) if result}
    if not good:
        raise UserError(
            f"No image in {root} can be read with its mask. Drop --skip_bad_files to see why."
        )
    values = {mask: result[0] for (_, mask), result in good.items()}
    coding, names = masks.infer(values, root, settings)
    for page, mask in values.items() if not settings.skip_bad_files else ():
        coding.decode(mask, page)
    if any(coding.ignored in mask.values for mask in values.values()):
        log.warning(
            f"Pixels of value {masks.show(coding.ignored or 0)} are ignored (--ignore_label)."
        )
    form = {
        "channels": max(sample.shape[-1] for _, sample in good.values()),
        "dtype": np.result_type(*{sample.dtype for _, sample in good.values()}).name,
    }
    samples = {item: pictures.conform(good[item][1], form, item[0]) for item in good}
    brightness = _brightness(
        samples[item] for item in good if item in measured or not measured & good.keys()
    )
    return {"class_names": names, "coding": dataclasses.asdict(coding), **form, **brightness}


def _brightness(images: Iterable[np.ndarray]) -> Facts:
    pixels = np.concatenate([image.reshape(-1, image.shape[-1]) for image in images])
    return {
        "mean": pixels.mean(0).round(2).tolist(),
        "std": np.maximum(pixels.std(0), 0.01).round(2).tolist(),
    }


def _check_sizes(item: Item, image: Sequence[int], mask: Sequence[int]) -> None:
    if tuple(image) != tuple(mask):
        raise UserError(
            f"{item[0]} is {image[1]} x {image[0]}, but its mask {item[1]} is "
            f"{mask[1]} x {mask[0]}. Give them one size."
        )


def _made_up(settings: UNetSettings) -> Data:
    """The embedded scenes, or synthetic noise."""
    if settings.use_synthetic_data:
        shape, random = (32, settings.crop_size, settings.crop_size), np.random.RandomState(0)
        images = random.randint(0, 256, (*shape, 3), np.uint8)
        noise = ArraySource(image=images, mask=random.randint(0, 2, shape, np.uint8))
        train, held = noise.select(np.arange(12_800) % 32), noise.select(np.arange(4))
        description, names = "synthetic noise", ["0", "1"]
    else:
        (images, train), (_, held) = _scenes("train", 2000), _scenes("eval", 200)
        description, names = scenes.DESCRIPTION, ["background", *map(str, range(10))]
    facts = {
        "class_names": names,
        "coding": dataclasses.asdict(masks.Coding(list(range(len(names))), None)),
        "channels": images.shape[-1],
        "dtype": "uint8",
    }
    return Data(train, held, description, facts | _brightness(images[:_SAMPLES_OF_BRIGHTNESS]))


def _scenes(split: str, count: int) -> tuple[np.ndarray, Source]:
    made = scenes.compose(split, count)
    classes = np.pad(made.labels + 1, [(0, 0), (1, 0)]).astype(np.uint8)
    labels = classes[np.arange(count)[:, None, None], made.instances]
    return made.images, ArraySource(image=made.images, mask=labels)

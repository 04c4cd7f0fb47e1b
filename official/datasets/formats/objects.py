"""Images with annotated objects: the records that a reader of any detection format returns."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from pycocotools import mask as rle

from official.datasets.cropping import Croppable
from official.datasets.listing import Account
from official.errors import UserError

__all__ = [
    "AnnotatedImages",
    "Annotations",
    "Box",
    "DetectionSplits",
    "ImageLoader",
    "Picture",
    "Thing",
    "check_segmentations",
    "clean_boxes",
]

log = logging.getLogger(__name__)

# The x and y of the top left corner, the width and the height, in pixels.
Box = tuple[float, float, float, float]
# From the index of a picture to uint8 [height, width, 3], or to its undecoded file, in `tf.data`.
ImageLoader = Callable[[tf.Tensor], tf.Tensor | Croppable]

_MAX_IDS_IN_WARNING = 20
_MAX_OUTLINE = 4_000_000  # In pixels. To draw a polygon, pycocotools takes 80 bytes for each.


@dataclasses.dataclass(frozen=True, slots=True)
class Thing:
    """One annotated object. COCO calls countable objects "things", and sky or grass "stuff"."""

    id: int | str  # What messages call the annotation.
    category: int  # The category's id in the annotation file, which is not yet a class label.
    box: Box
    area: float | None = None  # In pixels, if the file gives it.
    is_crowd: bool = False  # One box around many objects. It is evaluated, but not trained on.
    # None, a [height, width] array, polygons as [[x0, y0, x1, y1, ...], ...], or COCO's run-length
    # encoding as {"size": [height, width], "counts": a list or a compressed string}.
    segmentation: Any = None
    is_difficult: bool = False  # It is trained on. To find it or to miss it changes no score.
    stated_box: Box | None = None  # As the file has it, if that is turned or counts pixels from 1.

    def clipped(self, height: int, width: int) -> "Thing":
        """Returns the object with its box cut to an image of this size."""
        box = _clipped(self.box, height, width)
        if box is self.box and self.stated_box is None:
            return self
        stated_box = self.stated_box and _clipped(self.stated_box, height, width)
        return dataclasses.replace(self, box=box, stated_box=stated_box)

    def rotated(self, degrees: float) -> "Thing":
        """For a rectangle that is turned about its centre: takes the upright box around it."""
        x, y, width, height = self.box
        cos, sin = (abs(function(math.radians(degrees))) for function in (math.cos, math.sin))
        across, down = width * cos + height * sin, width * sin + height * cos
        box = (x + (width - across) / 2, y + (height - down) / 2, across, down)
        return dataclasses.replace(self, box=box, stated_box=self.box)

    def counted_from_zero(self) -> "Thing":
        """For a box that names its first and its last pixel, counted from 1."""
        x, y, width, height = self.box
        left, top = max(x - 1, 0), max(y - 1, 0)
        box = (left, top, x + width - left, y + height - top)
        return dataclasses.replace(self, box=box, stated_box=self.box)

    def mask(self, height: int, width: int) -> np.ndarray:
        """Returns the segmentation as [height, width] zeros and ones, for an image of this size."""
        segmentation = self.segmentation
        if isinstance(segmentation, np.ndarray):
            return segmentation
        if isinstance(segmentation, list):
            encoded_polygons = rle.frPyObjects(segmentation, height, width)
            return rle.decode(rle.merge(encoded_polygons))

        if segmentation["size"] != [height, width]:
            raise UserError(f"The mask of annotation {self.id} is not the size of its image.")
        is_compressed = isinstance(segmentation["counts"], str)
        runs = _expand_runs(segmentation["counts"]) if is_compressed else segmentation["counts"]
        # Where the runs end early, pycocotools leaves whatever was in its memory.
        if sum(runs) != height * width or min(runs) < 0:
            raise UserError(
                f"The mask of annotation {self.id} is damaged.", advice="Export it again."
            )
        if not is_compressed:
            segmentation = rle.frPyObjects(segmentation, height, width)
        return rle.decode(segmentation)


@dataclasses.dataclass(slots=True)
class Picture:
    """One image's annotations, without its pixels."""

    file_name: str  # As the annotation file has it, until the image is found. Then it is the path.
    size: tuple[int, int] | None  # Height and width, if they are known.
    things: list[Thing]
    counts_from_one: bool = False  # As Pascal VOC's own files do, until `clean_boxes` has run.

    def single_objects(self) -> list[Thing]:
        """Returns the objects to train on: all but the crowds."""
        return [thing for thing in self.things if not thing.is_crowd]


@dataclasses.dataclass(frozen=True)
class Annotations:
    """The annotations of one split."""

    origin: str  # What messages call them, such as the path of their file.
    pictures: list[Picture]
    categories: dict[int, str]  # From id to name, for the categories that have an object.
    files: Sequence[str] = ()  # Those that they were read from.
    is_test: bool = False  # Whether the data set calls it a test split.

    def count_objects(self) -> int:
        """Returns the number of boxes in all pictures, crowds included."""
        return sum(len(picture.things) for picture in self.pictures)


@dataclasses.dataclass(frozen=True)
class AnnotatedImages:
    """One split: its annotations, and a way to load the image of each of their pictures."""

    annotations: Annotations
    load_image: ImageLoader


@dataclasses.dataclass(frozen=True)
class DetectionSplits:
    """A data set for detection. It has at least one of the two splits."""

    description: str
    train: AnnotatedImages | None
    eval: AnnotatedImages | None
    account: Account | None = None

    def all_annotations(self) -> list[Annotations]:
        """Returns the annotations of each split that exists, the training split's first."""
        return [split.annotations for split in (self.train, self.eval) if split is not None]


class Objects(NamedTuple):
    """The annotation of a `Record` in any format of objects."""

    picture: Picture
    names: Mapping[int, str]  # Of the things' categories. One without a name goes by its number.


@dataclasses.dataclass(frozen=True)
class Request:
    """What a format's reader is asked for. `detection_folders.open_splits` explains the fields."""

    data_format: str
    named_files: Mapping[str, Path]  # Under "train" or "eval".
    searches: bool  # Whether other files than those are looked for.
    eval_only: bool
    with_masks: bool
    skip_bad_files: bool
    label_column: str | None = None
    as_masks: bool = False  # Whether the objects are to be drawn into one mask for each image.


def box_around(polygons: Sequence[Sequence[float]]) -> Box:
    xs = [x for polygon in polygons for x in polygon[0::2]]
    ys = [y for polygon in polygons for y in polygon[1::2]]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def clean_boxes(annotations: Annotations) -> None:
    """Clips boxes to their images, and removes those that then have no size, with a warning.

    Args:
        annotations: They are changed in place. Boxes in pictures of unknown size are not clipped.
    """
    skipped_ids = []
    for picture in annotations.pictures:
        kept = []
        for thing in picture.things:
            if picture.size is not None:
                thing = thing.clipped(*picture.size)
            _, _, width, height = thing.box
            if width > 0 and height > 0:
                kept.append(thing.counted_from_zero() if picture.counts_from_one else thing)
            else:
                skipped_ids.append(str(thing.id))
        picture.things = kept
        picture.counts_from_one = False

    if skipped_ids:
        listed_ids = ", ".join(skipped_ids[:_MAX_IDS_IN_WARNING])
        if len(skipped_ids) > _MAX_IDS_IN_WARNING:
            listed_ids += ", ..."
        log.warning(
            f"{annotations.origin}: skipped {len(skipped_ids)} boxes of no size, "
            f"with ids {listed_ids}."
        )


def check_segmentations(annotations: Annotations) -> None:
    """Raises a `UserError` unless every object to train on has a segmentation.

    Args:
        annotations: A split that was read with its masks.
    """
    for picture in annotations.pictures:
        for thing in picture.things:
            if thing.segmentation is None and not thing.is_crowd:
                raise UserError(
                    f"Annotation {thing.id} in {annotations.origin} has no segmentation, "
                    "which masks need.",
                    advice="Export outlines, or train DETR without --masks.",
                )
            if isinstance(thing.segmentation, list) and any(map(_is_too_long, thing.segmentation)):
                raise UserError(
                    f"Annotation {thing.id} in {annotations.origin} has an outline of more than "
                    f"{_MAX_OUTLINE:,} pixels.",
                    advice="Fix its polygon.",
                )


def _clipped(box: Box, image_height: int, image_width: int) -> Box:
    x, y, width, height = box
    if x >= 0 and y >= 0 and x + width <= image_width and y + height <= image_height:
        return box
    left = max(x, 0)
    top = max(y, 0)
    right = min(x + width, image_width)
    bottom = min(y + height, image_height)
    return left, top, right - left, bottom - top


def _is_too_long(polygon: Sequence[float]) -> bool:
    # No edge is longer than the range of the coordinates, which spares measuring nearly any.
    if len(polygon) * (max(polygon) - min(polygon)) <= _MAX_OUTLINE:
        return False
    points = np.reshape(polygon[: len(polygon) // 2 * 2], (-1, 2))
    edges = np.abs(points - np.roll(points, 1, axis=0))
    return bool(edges.max(axis=1).sum() > _MAX_OUTLINE)


def _expand_runs(compressed: str) -> list[int]:
    """Reads COCO's text: signed numbers in digits of 5 bits, the lowest digit first."""
    runs: list[int] = []
    number = bits = 0
    for character in compressed:
        code = ord(character) - ord("0")
        number |= (code & 0x1F) << bits
        bits += 5
        if not code & 0x20:  # This is the last digit, and its top bit is the sign.
            number -= (1 << bits) if code & 0x10 else 0
            # From the fourth on, a run is stored as its difference from the last of its colour.
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = bits = 0
    return runs

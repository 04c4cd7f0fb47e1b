"""Reads a COCO file, as strictly as its meaning needs and no more."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from official.datasets import folders, text
from official.errors import UserError

log = logging.getLogger("official.detr")


@dataclasses.dataclass(frozen=True, slots=True)
class Thing:
    """One annotated object."""

    id: int | str
    category: int
    box: tuple[float, float, float, float]  # x, y, width and height, in pixels.
    area: float | None = None
    is_crowd: bool = False
    segmentation: Any = None

    def clipped(self, height: int, width: int) -> "Thing":
        x, y, w, h = self.box
        left, top, right, bottom = max(x, 0), max(y, 0), min(x + w, width), min(y + h, height)
        return dataclasses.replace(self, box=(left, top, right - left, bottom - top))

    def mask(self, height: int, width: int) -> np.ndarray:
        """Draws polygons, or decodes run lengths, as uint8 zeros and ones."""
        shape = self.segmentation
        if isinstance(shape, np.ndarray):
            return shape
        if isinstance(shape, list):
            return rle.decode(rle.merge(rle.frPyObjects(shape, height, width)))
        if shape["size"] != [height, width]:
            raise UserError(f"The mask of annotation {self.id} is not the size of its image.")
        try:
            is_compressed = isinstance(shape["counts"], str)
            return rle.decode(shape if is_compressed else rle.frPyObjects(shape, height, width))
        except ValueError:
            raise UserError(
                f"The mask of annotation {self.id} is damaged. Export it again."
            ) from None


@dataclasses.dataclass(slots=True)
class Picture:
    file_name: str
    size: tuple[int, int] | None  # Height and width, if the file says.
    things: list[Thing]


@dataclasses.dataclass(frozen=True)
class Annotations:
    origin: str
    pictures: list[Picture]
    categories: dict[int, str]  # Those that have an object.


def read(path: Path, with_masks: bool = False) -> Annotations:
    content = text.read_json(path)
    for key in ("images", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f'{path} is not a COCO file: it has no list of "{key}".')
    pictures: dict[int | str, Picture] = {}
    names: dict[int, str] = {}
    entry: Any = None
    try:
        for entry in content.get("categories") or []:
            names[_whole(entry["id"])] = folders.plain(str(entry.get("name", entry["id"]))).strip()
        for entry in content["images"]:
            size = tuple(_whole(entry.get(side) or 0) for side in ("height", "width"))
            picture = Picture(
                str(entry["file_name"]), (size[0], size[1]) if all(size) else None, []
            )
            if pictures.setdefault(_id(entry["id"]), picture) is not picture:
                raise ValueError("its id is another image's too")
        for position, entry in enumerate(content["annotations"]):
            thing = _thing(entry, position, with_masks)
            if _id(entry["image_id"]) not in pictures:
                raise ValueError("no image has its image_id")
            if names and thing.category not in names:
                raise ValueError("no category has its category_id")
            pictures[_id(entry["image_id"])].things.append(thing)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} has an entry that cannot be used, as {fault}: {str(entry)[:200]}"
        ) from None
    things = [thing for picture in pictures.values() for thing in picture.things]
    if things and all(thing.is_crowd for thing in things):
        raise UserError(
            f"Every annotation in {path} has iscrowd 1, so nothing could be learned or scored. "
            "Set it to 0 for single objects; some tools set it for every mask."
        )
    used = sorted({thing.category for thing in things})
    return Annotations(str(path), list(pictures.values()), {i: names.get(i, str(i)) for i in used})


def clean_boxes(annotations: Annotations) -> None:
    """Clips boxes to their images, and leaves out, by id, those that have no size."""
    empty = []
    for picture in annotations.pictures:
        things = [
            thing.clipped(*picture.size) if picture.size else thing for thing in picture.things
        ]
        empty += [thing.id for thing in things if min(thing.box[2:]) <= 0]
        picture.things = [thing for thing in things if min(thing.box[2:]) > 0]
    if empty:
        listed = ", ".join(map(str, empty[:20])) + (", ..." if len(empty) > 20 else "")
        log.warning(
            f"{annotations.origin}: left out {len(empty)} boxes of no size, with ids {listed}."
        )


def _thing(entry: dict[str, Any], position: int, with_masks: bool) -> Thing:
    segmentation = (
        _segmentation(entry.get("segmentation")) if with_masks or not entry.get("bbox") else None
    )
    if entry.get("bbox"):
        x, y, w, h = map(float, entry["bbox"])
    elif isinstance(segmentation, list):
        points = np.concatenate(segmentation).reshape(-1, 2)
        x, y, w, h = map(float, (*points.min(0), *np.ptp(points, axis=0)))
    else:
        raise KeyError("bbox")
    if not math.isfinite(x + y + w + h):
        raise ValueError("its box is not finite")
    crowd = str(entry.get("iscrowd") or 0).strip().lower()
    return Thing(
        _id(entry.get("id", f"#{position}")),
        _whole(entry["category_id"]),
        (x, y, w, h),
        float(entry.get("area") or 0) or None,
        crowd == "true" or (crowd != "false" and bool(_whole(crowd))),
        segmentation if with_masks else None,
    )


def _segmentation(value: Any) -> Any:
    if isinstance(value, dict):
        size, counts = [_whole(side) for side in value["size"]], value["counts"]
        if not isinstance(counts, str):
            counts = [_whole(count) for count in counts]
            if sum(counts) != math.prod(size) or min(counts) < 0:
                raise ValueError("its run lengths do not add up to its size")
        return {"size": size, "counts": counts}
    polygons = value if not value or isinstance(value[0], list) else [value]
    polygons = [[float(v) for v in polygon] for polygon in polygons or [] if len(polygon) >= 6]
    if not all(abs(v) < 1e6 for polygon in polygons for v in polygon):
        raise ValueError("its polygon lies far outside any image")
    return polygons or None


def _whole(value: Any) -> int:
    if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        return int(value)
    if not float(value).is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(float(value))


def _id(value: Any) -> int | str:
    """1, 1.0 and "1" are one id; any other text is an id too."""
    try:
        return _whole(value)
    except ValueError:
        return str(value)

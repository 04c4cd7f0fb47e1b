"""Reads a COCO JSON file, or one of LVIS.

Annotation tools bend the format, so numbers may be written as text, and whatever can be derived
may be missing: an image's size, an annotation's id, or the box around a mask.
"""

import dataclasses
import json
import math
import re
import reprlib
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import msgspec
from pycocotools import mask as rle

from official.datasets import folders, images, text
from official.datasets.formats import objects, shapes
from official.datasets.formats.objects import Annotations, Box, Picture, Thing
from official.datasets.formats.shapes import Polygon
from official.errors import UserError

__all__ = ["read"]

_Entry = dict[str, Any]  # One item of the file's "categories", "images" or "annotations".
_RunLengths = dict[str, Any]  # "size" is [height, width], and "counts" a list or compressed text.

# The values of Detectron2's "bbox_mode", as numbers and as text.
_TWO_CORNERS = (0, "XYXY_ABS", "BoxMode.XYXY_ABS")
_CORNER_AND_SIZE = (1, "XYWH_ABS", "BoxMode.XYWH_ABS")
# Each run is some characters that say "more follows" and one that does not. Given any other text,
# pycocotools reads and writes past its buffers.
_COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,6}+[0-O])++")


class _Document(TypedDict):
    categories: NotRequired[Any]
    images: list[Any]
    annotations: list[msgspec.Raw]


def read(path: Path, with_masks: bool = False) -> Annotations:
    """Reads the annotations in a COCO file. It does not look for their images.

    Args:
        path: The JSON file.
        with_masks: Whether to keep the segmentations, which take most of the memory.

    Returns:
        The file's pictures in its order, each with its objects.

    Raises:
        UserError: The file is not COCO, or has an entry that cannot be used.
    """
    content = text.read_json(path, _parse_outline)
    for key in ("images", "annotations"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f'{path} is not a COCO file: it has no list of "{key}".')
    category_names, pictures = _parse_entries(content, path, with_masks)

    things = [thing for picture in pictures for thing in picture.things]
    if things and all(thing.is_crowd for thing in things):
        raise UserError(
            f"Every annotation in {path} has iscrowd 1, so nothing could be learned or scored.",
            advice="Set it to 0 for single objects; some tools set it for every mask.",
        )

    used_ids = sorted({thing.category for thing in things})
    # A file with no list of categories has only ids, which then serve as names.
    categories = {id: category_names.get(id, str(id)) for id in used_ids}
    return Annotations(str(path), pictures, categories, files=[str(path)])


def _parse_outline(document: str) -> Any:
    """Leaves each annotation as text. Parsed all at once, their polygons would take gigabytes."""
    try:
        return msgspec.json.decode(document, type=_Document)
    except msgspec.DecodeError:  # Python's parser also takes NaN, and gives the line of a fault.
        return json.loads(document)


def _parse_entries(
    content: dict[str, Any], path: Path, with_masks: bool
) -> tuple[dict[int, str], list[Picture]]:
    """Returns the names of the categories by id, and the pictures with their objects."""
    category_names: dict[int, str] = {}
    pictures_by_id: dict[int | str, Picture] = {}
    entry: Any = None  # All three loops use this name, so that an error can quote the entry.
    try:
        for entry in content.get("categories") or []:
            name = folders.encodable(
                str(entry["id"] if entry.get("name") in (None, "") else entry["name"])
            )
            category_names[_parse_integer(entry["id"])] = folders.plain(name).strip()

        for entry in content["images"]:
            picture = _parse_image(entry)
            image_id = _parse_id(entry["id"])
            if image_id in pictures_by_id:
                raise ValueError("its id is another image's too")
            pictures_by_id[image_id] = picture

        for position, entry in enumerate(content["annotations"]):
            if isinstance(entry, msgspec.Raw):
                entry = msgspec.json.decode(entry)
            thing = _parse_annotation(entry, position, with_masks)
            image_id = _parse_id(entry["image_id"])
            if image_id not in pictures_by_id:
                raise ValueError("no image has its image_id")
            if category_names and thing.category not in category_names:
                raise ValueError("no category has its category_id")
            pictures_by_id[image_id].things.append(thing)
    except shapes.FAULTS as error:
        reason = shapes.describe_fault(error)
        raise UserError(
            f"{path} has an entry that cannot be used, as {reason}: {_start_of(entry)}"
        ) from None
    return category_names, list(pictures_by_id.values())


def _start_of(entry: Any) -> str:
    try:
        return str(entry)[:200]
    except RecursionError:
        return reprlib.repr(entry)


def _parse_image(entry: _Entry) -> Picture:
    height = _parse_integer(entry.get("height") or 0)
    width = _parse_integer(entry.get("width") or 0)
    size = (height, width) if height and width else None
    # LVIS has only a URL. Nothing is fetched: its end names the file.
    name = entry.get("file_name") or entry.get("coco_url") or entry["file_name"]
    return Picture(file_name=str(name), size=size, things=[])


def _parse_annotation(entry: _Entry, position: int, with_masks: bool) -> Thing:
    has_box = bool(entry.get("bbox"))
    segmentation = None
    if with_masks or not has_box:
        segmentation = _parse_segmentation(entry.get("segmentation"))

    if has_box:
        x, y, width, height = map(float, entry["bbox"])
    elif isinstance(segmentation, list):
        x, y, width, height = objects.box_around(segmentation)
    elif segmentation:
        x, y, width, height = _box_around_runs(segmentation)
    else:
        raise KeyError("bbox")
    degrees = _rotation(entry.get("attributes")) if has_box else 0
    if not math.isfinite(x + y + width + height + degrees):
        raise ValueError("its box is not finite")

    area = float(entry.get("area") or 0)
    thing = Thing(
        id=_parse_id(entry["id"]) if "id" in entry else f"#{position}",
        category=_parse_integer(entry["category_id"]),
        box=(x, y, width, height),
        # Some tools write 0 or NaN where they do not know the area.
        area=area if area and math.isfinite(area) else None,
        is_crowd=_parse_boolean(entry.get("iscrowd") or 0),
        segmentation=segmentation if with_masks else None,
        is_difficult=_is_difficult(entry),
    )
    if has_box and entry.get("bbox_mode", 1) not in _CORNER_AND_SIZE:
        thing = _from_two_corners(thing, entry["bbox_mode"])
    return thing.rotated(degrees) if degrees else thing


def _is_difficult(entry: _Entry) -> bool:
    """Converters write VOC's mark as "ignore", and CVAT among the attributes."""
    attributes = entry.get("attributes")
    is_marked = isinstance(attributes, dict) and attributes.get("difficult") is True
    return is_marked or _parse_boolean(entry.get("ignore") or 0)


def _from_two_corners(thing: Thing, bbox_mode: Any) -> Thing:
    if bbox_mode not in _TWO_CORNERS:
        raise ValueError("its bbox_mode is neither 0 nor 1")
    left, top, right, bottom = thing.box
    box = (left, top, right - left, bottom - top)
    return dataclasses.replace(thing, box=box, stated_box=thing.box)


def _rotation(attributes: Any) -> float:
    """CVAT writes a turned rectangle as the box before the turn, with the degrees beside it."""
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    return degrees if isinstance(degrees, int | float) else 0


def _box_around_runs(runs: _RunLengths) -> Box:
    height, width = runs["size"]
    if not (height > 0 and 0 < height * width <= images.MAX_PIXELS):
        raise ValueError("its mask has the size of no image")
    is_compressed = isinstance(runs["counts"], str)
    encoded = runs if is_compressed else rle.frPyObjects(runs, height, width)
    x, y, box_width, box_height = rle.toBbox(encoded).tolist()
    return x, y, box_width, box_height


def _parse_segmentation(value: Any) -> _RunLengths | list[Polygon] | None:
    """Returns None for a segmentation that is missing or encloses nothing."""
    if isinstance(value, dict):
        return _parse_run_lengths(value)
    if not value:
        return None
    return _parse_polygons(value) or None


def _parse_run_lengths(value: dict[str, Any]) -> _RunLengths:
    size = [_parse_integer(side) for side in value["size"]]
    counts = value["counts"]
    is_compressed = isinstance(counts, str)
    if not is_compressed:
        counts = [_parse_integer(count) for count in counts]
        if sum(counts) != math.prod(size) or min(counts) < 0:
            raise ValueError("its run lengths do not add up to its size")
    elif not _COMPRESSED_RUNS.fullmatch(counts):
        raise ValueError("its compressed run lengths are damaged")
    return {"size": size, "counts": counts}


def _parse_polygons(value: list[Any]) -> list[Polygon]:
    if not isinstance(value[0], list):
        value = [value]  # Some tools write a single polygon without the list around it.
    polygons = []
    for coordinates in value:
        if len(coordinates) < shapes.MIN_POLYGON_COORDINATES:
            continue
        polygon = [float(coordinate) for coordinate in coordinates]
        shapes.check_near(polygon)
        polygons.append(polygon)
    return polygons


def _parse_boolean(value: Any) -> bool:
    """Takes true, false or an integer, also as text."""
    if isinstance(value, int):
        return value != 0
    word = str(value).strip().lower()
    if word in ("true", "false"):
        return word == "true"
    return _parse_integer(word) != 0


def _parse_integer(value: Any) -> int:
    """Takes 1, 1.0, "1" or "1.0"."""
    # Integers do not pass through a float, which would round long ids.
    if type(value) is int:
        return value
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    number = float(value)
    if not number.is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def _parse_id(value: Any) -> int | str:
    """Takes 1, 1.0 and "1" as the same id. Any other text is an id too."""
    if type(value) is int:
        return value
    try:
        return _parse_integer(value)
    except ValueError:
        return str(value)

"""The shapes that annotation tools draw, and the objects that they become."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from official.datasets import folders, images
from official.datasets.formats import objects
from official.datasets.formats.image_records import Record
from official.datasets.formats.objects import Objects, Picture, Thing

Polygon = list[float]  # x0, y0, x1, y1, ...

# What a parser meets in a file that is not as its tool writes it.
FAULTS = (
    KeyError,
    IndexError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)

MIN_POLYGON_COORDINATES = 6  # Fewer than three points enclose nothing.

_CORNERS_OF_AN_ELLIPSE = 64
_MAX_COORDINATE = 1e6  # To draw a polygon, pycocotools takes memory in proportion to its outline.
_UNNUMBERED = 0


class Shape(NamedTuple):
    """An object whose class has a name, and no number yet."""

    name: str
    thing: Thing
    group: Any = None  # Shapes of one name and group are parts of one object.


class ImageAnnotation(NamedTuple):
    """The shapes that were drawn on one image."""

    file: str  # The one that holds them.
    image: str | None  # Its path, or None if it is missing.
    image_name: str  # As the file has it.
    size: tuple[int, int] | None  # Height and width, as the file has them.
    shapes: Sequence[Shape]  # From the back to the front.
    split: str | None = None
    counts_from_one: bool = False


def outlined(id: str, name: object, polygons: Sequence[Polygon], group: Any = None) -> Shape:
    """Raises `ValueError` for polygons that cannot be drawn."""
    for polygon in polygons:
        if len(polygon) < MIN_POLYGON_COORDINATES or len(polygon) % 2:
            raise ValueError("a polygon has fewer than three points")
        check_near(polygon)
    thing = Thing(id, _UNNUMBERED, objects.box_around(polygons), segmentation=list(polygons))
    return Shape(_class_name(name), thing, group)


def check_near(polygon: Polygon) -> None:
    if not all(abs(coordinate) < _MAX_COORDINATE for coordinate in polygon):
        raise ValueError("a polygon lies far outside any image")


def painted(
    id: str, name: object, patch: np.ndarray, corner: Sequence[int], size: Sequence[int], group: Any
) -> Shape:
    """An object that was painted with a brush.

    Args:
        id: What messages call it.
        name: Its class.
        patch: bool [rows, columns]: its pixels.
        corner: The top and the left of the patch in the image.
        size: The image's height and width.
        group: See `Shape`.
    """
    (top, left), (height, width) = corner, size
    if not (0 <= top < height and 0 <= left < width and height * width <= images.MAX_PIXELS):
        raise ValueError("a mask lies outside its image")
    whole = np.zeros([height, width], np.uint8, order="F")
    inside = patch[: height - top, : width - left]
    whole[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    return Shape(_class_name(name), _from_runs(id, rle.encode(whole)), group)


def boxed(id: str, name: object, box: objects.Box, is_difficult: bool) -> Shape:
    """An object of which only the box is known."""
    return Shape(_class_name(name), Thing(id, _UNNUMBERED, box, is_difficult=is_difficult))


def polygon(points: Iterable[Sequence[Any]]) -> Polygon:
    return [float(coordinate) for x, y in points for coordinate in (x, y)]


def rectangle(left: float, top: float, right: float, bottom: float, degrees: float = 0) -> Polygon:
    """It is turned clockwise about its centre."""
    if not degrees:
        return [left, top, right, top, right, bottom, left, bottom]
    centre = complex(left + right, top + bottom) / 2
    corners = np.array([left, right, right, left]) + 1j * np.array([top, top, bottom, bottom])
    return _turned(centre, corners - centre, degrees)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Polygon:
    """It is turned clockwise about its centre."""
    angles = np.linspace(0, 2 * np.pi, _CORNERS_OF_AN_ELLIPSE, endpoint=False)
    offsets = radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)
    return _turned(complex(x, y), offsets, degrees)


def stroke(points: Sequence[Sequence[float]], width: float) -> list[Polygon]:
    """A line of this width, as a rectangle for each of its segments."""
    rectangles = []
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        x, y, length = (x0 + x1) / 2, (y0 + y1) / 2, math.hypot(x1 - x0, y1 - y0)
        degrees = math.degrees(math.atan2(y1 - y0, x1 - x0))
        sides = x - length / 2, y - width / 2, x + length / 2, y + width / 2
        rectangles.append(rectangle(*sides, degrees))
    return rectangles


def as_records(annotations: Sequence[ImageAnnotation], with_masks: bool) -> list[Record[Objects]]:
    """Numbers the classes from 1, in the order of their names."""
    names = sorted({shape.name for annotation in annotations for shape in annotation.shapes})
    name_by_id = dict(enumerate(names, start=1))
    ids = {name: id for id, name in name_by_id.items()}
    records = []
    for annotation in annotations:
        image = annotation.image or annotation.image_name
        picture = Picture(
            image, annotation.size, _things(annotation, ids, with_masks), annotation.counts_from_one
        )
        found, is_missing = Objects(picture, name_by_id), annotation.image is None
        records.append(Record(image, found, [annotation.file], annotation.split, is_missing))
    return records


def describe_fault(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def _things(annotation: ImageAnnotation, ids: Mapping[str, int], with_masks: bool) -> list[Thing]:
    parts_by_object: dict[object, list[Shape]] = {}
    for position, shape in enumerate(annotation.shapes):
        key = position if shape.group is None else (shape.name, str(shape.group))
        parts_by_object.setdefault(key, []).append(shape)
    things = []
    for parts in parts_by_object.values():
        thing = _joined([part.thing for part in parts]) if len(parts) > 1 else parts[0].thing
        segmentation = thing.segmentation if with_masks else None
        category = ids[parts[0].name]
        things.append(dataclasses.replace(thing, category=category, segmentation=segmentation))
    return things


def _joined(parts: Sequence[Thing]) -> Thing:
    painted_parts = [part.segmentation for part in parts if isinstance(part.segmentation, dict)]
    outlines = [
        each for part in parts if isinstance(part.segmentation, list) for each in part.segmentation
    ]
    if not painted_parts:
        return dataclasses.replace(
            parts[0], box=objects.box_around(outlines), segmentation=outlines
        )
    drawn = rle.frPyObjects(outlines, *painted_parts[0]["size"]) if outlines else []
    return _from_runs(parts[0].id, rle.merge([*painted_parts, *drawn]))


def _from_runs(id: int | str, runs: Any) -> Thing:
    x, y, width, height = rle.toBbox(runs).tolist()
    segmentation = {"size": list(runs["size"]), "counts": runs["counts"].decode()}
    return Thing(id, _UNNUMBERED, (x, y, width, height), segmentation=segmentation)


@np.errstate(invalid="ignore", over="ignore")  # `outlined` refuses what is not finite.
def _turned(centre: complex, offsets: np.ndarray, degrees: float) -> Polygon:
    points = centre + offsets * np.exp(1j * np.radians(degrees))
    return np.stack([points.real, points.imag], axis=1).ravel().tolist()


def _class_name(name: object) -> str:
    if not isinstance(name, str | int) or not str(name).strip():
        raise ValueError("an object has no class name")
    return folders.class_name(str(name))

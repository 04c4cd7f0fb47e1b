"""Parses a YOLO file of labels. A line has a class's number, and then fractions of the image.

0 x y width height                  A box, by its centre.
0 x y width height x y ...          A box with keypoints, each perhaps with its visibility.
0 x y x y x y ...                   A polygon.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from official.datasets import text
from official.datasets.formats import objects
from official.datasets.formats.objects import Thing
from official.errors import UserError

_LARGEST_FRACTION = 2  # Objects may pass the edge, but beyond this the numbers are pixels.
_VISIBILITIES = (0, 1, 2)
_MARGIN = 0.05  # How far a keypoint may lie outside its box, as a part of the image.


class Line(NamedTuple):
    number: int  # From 1, for messages.
    category: int
    fractions: list[float]


def read(path: str) -> list[Line]:
    lines = []
    for number, line in enumerate(text.read_text(Path(path)).splitlines(), start=1):
        content = line.partition("#")[0].strip(" \t,;")
        if not content:
            continue
        try:
            category, *fractions = _numbers(content)
            if not category.is_integer() or not 0 <= category < 2**31:
                raise ValueError(f"its class {category:g} is not a whole number from 0")
        except ValueError as error:
            raise fault(path, number, error) from None
        lines.append(Line(number, int(category), fractions))
    return lines


def has_objects(path: str) -> bool:
    """Whether a file begins as one of labels does."""
    try:
        return any(len(_numbers(line)) > 4 for line in text.read_lines(Path(path))[:1])
    except (UserError, ValueError):
        return False


def have_keypoints(
    lines: Mapping[str, Sequence[Line]], is_declared: bool, data_format: str
) -> bool:
    """Whether the numbers behind the first four are keypoints. Otherwise they go on a polygon.

    Args:
        lines: Those of all files, by path.
        is_declared: Whether the data set's YAML file says so.
        data_format: "yolo_keypoints" and "yolo_polygons" decide.
    """
    if is_declared or data_format in ("yolo_keypoints", "yolo_polygons"):
        return is_declared or data_format == "yolo_keypoints"
    rows = [line.fractions for of_file in lines.values() for line in of_file]
    if len(set(map(len, rows))) != 1 or len(rows[0]) < 6:  # All objects have as many keypoints.
        return False
    boxes, rest = np.split(np.array(rows), [4], axis=1)
    are_triples = rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], _VISIBILITIES).all()
    if are_triples and (rest.shape[1] % 2 or (rest[:, 2::3] == 2).any()):  # That is no polygon.
        return True
    if (are_triples and _lie_in_boxes(rest, 3, boxes)) or _lie_in_boxes(rest, 2, boxes):
        path = next(path for path, of_file in lines.items() if of_file)
        raise UserError(
            f"The lines of {path} and the like could be boxes with keypoints, or polygons.",
            advice="Give --data_format yolo_keypoints or --data_format yolo_polygons.",
        )
    return False


def things(
    path: str, lines: Sequence[Line], size: tuple[int, int], has_keypoints: bool, with_masks: bool
) -> list[Thing]:
    """`size` is the image's height and width."""
    found = []
    for number, category, fractions in lines:
        fractions = fractions[:4] if has_keypoints else fractions
        count = len(fractions)
        if count < 4 or count % 2:
            raise fault(path, number, f"it has {count} numbers after the class, where a box has 4")
        if not all(abs(value) <= _LARGEST_FRACTION for value in fractions):
            raise fault(
                path, number, "its numbers are not fractions of the image's width and height"
            )
        id = f"{os.path.basename(path)}:{number}"
        found.append(_thing(id, category, fractions, size, with_masks))
    return found


def fault(path: str, number: int, reason: object, advice: str = "") -> UserError:
    return UserError(f"Line {number} of {path} cannot be used, as {reason}.", advice)


def _numbers(line: str) -> list[float]:
    """Commas are decimal ones, unless they stand alone between the numbers."""
    cells = line.replace(";", " ").replace(", ", " ").split()
    cells = cells[0].split(",") if len(cells) == 1 else cells
    try:
        return [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        raise ValueError(f"it holds more than numbers: {line[:80]!r}") from None


@np.errstate(invalid="ignore", over="ignore")
def _lie_in_boxes(rest: np.ndarray, numbers_a_point: int, boxes: np.ndarray) -> bool:
    """Whether nearly all do. A keypoint that was not marked is at 0, 0."""
    if rest.shape[1] % numbers_a_point:
        return False
    points = rest.reshape(len(rest), -1, numbers_a_point)[..., :2]
    centres, sides = boxes[:, None, :2], boxes[:, None, 2:]
    is_inside = (np.abs(points - centres) <= sides / 2 + _MARGIN).all(axis=-1)
    return bool(np.mean(is_inside | ~points.any(axis=-1)) >= 0.9)


def _thing(
    id: str, category: int, fractions: Sequence[float], size: tuple[int, int], with_masks: bool
) -> Thing:
    image_height, image_width = size
    xs = [fraction * image_width for fraction in fractions[0::2]]
    ys = [fraction * image_height for fraction in fractions[1::2]]
    if len(fractions) == 4:
        (centre_x, width), (centre_y, height) = xs, ys
        return Thing(id, category, (centre_x - width / 2, centre_y - height / 2, width, height))
    polygons = [[coordinate for point in zip(xs, ys, strict=True) for coordinate in point]]
    box = objects.box_around(polygons)
    return Thing(id, category, box, segmentation=polygons if with_masks else None)

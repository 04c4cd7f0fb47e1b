"""Reads LabelMe's shapes: a JSON file for each image.

Lines and points get the area that LabelMe's own scripts give them.
"""

import base64
import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from official.datasets import images, progress, text
from official.datasets.formats import class_naming, shapes
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading
from official.datasets.formats.objects import Objects, Request
from official.datasets.formats.shapes import ImageAnnotation, Polygon, Shape
from official.datasets.listing import Listing
from official.errors import UserError

SIGNATURE = re.compile(rb'"shapes"\s*:\s*\[')

_NO_OBJECTS = (class_naming.LABELME_BACKGROUND, class_naming.LABELME_IGNORED)
_LINE_WIDTH = 10
_POINT_RADIUS = 5


def read(listing: Listing, paths: Sequence[str], request: Request) -> Reading[Objects]:
    index = ImageIndex(listing)
    annotations = [
        _read_file(path, index, request) for path in progress.over(paths, "Reading annotations")
    ]
    return Reading(
        "LabelMe", shapes.as_records(annotations, request.with_masks), has_file_per_image=True
    )


def _read_file(path: str, index: ImageIndex, request: Request) -> ImageAnnotation:
    content = text.read_json(Path(path))
    try:
        height, width = (int(content.get(key) or 0) for key in ("imageHeight", "imageWidth"))
        name = str(content.get("imagePath") or Path(path).stem)
        drawn = [
            _parse_shape(entry, f"{os.path.basename(path)}#{number}", (height, width))
            for number, entry in enumerate(content["shapes"], start=1)
        ]
    except shapes.FAULTS as error:
        reason = shapes.describe_fault(error)
        raise UserError(f"{path} cannot be used, as {reason}.", advice="Fix it.") from None
    if not request.as_masks:
        drawn = [shape for shape in drawn if shape.name not in _NO_OBJECTS]
    size = (height, width) if height and width else None
    return ImageAnnotation(path, index.annotated_by(path, name), name, size, drawn)


def _parse_shape(entry: Mapping[str, Any], id: str, size: tuple[int, int]) -> Shape:
    kind = entry.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in entry["points"]]
    label, group = entry["label"], entry.get("group_id")
    if kind == "mask":  # A PNG holds the pixels inside the box that the points span.
        patch = images.read(id, content=base64.b64decode(entry["mask"]))[..., 0] > 0
        left, top = np.min(points, axis=0).astype(int).tolist()
        shape = shapes.painted(id, label, patch, (top, left), size, group)
    else:
        shape = shapes.outlined(id, label, _outlines(kind, points), group)
    if entry.get("difficult"):  # AnyLabeling writes LabelMe's files, with this field.
        return shape._replace(thing=dataclasses.replace(shape.thing, is_difficult=True))
    return shape


def _outlines(kind: str, points: Sequence[tuple[float, float]]) -> list[Polygon]:
    match kind, points:
        case "rectangle", [(x0, y0), (x1, y1)]:
            return [shapes.rectangle(x0, y0, x1, y1)]
        case "polygon" | "rectangle" | "rotation" | "oriented_rectangle", _:
            return [shapes.polygon(points)]
        case "circle", [centre, on_the_edge]:
            radius = math.dist(centre, on_the_edge)
            return [shapes.ellipse(*centre, radius, radius)]
        case "line" | "linestrip", [_, _, *_]:
            return shapes.stroke(points, _LINE_WIDTH)
        case "point", [point]:
            return [shapes.ellipse(*point, _POINT_RADIUS, _POINT_RADIUS)]
    raise ValueError(f"no shape is a {str(kind)[:40]!r} of {len(points)} points")

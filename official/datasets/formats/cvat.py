"""Reads the format "CVAT for images": one XML file with the shapes of all images."""

import collections
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from official.datasets import images, split_names, text
from official.datasets.formats import shapes
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading
from official.datasets.formats.objects import Objects, Request
from official.datasets.formats.shapes import ImageAnnotation, Shape
from official.datasets.listing import Listing
from official.errors import UserError

log = logging.getLogger(__name__)

SIGNATURE = re.compile(rb"(?s)<annotations>.*<(meta|image|track)[\s>]")
MAX_BYTES = 1 << 28

# CVAT leaves these out of its own exports of boxes and of masks.
_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid", "tag")


def read(listing: Listing, paths: Sequence[str], request: Request) -> Reading[Objects]:
    index = ImageIndex(listing)
    annotations = [annotation for path in paths for annotation in _read_images(path, index)]
    return Reading("CVAT", shapes.as_records(annotations, request.with_masks))


def _read_images(path: str, index: ImageIndex) -> list[ImageAnnotation]:
    root = text.read_xml(Path(path), MAX_BYTES)
    if root.find("track") is not None:
        raise UserError(
            f"{path} has the tracks of a video.", advice='Export it as "CVAT for images".'
        )
    elements = root.findall("image")
    kinds = collections.Counter(shape.tag for element in elements for shape in element)
    if left_out := [f"{kinds[kind]:,} <{kind}>" for kind in _WITHOUT_AREA if kinds[kind]]:
        log.warning(f"{path} has {' and '.join(left_out)}, which have no area to learn.")

    # A project's export has a folder for each subset, and its names are those inside the folder.
    names = [os.path.join(each.get("subset", ""), each.get("name", "")) for each in elements]
    annotations = []
    for element, name, image in zip(elements, names, index.find(names, path), strict=True):
        try:
            size = int(element.attrib["height"]), int(element.attrib["width"])
            drawn = _parse_shapes(element, name, size)
        except shapes.FAULTS as error:
            reason = shapes.describe_fault(error)
            raise UserError(
                f"The image {name} in {path} cannot be used, as {reason}.", advice="Fix it."
            ) from None
        split = split_names.split_named(element.get("subset", ""))
        annotations.append(ImageAnnotation(path, image, name, size, drawn, split))
    return annotations


def _parse_shapes(image: Element, name: str, size: tuple[int, int]) -> list[Shape]:
    with_area = [each for each in image if each.tag not in _WITHOUT_AREA]
    visible = [each for each in with_area if each.get("outside") != "1"]
    visible.sort(key=lambda each: int(each.get("z_order", 0)))
    return [_parse_shape(each, f"{name}#{n}", size) for n, each in enumerate(visible, start=1)]


def _parse_shape(element: Element, id: str, size: tuple[int, int]) -> Shape:
    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    label, group = element.attrib["label"], int(element.get("group_id", 0)) or None
    degrees = float(element.get("rotation", 0))
    match element.tag:
        case "box":
            left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            outline = shapes.rectangle(left, top, right, bottom, degrees)
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            outline = shapes.ellipse(x, y, radius_x, radius_y, degrees)
        case "polygon":
            points = element.attrib["points"].split(";")
            outline = shapes.polygon(point.split(",") for point in points)
        case "mask":
            top, left, height, width = map(int, numbers("top", "left", "height", "width"))
            patch = _expand_runs(element.attrib["rle"], height, width)
            return shapes.painted(id, label, patch, (top, left), size, group)
        case _:
            raise ValueError(f"no shape is a <{element.tag[:40]}>")
    return shapes.outlined(id, label, [outline], group)


def _expand_runs(runs: str, height: int, width: int) -> np.ndarray:
    """The lengths of runs outside and inside the object take turns, row by row."""
    lengths = [int(length) for length in runs.split(",")]
    if min(lengths) < 0 or sum(lengths) != height * width or sum(lengths) > images.MAX_PIXELS:
        raise ValueError("the run lengths of a mask do not add up to its size")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)

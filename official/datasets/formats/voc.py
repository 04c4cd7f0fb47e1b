"""Reads Pascal VOC's boxes: an XML file for each image, as LabelImg and Roboflow write them too.

Those tools give the edges of a box. VOC's own files, which name their database, give its first and
its last pixel, counted from 1.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from official.datasets import progress, text
from official.datasets.formats import shapes
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading
from official.datasets.formats.objects import Objects, Request
from official.datasets.formats.shapes import ImageAnnotation, Shape
from official.datasets.listing import Listing
from official.errors import UserError

SIGNATURE = re.compile(rb"<annotation[\s>/]")

Boxes = Iterable[tuple[Element, Element]]  # Each <bndbox>, behind its <object>.

_LARGEST_NUMBER = 1e300  # The difference of two must be finite.
_VOC_DATABASE = re.compile(r"The VOC20\d\d Database")


def read(listing: Listing, paths: Sequence[str], request: Request) -> Reading[Objects]:
    index = ImageIndex(listing)
    annotations = [read_file(path, index) for path in progress.over(paths, "Reading annotations")]
    return Reading(
        "VOC",
        shapes.as_records(annotations, request.with_masks),
        passed_over=listing.below("ImageSets"),  # Most are for a single class or another task.
        lists_folder="ImageSets/Main",
        has_file_per_image=True,
    )


def _all_boxes(root: Element) -> Iterator[tuple[Element, Element]]:
    """Some tools wrap the objects in another element, or give one object several boxes."""
    for element in root.iter("object"):
        for box in element.findall("bndbox") or [Element("bndbox")]:
            yield element, box


def read_file(
    path: str, index: ImageIndex, boxes_of: Callable[[Element], Boxes] = _all_boxes
) -> ImageAnnotation:
    root = text.read_xml(Path(path))
    try:
        height, width = (round(_number(root, f"size/{side}", "0")) for side in ("height", "width"))
        drawn = [
            _parse_object(element, box, f"{os.path.basename(path)}#{number}")
            for number, (element, box) in enumerate(boxes_of(root), start=1)
        ]
    except ValueError as error:
        raise UserError(f"{path} cannot be used, as {error}.", advice="Fix it.") from None
    name = (root.findtext("filename") or "").strip() or Path(path).stem
    size = (height, width) if height and width else None
    is_of_voc = _VOC_DATABASE.search(root.findtext("source/database") or "")
    image = index.annotated_by(path, name)
    return ImageAnnotation(path, image, name, size, drawn, counts_from_one=bool(is_of_voc))


def _parse_object(element: Element, edges: Element, id: str) -> Shape:
    left, top, right, bottom = (_number(edges, tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
    # A box that was drawn from right to left is the same box.
    box = (min(left, right), min(top, bottom), abs(right - left), abs(bottom - top))
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    shape = shapes.boxed(id, element.findtext("name"), box, is_difficult)

    rotation = element.find("attributes/attribute[name='rotation']")  # CVAT's.
    degrees = 0 if rotation is None else _number(rotation, "value", "0")
    return shape._replace(thing=shape.thing.rotated(degrees)) if degrees else shape


def _number(element: Element, tag: str, default: str = "") -> float:
    content = (element.findtext(tag) or "").strip() or default
    try:
        number = float(content.replace(",", "."))
    except ValueError:
        number = math.nan
    if not abs(number) < _LARGEST_NUMBER:
        raise ValueError(f"<{tag}> is {content[:40]!r}, which is not a number")
    return number

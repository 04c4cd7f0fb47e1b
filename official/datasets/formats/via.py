"""Reads the regions of the VGG Image Annotator, versions 1 and 2: a project, or an export.

VIA has no classes. The user gives each region attributes, and one of those names its class.
"""

import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from official.datasets import folders, tables, text
from official.datasets.formats import shapes
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading
from official.datasets.formats.objects import Objects, Request
from official.datasets.formats.shapes import ImageAnnotation, Polygon, Shape
from official.datasets.listing import Listing
from official.errors import UserError

log = logging.getLogger(__name__)

SIGNATURE = re.compile(rb'"(_via_img_metadata|shape_attributes)"\s*:|(?i:region.shape.attributes)')

_Region = Mapping[str, Any]  # It has "shape_attributes" and "region_attributes".
_CLASS_TITLE = re.compile(r"(labels?|class(es)?|category)(name)?")
_NAMELESS = "object"  # The class of all regions, if none has an attribute.


def read(listing: Listing, paths: Sequence[str], request: Request) -> Reading[Objects]:
    index = ImageIndex(listing)
    annotations = []
    for path in paths:
        try:
            annotations += _read_images(path, index, request.label_column)
        except shapes.FAULTS as error:
            reason = shapes.describe_fault(error)
            raise UserError(f"{path} cannot be used, as {reason}.", advice="Fix it.") from None
    return Reading("VIA", shapes.as_records(annotations, request.with_masks))


def _read_images(
    path: str, index: ImageIndex, wanted_attribute: str | None
) -> list[ImageAnnotation]:
    is_table = path.lower().endswith(tables.SUFFIXES)
    regions_by_name: dict[str, list[_Region]] = {}
    for name, regions in (_from_table if is_table else _from_json)(Path(path)):
        regions_by_name.setdefault(str(name), []).extend(regions)
    all_regions = [region for regions in regions_by_name.values() for region in regions]
    attribute = _class_attribute(all_regions, wanted_attribute, path)
    _warn_of_open_shapes(all_regions, path)

    names = list(regions_by_name)
    annotations = []
    for name, image in zip(names, index.find(names, path), strict=True):
        drawn = [
            _parse_region(region, f"{name}#{number}", attribute)
            for number, region in enumerate(regions_by_name[name], start=1)
            if region["shape_attributes"]["name"] != "point"
        ]
        annotations.append(ImageAnnotation(path, image, name, None, drawn))
    return annotations


def _from_json(path: Path) -> Iterator[tuple[str, list[_Region]]]:
    content = text.read_json(path)
    for entry in content.get("_via_img_metadata", content).values():
        regions = entry["regions"]  # Version 1 has them by number.
        yield entry["filename"], list(regions.values() if isinstance(regions, dict) else regions)


def _from_table(path: Path) -> Iterator[tuple[str, list[_Region]]]:
    """A row has one region, as JSON. An image without any has a row with an empty one."""
    rows = [row.cells for row in tables.read(path)]
    keys = (list(map(tables.column_key, cells)) for cells in rows)
    start = next((i for i, each in enumerate(keys) if "regionshapeattributes" in each), 0)
    titles = list(map(tables.column_key, rows[start]))
    for cells in rows[start + 1 :]:
        row = dict(zip(titles, cells, strict=True))
        if row["regionshapeattributes"]:  # Other rows are notes.
            shape = json.loads(row["regionshapeattributes"])
            attributes = json.loads(row["regionattributes"] or "{}")
            region = {"shape_attributes": shape, "region_attributes": attributes}
            yield row["filename"], [region] if shape else []


def _class_attribute(regions: Sequence[_Region], wanted: str | None, path: str) -> str | None:
    titles = sorted({title for region in regions for title in _attributes(region)})
    if wanted is not None:
        if regions and wanted not in titles:
            raise UserError(
                f"No region in {path} has the attribute {wanted!r}.", advice="Check --label_column."
            )
        return wanted
    likely = [title for title in titles if _CLASS_TITLE.fullmatch(tables.column_key(title))]
    if len(likely or titles) > 1:
        named = " or ".join(map(folders.encodable, (likely or titles)[:6]))
        raise UserError(
            f"The classes in {path} could be the attribute {named}.",
            advice="Give --label_column its name.",
        )
    return next(iter(likely or titles), None)


def _attributes(region: _Region) -> dict[str, Any]:
    """Those that are filled in."""
    attributes = region.get("region_attributes") or {}
    return {title: value for title, value in attributes.items() if value not in ("", {}, None)}


def _parse_region(region: _Region, id: str, attribute: str | None) -> Shape:
    name = _NAMELESS if attribute is None else _attributes(region).get(attribute)
    if isinstance(name, dict):  # Check boxes.
        ticked = [option for option, is_ticked in name.items() if is_ticked]
        name = ticked[0] if len(ticked) == 1 else None
    if name is None:
        raise ValueError(f"the region {id} does not have exactly one {attribute!r}")
    return shapes.outlined(id, name, [_outline(region["shape_attributes"])])


def _outline(shape: Mapping[str, Any]) -> Polygon:
    def numbers(*keys: str) -> list[float]:
        return [float(shape[key]) for key in keys]

    match shape["name"]:
        case "polygon" | "polyline":
            return shapes.polygon(zip(shape["all_points_x"], shape["all_points_y"], strict=True))
        case "rect":
            x, y, width, height = numbers("x", "y", "width", "height")
            return shapes.rectangle(x, y, x + width, y + height)
        case "circle":
            return shapes.ellipse(*numbers("cx", "cy", "r", "r"))
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            degrees = math.degrees(float(shape.get("theta", 0)))
            return shapes.ellipse(x, y, radius_x, radius_y, degrees)
    raise ValueError(f"no shape is a {str(shape['name'])[:40]!r}")


def _warn_of_open_shapes(regions: Sequence[_Region], path: str) -> None:
    kinds = [region["shape_attributes"]["name"] for region in regions]
    if "polyline" in kinds:
        log.warning(f"{path} has {kinds.count('polyline'):,} polylines, which are read as closed.")
    if "point" in kinds:
        log.warning(f"{path} has {kinds.count('point'):,} points, which have no area to learn.")

"""Reads YOLO's labels: a text file for each image, with a line for each object.

A line has the class's number, and then fractions of the image's width and height. They are either
a box as centre x, centre y, width and height, or a polygon as x0, y0, x1, y1 and so on. An image
without a file has no objects. `yolo_layout` finds the splits and the class names.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from official.datasets import folders, progress, text
from official.datasets.formats import objects, pictures, yolo_layout
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.objects import Annotations, Picture, Request, Thing
from official.datasets.formats.yolo_layout import Layout
from official.datasets.listing import Listing
from official.errors import UserError

log = logging.getLogger(__name__)

_LARGEST_FRACTION = 2  # Objects may pass the edge, but beyond this the numbers are pixels.
_FILES_SNIFFED = 20


def is_present(listing: Listing) -> bool:
    if yolo_layout.config_files(listing):
        return True
    label_files = _label_files(listing, ImageIndex(listing)) if listing.with_suffix(".txt") else {}
    return any(map(_has_objects, list(label_files.values())[:_FILES_SNIFFED]))


def read_splits(listing: Listing, request: Request) -> dict[str, Annotations]:
    """Returns the annotations under "train", "eval" or both, with their images measured."""
    index = ImageIndex(listing)
    label_files = _label_files(listing, index)
    layout = yolo_layout.find(listing, index, request.named_files.get("train"), list(label_files))
    _warn_of_orphans(listing, label_files)

    splits = {}
    for use, images in request.wanted(folders.by_use(layout.images)).items():
        own_files = [label_files[image] for image in images if image in label_files]
        folder = os.path.commonpath(set(map(os.path.dirname, own_files or images))) or "."
        if not own_files:
            log.warning(f"No image in {folder} has a .txt file of labels, so none is used.")
            continue
        if len(own_files) < len(images):
            log.warning(
                f"{len(images) - len(own_files):,} of {len(images):,} images have no file in "
                f"{folder}, and so count as having no objects."
            )
        splits[use] = _read_split(folder, images, label_files, layout, request)
    return objects.marking_test(splits, layout.images)


def _read_split(
    folder: str,
    images: Sequence[str],
    label_files: Mapping[str, str],
    layout: Layout,
    request: Request,
) -> Annotations:
    annotated = [Picture(image, None, []) for image in images]
    pictures.measure(Annotations(folder, annotated, {}), request.skip_bad_files)
    files = []
    for picture in progress.over(annotated, "Reading annotations"):
        if picture.size and (path := label_files.get(picture.file_name)):
            picture.things = _read_objects(path, picture.size, layout, request.with_masks)
            files.append(path)
    used_ids = sorted({thing.category for picture in annotated for thing in picture.things})
    categories = {id: layout.names.get(id, str(id)) for id in used_ids}
    return Annotations(folder, annotated, categories, files, layout.files)


def _label_files(listing: Listing, index: ImageIndex) -> dict[str, str]:
    """Maps each image that has a file of labels to that file."""
    files: dict[str, str] = {}
    for path in listing.with_suffix(".txt"):
        image = index.partner_of(path)
        if image and (other := files.setdefault(image, path)) != path:
            raise UserError(f"Both {other} and {path} could label {image}.", advice="Remove one.")
    return files


def _warn_of_orphans(listing: Listing, label_files: Mapping[str, str]) -> None:
    used = set(label_files.values())
    label_folders = set(map(os.path.dirname, used))
    orphans = [
        path
        for path in listing.with_suffix(".txt")
        if path not in used and os.path.dirname(path) in label_folders and _has_objects(path)
    ]
    if orphans:
        log.warning(f"{len(orphans):,} files of labels have no image, such as {orphans[0]}.")


def _has_objects(path: str) -> bool:
    try:
        return any(len(_numbers(line)) > 4 for line in text.read_lines(Path(path))[:1])
    except (UserError, ValueError):
        return False


def _read_objects(
    path: str, size: tuple[int, int], layout: Layout, with_masks: bool
) -> list[Thing]:
    things = []
    for number, line in enumerate(text.read_text(Path(path)).splitlines(), start=1):
        content = line.partition("#")[0].strip()
        if not content:
            continue
        try:
            category, *fractions = _numbers(content)
            _check(category, fractions, layout)
        except ValueError as error:
            raise UserError(f"Line {number} of {path} cannot be used, as {error}.") from None
        id = f"{os.path.basename(path)}:{number}"
        fractions = fractions[:4] if layout.has_keypoints else fractions
        things.append(_thing(id, int(category), fractions, size, with_masks))
    return things


def _numbers(line: str) -> list[float]:
    """Commas are decimal ones, unless they stand alone between the numbers."""
    cells = line.replace(";", " ").replace(", ", " ").split()
    cells = cells[0].split(",") if len(cells) == 1 else cells
    try:
        return [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        raise ValueError(f"it holds more than numbers: {line[:80]!r}") from None


def _check(category: float, fractions: Sequence[float], layout: Layout) -> None:
    count = len(fractions)
    is_polygon = count >= 6 and count % 2 == 0
    if not (count == 4 or is_polygon or (layout.has_keypoints and count > 4)):
        raise ValueError(f"it has {count} numbers after the class, where a box has 4")
    if not category.is_integer() or not 0 <= category < 2**31:
        raise ValueError(f"its class {category:g} is not a whole number from 0")
    if layout.names and category not in layout.names:
        raise ValueError(f"its class {category:g} is not among the {len(layout.names)} names")
    coordinates = fractions[:4] if layout.has_keypoints else fractions
    if not all(abs(value) <= _LARGEST_FRACTION for value in coordinates):
        raise ValueError("its numbers are not fractions of the image's width and height")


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

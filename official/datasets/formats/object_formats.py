"""Recognises the formats that annotate objects, which DETR and the U-Net both read."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from official import files
from official.datasets import progress, text
from official.datasets.formats import coco_folders, cvat, labelme, via, voc, yolo
from official.datasets.formats.image_records import Reading
from official.datasets.formats.objects import Objects, Request
from official.datasets.listing import Listing
from official.errors import UserError

Files = Mapping[str, Sequence[str]]  # By --data_format: those of each format that is present.


class _Format(NamedTuple):
    name: str
    read: Callable[[Listing, Sequence[str], Request], Reading[Objects]]
    suffixes: tuple[str, ...] = ()
    signature: re.Pattern[bytes] | None = None  # It is looked for in `text.ends_of` a file.


# A file is of the first format whose signature it has.
_FORMATS = {
    "labelme": _Format("LabelMe", labelme.read, (".json",), labelme.SIGNATURE),
    "via": _Format("VIA", via.read, (".json", ".csv"), via.SIGNATURE),
    "coco": _Format("COCO", coco_folders.read, (".json",), coco_folders.SIGNATURE),
    "cvat": _Format("CVAT", cvat.read, (".xml",), cvat.SIGNATURE),
    "voc": _Format("VOC", voc.read, (".xml",), voc.SIGNATURE),
    "yolo": _Format("YOLO", yolo.read),
}
NAMES = ", ".join(sorted(each.name for each in _FORMATS.values()))


def find(listing: Listing, eval_only: bool = False) -> Files:
    found: dict[str, list[str]] = {}
    suffixes = {suffix for each in _FORMATS.values() for suffix in each.suffixes}
    for path in progress.over(listing.with_suffix(*suffixes), "Looking at files"):
        is_needed = not (eval_only and listing.split_of(path) == "train")
        if data_format := _format_of(path, is_needed):
            found.setdefault(data_format, []).append(path)
    if of_yolo := yolo.find(listing):
        found["yolo"] = of_yolo
    return found


def _format_of(path: str, is_needed: bool) -> str | None:
    if not files.is_file(path):
        return None
    ends = text.ends_of(path)
    if is_needed and not ends.strip() and not path.lower().endswith(".csv"):
        text.read_text(Path(path))  # It names the fault of a file that cannot be read.
        raise UserError(f"{path} is empty.", advice="Export it again, or give --ignore_files.")
    for data_format, each in _FORMATS.items():
        if each.signature and path.lower().endswith(each.suffixes) and each.signature.search(ends):
            return data_format
    return None


def read(listing: Listing, present: Files, request: Request) -> Reading[Objects]:
    """Reads the format that is asked for, or else the only one. There must be one.

    Args:
        listing: The data folder.
        present: What `find` has returned.
        request: Its `data_format` sets the files of all other formats aside.
    """
    data_format = request.data_format.partition("_")[0]  # "yolo_keypoints" is a kind of "yolo".
    if data_format == "auto":
        if len(present) > 1:
            raise conflict_error(listing, present)
        [data_format] = present
    chosen = _FORMATS[data_format]
    reading = chosen.read(listing, present.get(data_format, []), request)
    if not reading.records:
        raise UserError(
            f"{listing.root} holds no {chosen.name} annotations.", advice="Check --data_dir."
        )
    others = [path for other, paths in present.items() if other != data_format for path in paths]
    return reading.passing_over(others)


def conflict_error(listing: Listing, present: Files) -> UserError:
    held = " and ".join(f"{_name(each)} ({paths[0]})" for each, paths in present.items())
    flags = " or ".join(f"--data_format {each}" for each in present)
    return UserError(f"{listing.root} holds annotations as {held}.", advice=f"Choose with {flags}.")


def _name(data_format: str) -> str:
    return _FORMATS[data_format].name if data_format in _FORMATS else data_format

"""Finds the COCO files of a folder, and the images that they name."""

import collections
import os
import re
from collections.abc import Mapping
from pathlib import Path

from official.datasets import folders
from official.datasets.formats import coco, objects, pictures
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.objects import Annotations, Request
from official.datasets.listing import Listing
from official.errors import UserError

# The names of COCO's files for tasks other than detection begin like this.
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")
_DATUMARO_LABELS = "labels_"  # Beside another COCO file, such a one labels whole images.
_SEARCH_DEPTH = 3  # Annotation files are looked for in the root and in three levels below it.
_MOST_FILES_IN_A_FOLDER = 100  # More are one for each image, as LabelMe writes them.
_SNIFFED_BYTES = 64 * 1024
_COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')


def is_present(listing: Listing) -> bool:
    return bool(_coco_files(listing))


def read_splits(listing: Listing, request: Request) -> dict[str, Annotations]:
    """Returns the annotations under "train", "eval" or both, with their images' paths."""
    files = dict(request.named_files)
    if request.searches:
        files = _choose_files(listing, request.named_files)
    index = ImageIndex(listing)
    splits = {}
    for use, path in request.wanted(files).items():
        annotations = splits[use] = coco.read(path, request.with_masks)
        names = [picture.file_name for picture in annotations.pictures]
        pictures.place(annotations, index.find(names, path), request.skip_bad_files)
    return objects.marking_test(splits, [_split_of(listing, path) for path in files.values()])


def _split_of(listing: Listing, path: Path) -> str | None:
    is_inside = path.is_relative_to(listing.root)
    return listing.split_of(path) if is_inside else folders.split_named(path.name)


def _choose_files(listing: Listing, named: Mapping[str, Path]) -> dict[str, Path]:
    """Adds to the `named` files those for the other use, by the words in their paths."""
    by_split = collections.defaultdict(list)
    for path in _coco_files(listing):
        if path not in named.values():
            by_split[listing.split_of(path)].append(path)
    chosen = dict(named)
    for use, candidates in folders.by_use(by_split).items():
        if use not in named and len(candidates) > 1:
            raise UserError(
                f"Both {candidates[0]} and {candidates[1]} could be meant.",
                advice=f"Name one with --{use}_annotations.",
            )
        chosen.setdefault(use, candidates[0])
    return chosen


def _coco_files(listing: Listing) -> list[Path]:
    paths = [
        Path(path)
        for path in listing.with_suffix(".json")
        if listing.relative(path).count(os.sep) <= _SEARCH_DEPTH
    ]
    neighbours = collections.Counter(path.parent for path in paths)
    files = [
        path
        for path in paths
        if neighbours[path.parent] <= _MOST_FILES_IN_A_FOLDER and _may_be_coco(path)
    ]
    return [path for path in files if not path.name.lower().startswith(_DATUMARO_LABELS)] or files


def _may_be_coco(path: Path) -> bool:
    """Looks for one of COCO's keys at the two ends of a file, which is too large to parse here."""
    if path.name.lower().startswith(_OTHER_TASKS):
        return False
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
            file.seek(max(path.stat().st_size - _SNIFFED_BYTES, 0))
            tail = file.read()
    except OSError:
        return True  # The reader names the fault.
    # Without their zero bytes, the keys read the same in UTF-16 as in UTF-8.
    ends = (head + tail).replace(b"\0", b"")
    if not ends.strip():
        return True  # An empty file may be a failed export, which the reader should report.
    return _COCO_KEY.search(ends) is not None

"""Chooses among the COCO files of a folder, and finds the images that they name."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from official.datasets import split_names
from official.datasets.formats import coco
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading, Record
from official.datasets.formats.objects import Objects, Request
from official.datasets.listing import Listing
from official.errors import UserError

SIGNATURE = re.compile(rb'(?s)\A[^\[{]*\{.*?"((images|annotations)"\s*:\s*\[|image_id")')

# The names of COCO's files for tasks other than detection begin like this.
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")


def read(listing: Listing, paths: Sequence[str], request: Request) -> Reading[Objects]:
    """Reads only the splits that are needed, since a file may take a minute."""
    split_by_use = {
        use: _split_for(use, listing.split_of_file(path))
        for use, path in request.named_files.items()
    }
    found = [path for path in paths if Path(path) not in request.named_files.values()]
    by_use, passed_over = _choose(listing, found, request.named_files)
    needed = split_names.needed(by_use, request.eval_only)

    index = ImageIndex(listing)
    records = []
    for use, path in ((use, path) for use, of_use in needed.items() for path in of_use):
        annotations = coco.read(Path(path), request.with_masks)
        images = index.find([picture.file_name for picture in annotations.pictures], path)
        files, split = [path], split_by_use.get(use)
        for picture, image in zip(annotations.pictures, images, strict=True):
            objects = Objects(picture, annotations.categories)
            records.append(Record(image or picture.file_name, objects, files, split, not image))
    passed_over += [path for use in by_use.keys() - needed.keys() for path in by_use[use]]
    return Reading("COCO", records, passed_over=passed_over)


def _split_for(use: str, own_split: str | None) -> str:
    if use == "train":
        return "train"
    return "test" if own_split == "test" else "val"


def _choose(
    listing: Listing, paths: Sequence[str], named: Mapping[str, Path]
) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the files for "train" and "eval", and those that are known to be of no use."""
    passed_over = [path for path in paths if _is_for_another_task(path, paths)]
    by_split: dict[str | None, list[str]] = {}
    for path in paths:
        split = listing.split_of(path)
        if ("eval" if split in split_names.EVAL_NAMES else "train") in named:
            passed_over.append(path)
        elif path not in passed_over:
            by_split.setdefault(split, []).append(path)

    by_use = split_names.by_use(by_split)
    for use, of_use in by_use.items():
        first_in_folder: dict[str, str] = {}
        for path in of_use:  # Files in different folders add up, and two in one conflict.
            if (first := first_in_folder.setdefault(os.path.dirname(path), path)) != path:
                raise UserError(
                    f"Both {first} and {path} could be meant.",
                    advice=f"Name one with --{use}_annotations.",
                )
    return by_use | {use: [str(path)] for use, path in named.items()}, passed_over


def _is_for_another_task(path: str, all_paths: Sequence[str]) -> bool:
    """Datumaro writes the labels of whole images to labels_X.json, beside instances_X.json."""
    folder, name = os.path.split(path)
    if name.startswith("labels_"):
        return os.path.join(folder, name.replace("labels_", "instances_", 1)) in all_paths
    return name.lower().startswith(_OTHER_TASKS)

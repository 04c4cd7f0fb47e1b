"""Takes the first of COCO, YOLO and VOC that a folder has, and splits it as that reader did."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from official.datasets import folders, split_names, text
from official.datasets.formats import (
    coco_folders,
    object_splits,
    pictures,
    shapes,
    voc,
    yolo,
    yolo_layout,
    yolo_names,
)
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Record
from official.datasets.formats.objects import Annotations, Objects, Request
from official.datasets.listing import Account, Listing
from official.errors import UserError

Records = list[Record[Objects]]
Found = tuple[dict[str, Records], bool]  # Those of each use, and whether "eval" is a test split.

_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff")
_COCO_KEY = re.compile(rb'\A\s*\Z|"(images|annotations|categories)"\s*:\s*\[')
_SEARCH_DEPTH = 3
_MOST_FILES_IN_A_FOLDER = 100


def find(listing: Listing, request: Request) -> tuple[dict[str, Annotations], Account]:
    name = request.data_format
    if name == "auto":
        name = "coco" if _coco_files(listing) else "yolo" if yolo.find(listing) else "voc"
    read = {"coco": _read_coco, "yolo": _read_yolo}.get(name, _read_voc)
    by_use, is_test = read(listing, request)
    by_use = {
        use: each for use, each in split_names.needed(by_use, request.eval_only).items() if each
    }
    if not by_use:
        raise UserError(f"{listing.root} holds no annotations.", advice="Check --data_dir.")

    splits = {}
    for use, records in by_use.items():
        splits[use] = object_splits.joined(records, is_test and use == "eval")
        pictures.measure(splits[use], request.skip_bad_files)
    return splits, account_of(listing, name.upper(), splits)


def account_of(listing: Listing, name: str, splits: Mapping[str, Annotations]) -> Account:
    used = {use: [[p.file_name for p in each.pictures], each.files] for use, each in splits.items()}
    return listing.account(name, used)


def _coco_files(listing: Listing) -> list[str]:
    paths = listing.with_suffix(".json")
    paths = [path for path in paths if listing.relative(path).count(os.sep) <= _SEARCH_DEPTH]
    neighbours = collections.Counter(map(os.path.dirname, paths))
    files = [
        path
        for path in paths
        if neighbours[os.path.dirname(path)] <= _MOST_FILES_IN_A_FOLDER
        and not os.path.basename(path).lower().startswith(_OTHER_TASKS)
        and _COCO_KEY.search(text.ends_of(path))
    ]
    return [p for p in files if not os.path.basename(p).lower().startswith("labels_")] or files


def _read_coco(listing: Listing, request: Request) -> Found:
    """A file was of one split, wherever its images lay."""
    by_split: dict[str | None, Path] = {}
    for path in map(Path, _coco_files(listing) if request.searches else []):
        if path not in request.named_files.values():
            by_split.setdefault(listing.split_of(path), path)
    files = split_names.by_use(by_split) | dict(request.named_files)
    records = coco_folders.read(
        listing, [], dataclasses.replace(request, named_files=files)
    ).records
    by_use = {
        "train": [record for record in records if record.split == "train"],
        "eval": [record for record in records if record.split != "train"],
    }
    is_test = any(record.split == "test" for record in records)
    return {use: by_use[use] for use in files}, is_test


def _read_yolo(listing: Listing, request: Request) -> Found:
    """Without `kpt_shape`, long lines were polygons. A split without labels was left out."""
    index = ImageIndex(listing)
    label_files = yolo.label_files_by_image(listing, index)
    layout = yolo_layout.find(listing, index, request.named_files.get("train"), list(label_files))
    images = layout.images
    name_files = yolo_names.files(listing)
    listing = listing.without(
        p for p in name_files if layout.config or not text.read_lines(Path(p))
    )
    if not layout.config and (lists := _darknet_lists(listing, index)):
        images = {s: yolo_layout.images_of(path, listing, index) for s, path in lists.items()}

    as_polygons = dataclasses.replace(request, data_format="yolo_polygons")
    by_use = {
        use: yolo.read_records(listing, {None: of_use}, label_files, layout, as_polygons)
        for use, of_use in split_names.needed(split_names.by_use(images), request.eval_only).items()
        if any(image in label_files for image in of_use)
    }
    return by_use, split_names.has_only_test(images)


def _darknet_lists(listing: Listing, index: ImageIndex) -> dict[str | None, str]:
    """Files such as train.txt and test.txt that name the images, if each use has one."""
    by_split = collections.defaultdict(list)
    for path in map(Path, listing.with_suffix(".txt")):
        if split_names.is_split(path.stem) and any(map(index.has, text.read_lines(path)[:1])):
            by_split[split_names.split_named(path.stem)].append(str(path))
    used = split_names.only_used(by_split)
    lists = {split: paths[0] for split, paths in used.items() if len(paths) == 1}
    return lists if len(lists) == 2 else {}


def _read_voc(listing: Listing, request: Request) -> Found:
    index, xml_files = ImageIndex(listing), listing.with_suffix(".xml")
    lists = _voc_lists(listing)
    files: dict[str | None, list[str]] = collections.defaultdict(list)
    for split, path in split_names.only_used(lists).items():
        files[split] = _listed(Path(path), xml_files)
    for path in xml_files if not lists else ():
        files[listing.split_of(os.path.dirname(path))].append(path)

    annotations = {
        use: [voc.read_file(path, index, _first_boxes) for path in filter(_is_voc, paths)]
        for use, paths in split_names.needed(split_names.by_use(files), request.eval_only).items()
    }
    named = list(files)
    if not lists and list(annotations) == ["train"]:  # The images' folders may tell the splits.
        by_folder = collections.defaultdict(list)
        for annotation in annotations["train"]:
            folder = os.path.dirname(annotation.image or annotation.file)
            by_folder[listing.split_of(folder) or "train"].append(annotation)
        annotations, named = split_names.by_use(dict(by_folder.items())), list(by_folder)
    by_use = {use: shapes.as_records(each, request.with_masks) for use, each in annotations.items()}
    return by_use, split_names.has_only_test(named)


def _is_voc(path: str) -> bool:
    with contextlib.suppress(UserError):
        return text.read_xml(Path(path)).tag == "annotation"
    return True  # The reader names the fault.


def _first_boxes(root: Element) -> voc.Boxes:
    return [(each, box) for each in root.findall("object") for box in each.findall("bndbox")[:1]]


def _voc_lists(listing: Listing) -> dict[str | None, str]:
    by_split: dict[str | None, str] = {}
    for path in listing.with_suffix(".txt"):
        folder, name = os.path.split(path.lower())
        stem = name.removesuffix(".txt")
        if folder.endswith("imagesets/main") and (split_names.is_split(stem) or stem == "trainval"):
            by_split[split_names.split_named(stem)] = path
    if "train" not in by_split and None in by_split:
        by_split.pop("val", None)  # It is a part of "trainval".
    return by_split


def _listed(list_file: Path, paths: Sequence[str]) -> list[str]:
    by_stem = {folders.plain(Path(path).stem).lower(): path for path in paths}
    listed = []
    for line in text.read_lines(list_file):
        name = folders.plain(line).lower()
        path = by_stem.get(name) or by_stem.get(os.path.splitext(name)[0])
        if path is None:
            raise UserError(f"{list_file} names {line}, which has no XML file.")
        listed.append(path)
    return list(dict.fromkeys(listed))

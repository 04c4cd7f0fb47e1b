"""Reads Pascal VOC's boxes: an XML file for each image, as LabelImg and Roboflow write them too.

Those tools give the edges of a box. VOC's own files, which name their database, give its first and
its last pixel, counted from 1.
"""

import collections
import functools
import math
import os
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from official.datasets import folders, progress, text
from official.datasets.formats import objects, pictures
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.objects import Annotations, Box, Picture, Request, Thing
from official.datasets.listing import Listing
from official.errors import UserError

_LISTS = os.path.join("imagesets", "main")  # The folder of train.txt and val.txt.
_FILES_SNIFFED = 20
_LARGEST_NUMBER = 1e300  # The difference of two must be finite.
_VOC_DATABASE = re.compile(r"The VOC20\d\d Database")


class _Object(NamedTuple):
    name: str  # That of its class.
    box: Box
    is_difficult: bool
    degrees: float  # By which CVAT has turned the box.


class _Document(NamedTuple):
    file_name: str
    size: tuple[int, int] | None  # Height and width.
    objects: list[_Object]
    counts_from_one: bool


def is_present(listing: Listing) -> bool:
    return any(map(_is_voc, listing.with_suffix(".xml")[:_FILES_SNIFFED]))


def read_splits(listing: Listing, request: Request) -> dict[str, Annotations]:
    """Returns the annotations under "train", "eval" or both, with their images' paths."""
    index = ImageIndex(listing)
    lists_by_split = _lists(listing)
    lists = request.wanted(folders.by_use(lists_by_split))
    split_names: Container[str | None]
    if lists:
        split_names = lists_by_split
        xml_files = listing.with_suffix(".xml")
        files_by_use = {use: _listed(Path(path), xml_files) for use, path in lists.items()}
    else:
        split_names = files_by_split = _by_own_folder(listing)
        files_by_use = folders.by_use(files_by_split)

    documents_by_use = {}
    for use, paths in request.wanted(files_by_use).items():
        parsed = {path: _parse(path) for path in progress.over(paths, "Reading annotations")}
        documents_by_use[use] = {path: document for path, document in parsed.items() if document}

    if not lists and list(documents_by_use) == ["train"]:
        split_names = by_split = _by_folder_of_image(documents_by_use["train"], listing, index)
        documents_by_use = folders.by_use(by_split)

    # The files give no ids, so the names are numbered in order, from 1.
    all_documents = [d for documents in documents_by_use.values() for d in documents.values()]
    names = sorted({each.name for document in all_documents for each in document.objects})
    ids = {name: number for number, name in enumerate(names, start=1)}

    splits = {}
    for use, documents in request.wanted(documents_by_use).items():
        if documents:
            annotations = splits[use] = _annotations(documents, ids, lists.get(use))
            images = [_image_of(path, document, index) for path, document in documents.items()]
            pictures.place(annotations, images, request.skip_bad_files)
    return objects.marking_test(splits, split_names)


def _lists(listing: Listing) -> dict[str | None, str]:
    """VOC's own lists of each split's files."""
    by_split: dict[str | None, str] = {}
    for path in listing.with_suffix(".txt"):
        folder, name = os.path.split(path.lower())
        stem = name.removesuffix(".txt")
        if folder.endswith(_LISTS) and stem in (*folders.TRAIN_NAMES, *folders.EVAL_NAMES):
            if (other := by_split.setdefault(folders.split_named(stem), path)) != path:
                raise UserError(
                    f"Both {other} and {path} could be meant.", advice="Give --data_dir one set."
                )
        elif folder.endswith(_LISTS) and stem == "trainval":
            by_split[None] = path
    if "train" not in by_split and None in by_split:
        by_split.pop("val", None)  # It is a part of "trainval".
    return by_split


def _by_own_folder(listing: Listing) -> dict[str | None, list[str]]:
    by_split = collections.defaultdict(list)
    for path in listing.with_suffix(".xml"):
        by_split[listing.split_of(os.path.dirname(path))].append(path)
    return by_split


def _by_folder_of_image(
    documents: Mapping[str, _Document], listing: Listing, index: ImageIndex
) -> dict[str | None, dict[str, _Document]]:
    """One folder of annotations may serve both images/train and images/val."""
    split_of = functools.cache(listing.split_of)
    by_split: dict[str | None, dict[str, _Document]] = collections.defaultdict(dict)
    for path, document in documents.items():
        image = _image_of(path, document, index) or path
        by_split[split_of(os.path.dirname(image)) or "train"][path] = document
    return by_split


def _listed(list_file: Path, paths: Sequence[str]) -> list[str]:
    by_stem = collections.defaultdict(list)
    for path in paths:
        by_stem[folders.plain(Path(path).stem).lower()].append(path)
    listed = []
    for line in text.read_lines(list_file):
        name = folders.plain(line).lower()
        matches = by_stem.get(name) or by_stem.get(os.path.splitext(name)[0], [])
        if len(matches) != 1:
            raise UserError(f"{list_file} names {line}, which has {len(matches)} XML files, not 1.")
        listed += matches
    return list(dict.fromkeys(listed))


def _image_of(path: str, document: _Document, index: ImageIndex) -> str | None:
    """Files get renamed in pairs, which leaves the name inside the XML stale."""
    if image := index.partner_of(path):
        return image
    stem = Path(path).stem
    [image] = index.find([stem if index.has(stem) else document.file_name], path)
    return image


def _annotations(
    documents: Mapping[str, _Document], ids: Mapping[str, int], list_file: str | None
) -> Annotations:
    annotated = []
    for path, document in documents.items():
        things = []
        for number, (name, box, is_difficult, degrees) in enumerate(document.objects, start=1):
            id = f"{os.path.basename(path)}#{number}"
            thing = Thing(id, ids[name], box, is_difficult=is_difficult)
            things.append(thing.rotated(degrees) if degrees else thing)
        annotated.append(
            Picture(document.file_name, document.size, things, document.counts_from_one)
        )
    categories = {ids[name]: name for d in documents.values() for name, *_ in d.objects}
    folder = os.path.commonpath({os.path.dirname(path) for path in documents}) or "."
    return Annotations(
        folder, annotated, categories, list(documents), [list_file] if list_file else []
    )


def _is_voc(path: str) -> bool:
    try:
        return text.read_xml(Path(path)).tag == "annotation"
    except UserError:
        return False


def _parse(path: str) -> _Document | None:
    """Returns None for XML of another kind."""
    root = text.read_xml(Path(path))
    if root.tag != "annotation":
        return None
    try:
        height, width = (round(_number(root, f"size/{side}", "0")) for side in ("height", "width"))
        found = [_parse_object(element) for element in root.findall("object")]
    except ValueError as error:
        raise UserError(f"{path} cannot be used, as {error}.", advice="Fix it.") from None
    file_name = (root.findtext("filename") or "").strip() or Path(path).stem
    size = (height, width) if height and width else None
    is_of_voc = _VOC_DATABASE.search(root.findtext("source/database") or "")
    return _Document(file_name, size, found, counts_from_one=bool(is_of_voc))


def _parse_object(element: Element) -> _Object:
    name = folders.class_name(element.findtext("name") or "")
    if not name:
        raise ValueError("an object has no <name>")
    corners = ("xmin", "ymin", "xmax", "ymax")
    left, top, right, bottom = (_number(element, f"bndbox/{corner}") for corner in corners)
    # A box that was drawn from right to left is the same box.
    box = (min(left, right), min(top, bottom), abs(right - left), abs(bottom - top))
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    rotation = element.find("attributes/attribute[name='rotation']")
    degrees = 0 if rotation is None else _number(rotation, "value", "0")
    return _Object(name, box, is_difficult, degrees)


def _number(element: Element, tag: str, default: str = "") -> float:
    content = (element.findtext(tag) or "").strip() or default
    try:
        number = float(content.replace(",", "."))
    except ValueError:
        number = math.nan
    if not abs(number) < _LARGEST_NUMBER:
        raise ValueError(f"<{tag}> is {content[:40]!r}, which is not a number")
    return number

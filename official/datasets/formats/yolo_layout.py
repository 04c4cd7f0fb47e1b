"""Finds the images and the splits of a YOLO data set: in its `data.yaml`, or by its folders.

The paths in that file are those of its author's machine, so only their ends count.
"""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from official import files
from official.datasets import folders, split_names, tables, text
from official.datasets.formats import name_lists
from official.datasets.formats.image_index import ImageIndex
from official.datasets.listing import Listing
from official.errors import UserError

_SEARCH_DEPTH = 2
_MAX_PATH_PARTS = 100  # Each of a path's ends is looked for.
_HAS_NAMES = re.compile(r"""(^|[{,\r])[^\S\r\n]*["']?names["']?\s*:""", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Layout:
    images: dict[str | None, list[str]]  # By the name of the split.
    config: str | None = None  # The path of the YAML file, which gives all the rest.
    names: Mapping[int, str] = dataclasses.field(default_factory=dict)
    files: Sequence[str] = ()  # That file, and the lists of images that it names.
    has_keypoints: bool = False  # They follow each box, and are not used.


def config_files(listing: Listing) -> list[str]:
    """The YAML files that name classes."""
    return [
        path
        for path in listing.with_suffix(".yaml", ".yml")
        if listing.relative(path).count(os.sep) <= _SEARCH_DEPTH
        and _HAS_NAMES.search(text.read_text(Path(path)))
    ]


def find(
    listing: Listing, index: ImageIndex, named: Path | None, labelled: Sequence[str]
) -> Layout:
    """`named` is the YAML file that the user chose, and `labelled` the images that have labels."""
    candidates = [str(named)] if named else config_files(listing)
    if len(candidates) > 1:
        raise UserError(
            f"Both {candidates[0]} and {candidates[1]} could be meant.",
            advice="Name one with --train_annotations.",
        )
    if not candidates:
        return Layout(_by_folder(listing, labelled))

    [path] = candidates
    config = text.read_yaml(Path(path))
    if not isinstance(config, dict):
        raise UserError(f"{path} must have the keys train, val and names.", advice="Fix it.")
    entries = {
        split_names.split_named(key): config[key] for key in config if _is_split(key, config)
    }
    used_files = [path]
    images: dict[str | None, list[str]] = {}
    for split, entry in split_names.only_used(entries).items():
        places = [_resolve(each, config.get("path"), path, listing) for each in _as_list(entry)]
        used_files += filter(files.is_file, places)
        found = (image for place in places for image in images_of(place, listing, index))
        paths = list(dict.fromkeys(found))
        # Many examples evaluate on their training images. A part of those is then held out.
        if paths and paths != images.get("train"):
            images[split] = paths
    images = images or _by_folder(listing, labelled)
    return Layout(images, path, _names_in_config(config, path), used_files, "kpt_shape" in config)


def with_listed_backgrounds(layout: Layout, listing: Listing, index: ImageIndex) -> Layout:
    """Darknet's train.txt may name, among the others, images from a folder without any labels."""
    images = {split: dict.fromkeys(paths) for split, paths in layout.images.items()}
    known = {image for paths in images.values() for image in paths}
    for path in filter(name_lists.split_listed_by, listing.with_suffix(*name_lists.SUFFIXES)):
        names = [line.name for line in name_lists.read(path, index.has)]
        listed = list(filter(None, index.unclaimed().find(names, path)))
        for of_split in images.values():
            if not of_split.keys().isdisjoint(listed):
                of_split.update(dict.fromkeys(image for image in listed if image not in known))
                known.update(listed)
    return dataclasses.replace(layout, images={s: list(paths) for s, paths in images.items()})


def _is_split(key: Any, config: Mapping[str, Any]) -> bool:
    is_null = config[key] in ("", "~", "null", "None", [])
    return key in (*split_names.TRAIN_NAMES, *split_names.EVAL_NAMES) and not is_null


def _as_list(entry: Any) -> list[Any]:
    return entry if isinstance(entry, list) else [entry]


def _resolve(entry: Any, root: Any, config_file: str, listing: Listing) -> str:
    """The folder or the list inside the data folder that has the longest end of root/entry."""
    if not isinstance(entry, str):
        raise UserError(
            f"A split in {config_file} must be a path or a list of paths.", advice="Fix it."
        )
    beside = Path(config_file).parent
    near = [beside, listing.root] if beside.is_relative_to(listing.root) else [listing.root]
    below = folders.folders_in(listing.root)  # The file may lie beside the data set's own folder.
    root_parts = _parts(root) if isinstance(root, str) else []
    if len(root_parts) + len(_parts(entry)) > _MAX_PATH_PARTS:
        raise UserError(
            f"A path in {config_file} has more than {_MAX_PATH_PARTS} parts.", advice="Fix it."
        )
    for ending in _endings(root_parts, _parts(entry)):
        found_near, found_below = (
            [place for base in bases if files.exists(place := base.joinpath(*ending))]
            for bases in (near, below)
        )
        if len(found_below) > 1 and not found_near:
            raise UserError(
                f"{entry} in {config_file} could be {found_below[0]} or {found_below[1]}.",
                advice="Give the file a `path`.",
            )
        if found := found_near + found_below:
            return str(found[0])
    raise UserError(
        f"{config_file} names {entry}, which is not in the data folder.", advice="Fix the path."
    )


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", path.strip()) if part not in ("", ".", "..")]


def _endings(root: list[str], entry: list[str]) -> Iterator[list[str]]:
    """The ends of a path, from the longest."""
    for start in range(len(root) + 1):
        yield root[start:] + entry
    for start in range(1, len(entry)):
        if split_names.split_named(entry[start - 1]) and not any(
            map(split_names.split_named, entry[start:])
        ):
            return  # Of "val/images", the end "images" could be another split's.
        yield entry[start:]


def images_of(place: str, listing: Listing, index: ImageIndex) -> list[str]:
    """Those in a folder, or those that a list names."""
    if files.is_dir(place):
        folder = os.path.join(os.path.normpath(place), "").removeprefix("./")
        return [
            path for path in listing.with_suffix(*folders.IMAGE_SUFFIXES) if path.startswith(folder)
        ]
    names = text.read_lines(Path(place))
    images = index.find(names, place)
    if None in images:
        missing = names[images.index(None)]
        raise UserError(f"{place} names {missing}, which is not in the data folder.")
    return list(filter(None, images))


def _by_folder(listing: Listing, labelled: Sequence[str]) -> dict[str | None, list[str]]:
    """Takes the images of each folder in which some have labels."""
    labelled_folders = set(map(os.path.dirname, labelled))
    by_split = collections.defaultdict(list)
    for path in listing.with_suffix(*folders.IMAGE_SUFFIXES):
        if (folder := os.path.dirname(path)) in labelled_folders:
            by_split[listing.split_of(folder)].append(path)
    return by_split


def _names_in_config(config: Mapping[str, Any], path: str) -> dict[int, str]:
    entry = config.get("names")
    numbered = dict(enumerate(entry)) if isinstance(entry, list) else entry
    message = f"`names` in {path} must be a list of names, or map numbers to names. Fix it."
    if not isinstance(numbered, dict):
        raise UserError(message)
    names = {}
    for key, name in numbered.items():
        number = tables.whole_number(str(key))
        if number is None or not isinstance(name, str):
            raise UserError(message)
        names[number] = folders.class_name(name) or str(number)
    count = config.get("nc")
    if isinstance(count, str) and tables.whole_number(count) not in (None, len(names)):
        raise UserError(
            f"{path} has nc: {count}, but {len(names)} names.", advice="Make them agree."
        )
    return names

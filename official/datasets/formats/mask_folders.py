"""Finds which folders hold images and which their masks, by the words in their names."""

import collections
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from official.datasets import split_names
from official.datasets.formats import mask_names, mask_pairs
from official.datasets.formats.mask_pairs import Files
from official.errors import UserError

_ROLE_WORDS = (*mask_names.IMAGE_WORDS, *mask_names.MASK_WORDS)
_SPLIT_WORDS = (*split_names.TRAIN_NAMES, *split_names.EVAL_NAMES)
# As in "trainannot".
_JOINED = re.compile(rf"(?i)^({'|'.join(_SPLIT_WORDS)})(?=({'|'.join(_ROLE_WORDS)})$)")
_MAX_NEIGHBOURS_TRIED = 16


class Match(NamedTuple):
    """Images, and the masks that belong to them."""

    images: Files
    masks: Files
    beside: Sequence[Files] = ()  # Folders beside the masks whose names tell nothing.


class _Place(NamedTuple):
    """What the folders above a file say of it."""

    split: str | None
    role: str | None  # "images", "masks", or "other" if a flag has chosen another folder.
    folder: str  # The one that gave the role, or else the file's own.


def find(
    paths: Sequence[str], root: str, images_dir: str | None, masks_dir: str | None
) -> dict[str | None, list[Match]]:
    """Returns the matches of the splits that `split_names.by_use` takes, by their names.

    Args:
        paths: All image files in the data folder.
        root: That folder.
        images_dir: The name of the images' folders, or the end of their path. By default, any
            with a word such as "images".
        masks_dir: Likewise.

    Raises:
        UserError: Two folders could be meant.
    """
    if not paths:
        return {}
    names = _Names(paths, root, {"images": images_dir, "masks": masks_dir})
    by_split: dict[str | None, dict[_Place, list[str]]] = collections.defaultdict(dict)
    for path in paths:
        place = names.place_of(path)
        by_split[place.split].setdefault(place, []).append(path)
    names.check_flags(place for places in by_split.values() for place in places)

    for match in (_in_folders_apart, *([] if masks_dir else [_in_one_folder])):
        if matches := _of_used_splits({split: match(each) for split, each in by_split.items()}):
            return matches
    return {}


def check_no_other_masks(matches: Iterable[Match]) -> None:
    """A folder called "mask" may hold the field of view, and the one beside it the labels."""
    for images, masks, beside in matches:
        for other in beside:
            if other.folder != images.folder and mask_pairs.belong_together(images, other):
                raise _conflict_error([masks.folder, other.folder], "masks")


def _conflict_error(candidates: Sequence[str], role: str) -> UserError:
    *others, last = candidates
    flags = " or ".join(f"--{role}_dir {os.path.basename(folder)}" for folder in candidates)
    return UserError(
        f"{', '.join(others)} and {last} could each be the {role}.", advice=f"Give {flags}."
    )


def _of_used_splits(by_split: dict[str | None, Iterator[Match]]) -> dict[str | None, list[Match]]:
    """Only the splits that are used are matched, so that faults in the others do no harm."""
    found = {}
    for candidates in (("train", None), split_names.EVAL_NAMES):
        for split in candidates:
            if matches := list(by_split.get(split, ())):
                found[split] = matches
                break
    return found


class _Names:
    """Reads the split and the role of a file from the names of the folders above it."""

    def __init__(self, paths: Sequence[str], root: str, chosen: dict[str, str | None]) -> None:
        self._root = root
        self._chosen = {role: name for role, name in chosen.items() if name}
        # A folder around everything may be called "test_run" or "segmentation".
        self._wrapper = os.path.commonpath(set(map(os.path.dirname, paths)))
        self._of_folder = functools.cache(self._read_folder)

    def place_of(self, path: str) -> _Place:
        folder, name = os.path.split(path)
        place = self._of_folder(folder)
        if place.split is None and name.lower().startswith(_SPLIT_WORDS):  # train-labels.tif
            word = mask_names.strip_word(os.path.splitext(name)[0].lower(), _ROLE_WORDS)
            if split_names.is_split(word):
                return place._replace(split=split_names.split_named(word))
        return place

    def check_flags(self, places: Iterable[_Place]) -> None:
        for role in self._chosen.keys() - {place.role for place in places}:
            raise UserError(
                f"No folder in {self._root} is called {self._chosen[role]} and holds images.",
                advice=f"Check --{role}_dir.",
            )

    def _read_folder(self, folder: str) -> _Place:
        if PurePath(folder) == PurePath(self._root):
            return _Place(None, None, folder)
        above = self._of_folder(os.path.dirname(folder))
        name = _JOINED.sub(r"\1_", os.path.basename(folder))
        is_wrapper = len(folder) <= len(self._wrapper)
        split = (
            None if is_wrapper and not split_names.is_split(name) else split_names.split_named(name)
        )
        split = split or above.split

        for role, chosen in self._chosen.items():
            if _ends_with(folder, chosen):
                return _Place(split, role, folder)
        role_by_name = None if is_wrapper else mask_names.role(name)
        # Below "masks", "volume_3" is a part of them. Below "raw", "masks" is not.
        is_plain_word = all(word in _ROLE_WORDS + _SPLIT_WORDS for word in split_names.words(name))
        overrules = is_plain_word and above.role not in self._chosen
        if role_by_name and (above.role is None or overrules):
            is_passed_over = role_by_name in self._chosen
            return _Place(split, "other" if is_passed_over else role_by_name, folder)
        return _Place(split, above.role, above.folder if above.role else folder)


def _ends_with(folder: str, chosen: str) -> bool:
    """A name such as "masks" also fits train_masks and val_masks."""
    wanted = [part.lower() for part in PurePath(chosen).parts if part != ".."]
    parts = [part.lower() for part in PurePath(os.path.abspath(folder)).parts]
    if parts[-len(wanted) :] == wanted:
        return True
    without_split = [word for word in split_names.words(parts[-1]) if word not in _SPLIT_WORDS]
    return (
        len(wanted) == 1 and bool(without_split) and without_split == split_names.words(wanted[0])
    )


def _in_folders_apart(places: dict[_Place, list[str]]) -> Iterator[Match]:
    by_role = collections.defaultdict(list)
    for place, paths in places.items():
        by_role[place.role].append(Files(place.folder, paths))
    named = _Neighbours(by_role["images"])
    unnamed = _unnamed_by_parent(by_role[None])

    matches_by_images = collections.defaultdict(list)
    for masks in by_role["masks"]:
        beside = unnamed.get(os.path.dirname(masks.folder), [])[:_MAX_NEIGHBOURS_TRIED]
        candidates = named.nearest(masks.folder) or beside
        if match := _the_one([Match(images, masks) for images in candidates], "images"):
            matches_by_images[match.images.folder].append(match)

    for conflicts in matches_by_images.values():
        match = _the_one(conflicts, "masks") or conflicts[0]
        beside = unnamed.get(os.path.dirname(match.masks.folder), [])[:_MAX_NEIGHBOURS_TRIED]
        yield match._replace(beside=beside)


def _the_one(matches: list[Match], role: str) -> Match | None:
    """Of matches that differ in the folder of `role`, returns the one whose files pair."""
    if len(matches) > 1:
        matches = [
            match for match in matches if mask_pairs.belong_together(match.images, match.masks)
        ]
    if len(matches) > 1:
        raise _conflict_error([getattr(match, role).folder for match in matches[:4]], role)
    return matches[0] if matches else None


class _Neighbours:
    """Finds the images' folders that are nearest to a folder of masks."""

    def __init__(self, candidates: list[Files]) -> None:
        self._by_rest = collections.defaultdict(list)
        self._by_ancestor = collections.defaultdict(list)
        for files in candidates:
            self._by_rest[_without_role_words(files.folder)].append(files)
            for ancestor in _ancestors(files.folder):
                self._by_ancestor[ancestor].append(files)

    def nearest(self, folder: str) -> list[Files]:
        """case1_masks has case1_images, whatever else lies beside it."""
        related = (self._by_ancestor.get(ancestor) for ancestor in _ancestors(folder))
        return self._by_rest.get(_without_role_words(folder)) or next(filter(None, related), [])


def _ancestors(folder: str) -> Iterator[str]:
    while (parent := os.path.dirname(folder)) != folder:
        yield parent
        folder = parent


def _without_role_words(folder: str) -> tuple[str, ...]:
    return tuple(word for word in re.split(r"[\W_]+", folder.lower()) if word not in _ROLE_WORDS)


def _unnamed_by_parent(unnamed: list[Files]) -> dict[str, list[Files]]:
    """For each folder: its own files, and those below each of its subfolders."""
    below: dict[str, list[str]] = collections.defaultdict(list)
    by_parent = collections.defaultdict(list)
    for files in unnamed:
        by_parent[files.folder].append(files)
        for folder in (files.folder, *_ancestors(files.folder)):
            below[folder] += files.paths
    for folder, paths in below.items():
        if (parent := os.path.dirname(folder)) != folder:
            by_parent[parent].append(Files(folder, paths))
    return by_parent


def _in_one_folder(places: dict[_Place, list[str]]) -> Iterator[Match]:
    """A mask has a word such as "mask" in its name."""
    sorted_by_folder: dict[str, tuple[list[str], list[str]]] = {}
    for path in (path for paths in places.values() for path in paths):
        images, masks = sorted_by_folder.setdefault(os.path.dirname(path), ([], []))
        (masks if mask_names.is_mask(path) else images).append(path)
    for folder, (images, masks) in sorted_by_folder.items():
        if masks:
            yield Match(Files(folder, images), Files(folder, masks))

"""Pairs images with their masks by name. No image is opened here.

A file's key is its path below its folder, in lower case and without the suffix: images/city/A.jpg
and masks/city/a.png both have the key "city/a". Where keys differ, looser rules are tried.
"""

import collections
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from official.datasets import folders, split_names
from official.datasets.formats import mask_names
from official.errors import UserError

__all__ = ["SUFFIXES", "Pair"]

SUFFIXES = (*folders.IMAGE_SUFFIXES, ".npy")  # The files that count as images or masks.

_IMAGE_WORDS = (*mask_names.IMAGE_WORDS, "leftimg8bit")
# The last is for CamVid's frame_L.png.
_MASK_WORDS = (*mask_names.MASK_WORDS, "gtfine_labelids", "gtfine_labeltrainids", "l")


class Pair(NamedTuple):
    """The paths of an image and its masks. Most have one."""

    image: str
    masks: tuple[str, ...]


class Files(NamedTuple):
    """Images or masks, at any depth in one folder."""

    folder: str
    paths: Sequence[str]

    def keys(self) -> list[str]:
        """Folders that name a split are left out, since "train" may pair with "training"."""
        start = len(os.path.join(self.folder, ""))
        keys = []
        for path in self.paths:
            *parents, name = folders.plain(os.path.splitext(path[start:])[0]).lower().split(os.sep)
            keys.append("/".join([*(p for p in parents if not split_names.split_named(p)), name]))
        return keys


class _Keys(NamedTuple):
    """The key of each file under one rule."""

    images: list[str]
    masks: list[str]
    may_share: bool = False  # Whether several masks may have one key.

    def count_paired(self) -> int:
        image_keys = set(self.images)
        return sum(key in image_keys for key in self.masks)


def belong_together(images: Files, masks: Files) -> bool:
    return 2 * _best_keys(images, masks).count_paired() >= len(masks.paths)


def pair(images: Files, masks: Files, *, spare_images: bool = False) -> list[Pair]:
    """Returns the pairs in the natural order of their names.

    Args:
        images: The images.
        masks: Their masks.
        spare_images: Whether an image may have no mask.

    Raises:
        UserError: A file has no partner, or two have the same one.
    """
    keys = _best_keys(images, masks)
    images_by_key = _by_key(keys.images, images.paths, may_share=False)
    masks_by_key = _by_key(keys.masks, masks.paths, may_share=keys.may_share)

    lonely_masks = [paths[0] for key, paths in masks_by_key.items() if key not in images_by_key]
    lonely_images = [paths[0] for key, paths in images_by_key.items() if key not in masks_by_key]
    unpaired = [f"{path} has no image" for path in lonely_masks]
    if not spare_images:
        unpaired += [f"{path} has no mask" for path in lonely_images]
    if unpaired:
        raise UserError(
            f"{unpaired[0]} of the same name ({len(unpaired):,} unpaired in all).",
            advice="Add or remove it.",
        )
    order = sorted(masks_by_key, key=folders.natural_order)
    return [Pair(images_by_key[key][0], tuple(masks_by_key[key])) for key in order]


def _best_keys(images: Files, masks: Files) -> _Keys:
    """Those of the first rule that finds the most masks an image."""
    image_keys = images.keys()
    # As in the 2018 Data Science Bowl, which has ID/images/ID.png and ID/masks/.
    is_one_example = image_keys == [os.path.basename(os.path.dirname(images.folder)).lower()]
    attempts = []
    for keys in _rules(image_keys, masks.keys(), is_one_example):
        if keys.count_paired() == len(keys.masks):
            return keys
        attempts.append(keys)
    return max(attempts, key=_Keys.count_paired)


def _rules(images: list[str], masks: list[str], is_one_example: bool) -> Iterator[_Keys]:
    def each(change: Callable[[str], str], keys: list[str]) -> list[str]:
        return list(map(change, keys))

    yield _Keys(images, masks)
    bare_images = each(lambda key: mask_names.strip_word(key, _IMAGE_WORDS), images)
    bare_masks = each(lambda key: mask_names.strip_word(key, _MASK_WORDS), masks)
    yield _Keys(images, bare_masks)  # a_mask.png
    yield _Keys(bare_images, bare_masks)  # img_1.png and mask_1.png
    unnumbered_masks = each(mask_names.strip_numbered_ending, masks)  # a_mask.png and a_mask_1.png
    yield _Keys(images, unnumbered_masks, may_share=True)
    yield _Keys(bare_images, unnumbered_masks, may_share=True)
    yield _Keys(images, each(os.path.dirname, masks), may_share=True)  # a/1.png and a/2.png
    if is_one_example:  # It has a mask for each object, under any name.
        yield _Keys(images, images * len(masks), may_share=True)
    yield _Keys(_without_common_ends(images), _without_common_ends(masks))


def _without_common_ends(keys: list[str]) -> list[str]:
    """Drops the words and numbers that all names begin or end with, as in 21_manual1."""
    names = [re.findall(r"[^\W\d_]+|\d+", os.path.basename(key)) for key in keys]
    start = _common_length(names)
    end = _common_length([name[start:][::-1] for name in names])
    return [
        os.path.join(os.path.dirname(key), " ".join(name[start : len(name) - end]))
        for key, name in zip(keys, names, strict=True)
    ]


def _common_length(names: list[list[str]]) -> int:
    columns = zip(*names, strict=False)
    return len(list(itertools.takewhile(lambda words: len(set(words)) == 1, columns)))


def _by_key(keys: list[str], paths: Sequence[str], *, may_share: bool) -> dict[str, list[str]]:
    paths_by_key = collections.defaultdict(list)
    for key, path in zip(keys, paths, strict=True):
        paths_by_key[key].append(path)
        if len(paths_by_key[key]) > 1 and not may_share:
            first = paths_by_key[key][0]
            raise UserError(
                f"{first} and {path} would pair with the same file.", advice="Rename one."
            )
    return paths_by_key

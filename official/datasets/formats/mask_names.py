"""The words by which the names of files and folders tell masks from images."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from typing import Literal

from official.datasets import split_names

IMAGE_WORDS = (
    *("images", "image", "imgs", "img", "jpegimages", "volume", "raw"),
    *("inputs", "input", "sat", "frames", "imagestr"),
)
MASK_WORDS = (
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "trimaps"),
    *("segmentations", "segmentation", "seg", "groundtruth", "ground_truth", "gt", "targets"),
    *("segmentationclass", "manual", "ann", "anno", "labelstr"),
)

_SEPARATOR = "[-_. ]"
# As in "a_mask", and in "a_mask_1" for the same image's next mask.
_MASK_ENDING = re.compile(rf"{_SEPARATOR}({'|'.join(MASK_WORDS)})({_SEPARATOR}?\d+)?$")


def role(folder_name: str) -> Literal["masks", "images"] | None:
    """What a folder holds, by a word of its name. "mask_images" holds masks."""
    words = split_names.words(folder_name)
    words += map("".join, list(itertools.pairwise(words)))  # As in "Test Ground Truth".
    if any(word in MASK_WORDS or word.endswith("masks") for word in words):  # As in "PedMasks".
        return "masks"
    if any(word in IMAGE_WORDS or word.endswith("images") for word in words):
        return "images"
    return None


def strip_word(key: str, words: tuple[str, ...]) -> str:
    """Takes one of `words` off either end of a file's name: "1_mask" and "mask1" become "1"."""
    return _at_either_end(words).sub("", key, count=1)


def strip_numbered_ending(key: str) -> str:
    return _MASK_ENDING.sub("", key)


def is_mask(path: str) -> bool:
    """Whether a file's own name marks it as a mask."""
    name = os.path.splitext(os.path.basename(path))[0].lower()
    return strip_word(name, MASK_WORDS) != name or strip_numbered_ending(name) != name


def without_masks(paths: Sequence[str]) -> list[str]:
    """Leaves out a_mask.png beside a.png, and the folder masks beside the folder images."""
    parents = set(map(os.path.dirname, paths))
    above_images = {os.path.dirname(p) for p in parents if _is_named(p, IMAGE_WORDS)}
    mask_folders = {
        parent
        for parent in parents
        if _is_named(parent, MASK_WORDS) and os.path.dirname(parent) in above_images
    }
    stems = [os.path.splitext(path)[0].lower() for path in paths]
    known_stems = set(stems)

    def is_left_out(path: str, stem: str) -> bool:
        ending = _MASK_ENDING.search(stem, max(len(stem) - 24, 0))
        is_beside_its_image = ending is not None and stem[: ending.start()] in known_stems
        return is_beside_its_image or (bool(mask_folders) and os.path.dirname(path) in mask_folders)

    return [path for path, stem in zip(paths, stems, strict=True) if not is_left_out(path, stem)]


def _is_named(folder: str, words: Sequence[str]) -> bool:
    return os.path.basename(folder).lower() in words


@functools.cache
def _at_either_end(words: tuple[str, ...]) -> re.Pattern[str]:
    word = f"({'|'.join(words)})"
    as_suffix = f"(^|{_SEPARATOR}){word}$"
    as_prefix = rf"(^|(?<=/)){word}({_SEPARATOR}|(?=\d))"
    return re.compile(f"{as_suffix}|{as_prefix}")

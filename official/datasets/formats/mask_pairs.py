"""Finds which mask belongs to which image, in the layouts that data sets and tools use.

Files are paired by their key, which is the path below their folder, in lower case and without the
suffix: images/city/A.jpg and masks/city/a.png both have the key "city/a". No image is opened here.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, text
from official.errors import UserError

__all__ = ["SUFFIXES", "Pair", "find"]

# The words that mark a folder or a file as images or as masks. Of two folders, the earlier wins.
IMAGE_WORDS = (
    "images",
    "image",
    "imgs",
    "img",
    "volume",
    "raw",
    "inputs",
    "input",
    "sat",
    "frames",
)
MASK_WORDS = (
    "masks",
    "mask",
    "labels",
    "label",
    "annotations",
    "annotation",
    "annot",
    "trimaps",
    "segmentations",
    "segmentation",
    "seg",
    "groundtruth",
    "ground_truth",
    "gt",
    "targets",
)
SUFFIXES = (*folders.IMAGE_SUFFIXES, ".npy")  # The files that count as images or masks.

_CAMVID_MASK_WORD = "l"  # CamVid calls the mask of frame.png frame_L.png.
_NAMES_OF_SPLIT = {"train": folders.TRAIN_NAMES, "eval": folders.EVAL_NAMES}


class Pair(NamedTuple):
    """The paths of an image and its mask."""

    image: str
    mask: str


def find(data_dir: Path) -> dict[str, list[Pair]]:
    """Pairs the images of a data set with their masks.

    Args:
        data_dir: The data set's folder, or one that holds no other folder than it.

    Returns:
        The pairs under the keys "train", "eval" or both. Data without splits is all "train".

    Raises:
        UserError: If no layout fits, or if a file has no partner.
    """
    root = data_dir
    while root.is_dir():
        for read_layout in (_voc_layout, _split_layout, _unsplit_layout):
            splits = read_layout(root)
            if splits:
                return splits
        # An unpacked archive often has everything inside one more folder.
        subfolders = folders.folders_in(root)
        if len(subfolders) != 1:
            break
        root = subfolders[0]
    raise UserError(
        f"{data_dir} holds no images with masks. Put them in images/ and masks/ under the same "
        "names, with or without train/ and val/ above."
    )


# Layouts. Each returns the pairs by split, or an empty dict if the folder has another layout.


def _voc_layout(root: Path) -> dict[str, list[Pair]]:
    """JPEGImages and SegmentationClass, with or without lists of each split's files."""
    image_dir = folders.child(root, ["JPEGImages"])
    mask_dir = folders.child(root, ["SegmentationClass"])
    if image_dir is None or mask_dir is None:
        return {}
    # Most of VOC's images are for its other tasks, and have no mask.
    pairs = _pair_two_folders(image_dir, mask_dir, allow_unmasked_images=True)

    splits = {}
    for split, names in _NAMES_OF_SPLIT.items():
        for name in names:
            list_file = root / "ImageSets" / "Segmentation" / f"{name}.txt"
            if list_file.exists():
                splits[split] = _listed_pairs(list_file, pairs, mask_dir)
                break
    return splits or {"train": pairs}


def _listed_pairs(list_file: Path, pairs: Sequence[Pair], mask_dir: Path) -> list[Pair]:
    """The pairs that one of VOC's lists names, in the list's order."""
    pair_by_key = {_key(pair.mask, mask_dir): pair for pair in pairs}
    listed = []
    for line in text.read_lines(list_file):
        key = folders.plain(line).lower()
        if key not in pair_by_key:
            raise UserError(f"{list_file} names {key}, which has no mask in {mask_dir}.")
        listed.append(pair_by_key[key])
    return listed


def _split_layout(root: Path) -> dict[str, list[Pair]]:
    """Folders or files that are named after their split, such as "train" and "val"."""
    splits = {}
    for split, names in _NAMES_OF_SPLIT.items():
        for name in names:
            pairs = _pairs_of_split(root, name)
            if pairs:
                splits[split] = pairs
                break
    return splits


def _pairs_of_split(root: Path, split_name: str) -> list[Pair]:
    split_dir = folders.child(root, [split_name])

    # images/train and masks/train, train_images and train_masks, or train and trainannot.
    image_dir = _folder_of_split(root, split_name, IMAGE_WORDS) or split_dir
    mask_dir = _folder_of_split(root, split_name, MASK_WORDS)
    if image_dir and mask_dir:
        return _pair_two_folders(image_dir, mask_dir)

    # train/images and train/masks, or train/a.png and train/a_mask.png.
    if split_dir:
        return _pairs_in(split_dir)

    # Stacks, such as train-volume.tif and train-labels.tif.
    stacks = []
    for path in _image_files_in(root):
        if _strip_word(_key(path, root), IMAGE_WORDS + MASK_WORDS) == split_name:
            stacks.append(path)
    return _pair_mixed_files(stacks, root)


def _folder_of_split(root: Path, split_name: str, words: Sequence[str]) -> Path | None:
    """Looks for <word>/<split>, and then for <split>_<word>, <split>-<word> and <split><word>."""
    parent = folders.child(root, words)
    if parent:
        nested = folders.child(parent, [split_name])
        if nested:
            return nested
    joined_names = []
    for word in words:
        joined_names += [f"{split_name}_{word}", f"{split_name}-{word}", f"{split_name}{word}"]
    return folders.child(root, joined_names)


def _unsplit_layout(root: Path) -> dict[str, list[Pair]]:
    pairs = _pairs_in(root)
    return {"train": pairs} if pairs else {}


def _pairs_in(folder: Path) -> list[Pair]:
    """Pairs subfolders such as images and masks, or else the folder's own files."""
    image_dir = folders.child(folder, IMAGE_WORDS)
    mask_dir = folders.child(folder, MASK_WORDS)
    if image_dir and mask_dir:
        return _pair_two_folders(image_dir, mask_dir)
    return _pair_mixed_files(_image_files_in(folder), folder)


def _image_files_in(folder: Path) -> list[str]:
    return [str(path) for path in folders.files_in(folder) if path.suffix.lower() in SUFFIXES]


# Pairing by key.


def _pair_two_folders(
    image_dir: Path, mask_dir: Path, *, allow_unmasked_images: bool = False
) -> list[Pair]:
    images = _index_by_key(folders.images_below(image_dir, SUFFIXES), image_dir)
    masks = _index_by_key(folders.images_below(mask_dir, SUFFIXES), mask_dir)
    if not all(key in images for key in masks):
        # The names may differ by a word, as img_1.png and mask_1.png do.
        mask_words = (*MASK_WORDS, _CAMVID_MASK_WORD)
        images = _index_by_key(images.values(), image_dir, strip=IMAGE_WORDS)
        masks = _index_by_key(masks.values(), mask_dir, strip=mask_words)
    return _match(images, masks, allow_unmasked_images=allow_unmasked_images)


def _pair_mixed_files(paths: Sequence[str], folder: Path) -> list[Pair]:
    """Pairs images and masks that share a folder. A mask has one of `MASK_WORDS` in its name."""
    image_paths = []
    mask_paths = []
    for path in paths:
        key = _key(path, folder)
        if _strip_word(key, MASK_WORDS) == key:
            image_paths.append(path)
        else:
            mask_paths.append(path)
    if not mask_paths:
        return []
    images = _index_by_key(image_paths, folder, strip=IMAGE_WORDS)
    masks = _index_by_key(mask_paths, folder, strip=MASK_WORDS)
    return _match(images, masks, allow_unmasked_images=False)


def _match(
    images: dict[str, str], masks: dict[str, str], *, allow_unmasked_images: bool
) -> list[Pair]:
    """Joins two indexes from key to path, in the natural order of the keys."""
    unpaired = [f"{masks[key]} has no image" for key in sorted(masks) if key not in images]
    if not allow_unmasked_images:
        unpaired += [f"{images[key]} has no mask" for key in sorted(images) if key not in masks]
    if unpaired:
        raise UserError(
            f"{unpaired[0]} of the same name ({len(unpaired)} unpaired in all). Add or remove it."
        )
    return [Pair(images[key], masks[key]) for key in sorted(masks, key=_natural_order)]


def _index_by_key(
    paths: Iterable[str], folder: Path, *, strip: Sequence[str] = ()
) -> dict[str, str]:
    """Maps each file's key, with one of the words in `strip` taken off, to its path."""
    index: dict[str, str] = {}
    for path in paths:
        key = _strip_word(_key(path, folder), strip)
        if key in index:
            raise UserError(f"{index[key]} and {path} would pair with the same file. Rename one.")
        index[key] = path
    return index


def _key(path: str, folder: Path) -> str:
    relative_path = os.path.relpath(path, folder)
    without_suffix = os.path.splitext(relative_path)[0]
    return folders.plain(without_suffix).lower()


def _strip_word(key: str, words: Sequence[str]) -> str:
    """Takes one of `words` off either end of a file's name: "1_mask" and "mask1" become "1"."""
    if not words:
        return key
    word = f"({'|'.join(words)})"
    separator = "[-_. ]"
    start_of_name = "(^|(?<=/))"
    before_a_digit = r"(?=\d)"
    as_suffix = f"(^|{separator}){word}$"
    as_prefix = f"{start_of_name}{word}({separator}|{before_a_digit})"
    return re.sub(f"{as_suffix}|{as_prefix}", "", key, count=1)


def _natural_order(key: str) -> list[str | int]:
    """A sort key that puts slice 2 before slice 10."""
    parts = re.split("([0-9]+)", key)  # Text and numbers alternate, and text comes first.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]

"""Reads images that are sorted into a folder for each class.

With splits, the layout is `train/cat/1.jpg` and `val/cat/2.jpg`. Without, it is `cat/1.jpg`.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from official.datasets import folders
from official.datasets.formats import class_splits
from official.datasets.formats.class_splits import Split, Splits

__all__ = ["images_by_class", "read_splits"]


def read_splits(root: Path) -> Splits:
    """Lists the images in class folders. None is decoded yet.

    Args:
        root: A folder of splits, such as `train` and `val`, or a folder of classes.

    Returns:
        The splits that exist. A folder of classes is all "train". It is empty if there are no
        class folders with images.
    """
    subfolders = folders.folders_in(root)
    train = _find_split(subfolders, folders.TRAIN_NAMES)
    evaluation = _find_split(subfolders, folders.EVAL_NAMES)

    # Images that lie directly in `train` and `test` are unlabelled, and not of those two classes.
    has_only_split_folders = all(is_split_folder(folder) for folder in subfolders)
    if train is None and evaluation is None and not has_only_split_folders:
        train = class_splits.from_files(root, images_by_class(root))

    splits = {"train": train, "eval": evaluation}
    return {split_name: split for split_name, split in splits.items() if split is not None}


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Lists the image files of each class.

    Args:
        folder: A folder whose subfolders are classes.

    Returns:
        For each subfolder's name, the paths of the images at any depth below it. Both are sorted.
    """
    return {
        folders.plain(class_folder.name): list(folders.images_below(class_folder))
        for class_folder in folders.folders_in(folder)
    }


def is_split_folder(folder: Path) -> bool:
    """Whether the folder's whole name is that of a split, such as `train` or `Validation`."""
    return folder.name.lower() in folders.TRAIN_NAMES + folders.EVAL_NAMES


def _find_split(subfolders: Sequence[Path], split_words: Sequence[str]) -> Split | None:
    """Returns the first folder that is named after the split and has class folders.

    One without class folders is skipped: it holds unlabelled test images, or the class "train".
    """
    for word in split_words:
        for folder in _folders_with_word(subfolders, word):
            split_folder = _skip_repeated_names(folder)
            split = class_splits.from_files(split_folder, images_by_class(split_folder))
            if split is not None:
                return split
    return None


def _folders_with_word(subfolders: Sequence[Path], word: str) -> list[Path]:
    """For "train" these are `train`, `seg_train` and the like, with the shortest name first."""
    matches = [folder for folder in subfolders if word in re.findall("[a-z]+", folder.name.lower())]
    return sorted(matches, key=lambda folder: len(folder.name))


def _skip_repeated_names(folder: Path) -> Path:
    """Goes from `train` to `train/train`, where an archive was unpacked into its own folder."""
    while folders.folders_in(folder) == [folder / folder.name]:
        folder = folder / folder.name
    return folder

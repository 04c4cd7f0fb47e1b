"""Reads images that are sorted into a folder for each class."""

import re
from collections.abc import Sequence
from pathlib import Path

from official.datasets import folders, split_names
from official.datasets.formats import class_splits
from official.datasets.formats.class_splits import Split, Splits
from official.migrate.v0_2 import images


def read_splits(root: Path) -> Splits:
    inner = folders.folders_in(root)
    train = _find_split(inner, split_names.TRAIN_NAMES)
    evaluation = _find_split(inner, split_names.EVAL_NAMES)
    if not (train or evaluation or all(split_names.is_split(folder.name) for folder in inner)):
        train = class_splits.from_files(root, images.by_class(root))
    return {use: split for use, split in (("train", train), ("eval", evaluation)) if split}


def _find_split(inner: Sequence[Path], words: Sequence[str]) -> Split | None:
    for word in words:
        named = [folder for folder in inner if word in re.findall("[a-z]+", folder.name.lower())]
        for folder in sorted(named, key=lambda folder: len(folder.name)):
            while folders.folders_in(folder) == [folder / folder.name]:
                folder = folder / folder.name
            if split := class_splits.from_files(folder, images.by_class(folder)):
                return split
    return None

"""Reads tensorflow-datasets by the first label, and leaves out a split if any label is -1."""

from pathlib import Path

from official.datasets.formats import record_layouts
from official.datasets.formats.class_splits import Splits
from official.datasets.formats.records import Keys


def read_splits(root: Path, skip_bad_files: bool) -> Splits:
    if not record_layouts.is_tfds(root):
        return {}
    keys = Keys(_feature(root, "Image", "image"), _feature(root, "ClassLabel", "label"))
    splits = record_layouts.open_tfds(root, keys, skip_bad_files)
    return {use: split for use, split in splits.items() if split.labels.min() >= 0}


def _feature(root: Path, feature_class: str, preferred_name: str) -> str:
    names = record_layouts.tfds_features(root, feature_class)
    return preferred_name if preferred_name in names else names[0]

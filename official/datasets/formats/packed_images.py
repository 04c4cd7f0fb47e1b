"""Finds the formats that pack images and their labels into a few files, such as TFRecords."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from official import files
from official.datasets import folders
from official.datasets.formats import cifar, class_splits, idx, record_files, record_layouts
from official.datasets.formats.class_splits import Splits
from official.datasets.listing import Listing

_TFDS_FILES = ("dataset_info.json", "features.json")


class Packed(NamedTuple):
    """A data set in such a format."""

    data_format: str  # As --data_format names it.
    name: str  # For messages.
    open: Callable[[], Splits]  # To index records takes long, so it waits until they are chosen.
    other_files: list[Path]  # Those that belong to no split, such as a list of class names.


def find(
    listing: Listing, data_format: str, label_column: str | None, skip_bad_files: bool
) -> Packed | None:
    """Returns the first format that the folder has, of those that `data_format` allows."""
    nested = list(folders.nested(listing.root))
    if data_format in ("auto", "tfds"):
        for folder in nested:
            if all(files.exists(folder / name) for name in _TFDS_FILES):
                return _tensorflow_datasets(folder, skip_bad_files)

    # A file of records may be called "train", as CIFAR-100's is, so records come first.
    if data_format in ("auto", "records") and (shards := record_files.find(listing)):

        def open_records() -> Splits:
            return record_files.read_splits(listing, shards, label_column, skip_bad_files)

        return Packed("records", "TFRecords", open_records, [])

    if data_format in ("auto", "cifar"):
        for folder in nested:
            if splits := class_splits.from_arrays(*cifar.read_splits(folder)):
                return Packed("cifar", "CIFAR", splits.copy, _matching(folder, *cifar.NAMES_FILES))

    if data_format in ("auto", "idx") and (arrays := idx.read_splits(listing.root)):
        return Packed("idx", "IDX", lambda: class_splits.from_arrays(arrays), [])
    return None


def _tensorflow_datasets(folder: Path, skip_bad_files: bool) -> Packed:
    def open_records() -> Splits:
        return record_layouts.read_tensorflow_datasets(folder, skip_bad_files)

    other_files = _matching(folder, *_TFDS_FILES, "*.labels.txt")
    return Packed("tfds", "tensorflow-datasets", open_records, other_files)


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for path in folders.files_in(folder) if any(map(path.match, patterns))]

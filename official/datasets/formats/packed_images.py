"""Finds the formats that pack images and their labels into a few files, such as TFRecords."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders
from official.datasets.formats import cifar, class_splits, idx, record_files, record_layouts
from official.datasets.formats.class_splits import Splits
from official.datasets.listing import Listing
from official.errors import UserError


class Packed(NamedTuple):
    """A data set in such a format."""

    data_format: str  # As --data_format names it.
    name: str  # For messages.
    open: Callable[[], Splits]  # To index records takes long, so it waits until they are chosen.
    other_files: list[Path]  # Those that belong to no split, such as a list of class names.


def find(
    listing: Listing, data_format: str, label_column: str | None, skip_bad_files: bool
) -> Packed | None:
    """Returns the format that the folder has, of those that `data_format` allows."""
    nested = list(folders.nested(listing.root))
    found = []
    shards = record_files.find(listing) if data_format in ("auto", "records") else []
    of_tfds = next(filter(record_layouts.is_tfds, nested), None)
    if of_tfds and data_format in ("auto", "tfds"):
        found.append(_tensorflow_datasets(of_tfds, label_column, skip_bad_files))
        shards = [shard for shard in shards if not shard.is_relative_to(of_tfds)]
    if shards:

        def open_records() -> Splits:
            return record_files.read_splits(listing, shards, label_column, skip_bad_files)

        found.append(Packed("records", "TFRecords", open_records, []))

    for name, read in {"cifar": _cifar, "idx": _idx}.items():
        # A file of another format may have such a name: records may be "train", as CIFAR-100 is.
        with contextlib.suppress(UserError) if found else contextlib.nullcontext():
            if data_format in ("auto", name) and (packed := read(listing.root)):
                found.append(packed)
    if len(found) > 1:
        flags = " or ".join(f"--data_format {each.data_format}" for each in found)
        raise UserError(
            f"{listing.root} holds {' and '.join(each.name for each in found)}.",
            advice=f"Choose with {flags}.",
        )
    return found[0] if found else None


def _cifar(root: Path) -> Packed | None:
    for folder in folders.nested(root):
        if splits := class_splits.from_arrays(*cifar.read_splits(folder)):
            return Packed("cifar", "CIFAR", splits.copy, _matching(folder, *cifar.NAMES_FILES))
    return None


def _idx(root: Path) -> Packed | None:
    arrays = idx.read_splits(root)
    return Packed("idx", "IDX", lambda: class_splits.from_arrays(arrays), []) if arrays else None


def _tensorflow_datasets(folder: Path, label_column: str | None, skip_bad_files: bool) -> Packed:
    def open_records() -> Splits:
        return record_layouts.read_tensorflow_datasets(folder, skip_bad_files, label_column)

    other_files = _matching(folder, *record_layouts.TFDS_FILES, "*.labels.txt")
    return Packed("tfds", "tensorflow-datasets", open_records, other_files)


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return [path for path in folders.files_in(folder) if any(map(path.match, patterns))]

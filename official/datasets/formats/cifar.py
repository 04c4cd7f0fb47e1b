"""Reads CIFAR-10 and CIFAR-100, in their binary and their Python versions.

              training files      test file    class names: binary version, Python version
    CIFAR-10  data_batch_1 to 5   test_batch   batches.meta.txt, batches.meta
    CIFAR-100 train               test         fine_label_names.txt, meta

The binary version's data files end in ".bin", and the Python version's are pickles with no suffix.
Both store an image as one row of bytes: the red plane, then the green, then the blue.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from official import files
from official.datasets import folders, text
from official.datasets.formats import array_pickles, idx
from official.errors import UserError

__all__ = ["Cifar", "read_splits"]

NAMES_FILES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")

_SIDE = 32
_IMAGE_BYTES = 3 * _SIDE * _SIDE
_MAX_NAME_LENGTH = 500
_FILE_NAME_BY_SPLIT = {
    "train": r"(data_batch_\d+|train)(\.bin)?",
    "eval": r"(test_batch|test)(\.bin)?",
}


class Cifar(NamedTuple):
    """A CIFAR data set in memory."""

    splits: dict[str, idx.Labelled]  # "train", "eval" or both. Images are [examples, 32, 32, 3].
    class_names: list[str]  # It is empty if the folder has no file of names.


class _Batch(NamedTuple):
    """The content of one data file."""

    image_rows: np.ndarray  # uint8 [examples, 3072]
    labels: np.ndarray  # integers [examples]


def read_splits(folder: Path) -> Cifar:
    """Reads the CIFAR files in a folder. Of CIFAR-100's two labels, it takes the fine one.

    Args:
        folder: The folder that an archive of either version was unpacked to.

    Returns:
        The splits and the class names. Both are empty if the folder has no CIFAR files.
    """
    splits = {}
    for split_name, pattern in _FILE_NAME_BY_SPLIT.items():
        paths = _data_files(folder, pattern)
        if paths:
            splits[split_name] = _read_split(paths, folder)
    if not splits:
        return Cifar(splits={}, class_names=[])

    class_names = _read_class_names(folder)
    label_limit = len(class_names) if class_names else idx.MAX_CLASSES
    for split in splits.values():
        if split.labels.min() < 0 or split.labels.max() >= label_limit:
            raise UserError(
                f"{folder} has labels past its {len(class_names)} class names.",
                advice="Fix the labels or the names.",
            )
    return Cifar(splits, class_names)


def _data_files(folder: Path, pattern: str) -> list[Path]:
    """Returns a split's files. If both versions are there, it takes the binary one."""
    paths = [path for path in folders.files_in(folder) if re.fullmatch(pattern, path.name)]
    binary_paths = [path for path in paths if path.suffix == ".bin"]
    return binary_paths or paths


def _read_split(paths: list[Path], folder: Path) -> idx.Labelled:
    total_bytes = sum(map(files.size, paths))
    if total_bytes > idx.MAX_BYTES:
        raise UserError(f"{folder} holds {total_bytes:,} bytes; the limit is {idx.MAX_BYTES:,}.")

    read_batch = _read_binary_batch if paths[0].suffix == ".bin" else _read_pickled_batch
    batches = [read_batch(path) for path in paths]
    image_rows = np.concatenate([batch.image_rows for batch in batches])
    labels = np.concatenate([batch.labels for batch in batches])
    channels_first = image_rows.reshape(-1, 3, _SIDE, _SIDE)
    channels_last = np.ascontiguousarray(channels_first.transpose(0, 2, 3, 1))
    return idx.Labelled(channels_last, labels.astype(np.int32), paths)


def _read_binary_batch(path: Path) -> _Batch:
    # CIFAR-10's rows start with the label, and CIFAR-100's with the coarse and the fine label.
    is_cifar10 = "batch" in path.name
    label_bytes = 1 if is_cifar10 else 2
    row_bytes = label_bytes + _IMAGE_BYTES
    content = np.frombuffer(files.read_bytes(path), np.uint8)
    if content.size == 0 or content.size % row_bytes != 0:
        raise UserError(f"{path} is cut off: its rows must have {row_bytes} bytes each.")
    rows = content.reshape(-1, row_bytes)
    return _Batch(image_rows=rows[:, label_bytes:], labels=rows[:, label_bytes - 1])


def _read_pickled_batch(path: Path) -> _Batch:
    content = _unpickle(path)
    image_rows = _as_rows(content.get("data"))
    labels_key = "fine_labels" if "fine_labels" in content else "labels"
    labels = _as_vector(content.get(labels_key))

    has_integer_labels = labels.ndim == 1 and labels.size > 0 and labels.dtype.kind in "iu"
    has_row_per_label = image_rows.shape == (labels.size, _IMAGE_BYTES)
    if not (has_integer_labels and has_row_per_label and image_rows.dtype == np.uint8):
        raise UserError(f"{path} must have a label for each row of {_IMAGE_BYTES} bytes of data.")
    if labels.min() < 0 or labels.max() >= idx.MAX_CLASSES:
        raise UserError(
            f"{path} has labels outside 0 to {idx.MAX_CLASSES - 1:,}.", advice="Fix them."
        )
    return _Batch(image_rows, labels)


def _as_rows(value: Any) -> np.ndarray:
    """Takes an array, or a list of rows. Anything else comes out empty."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, list | tuple) or len(value) * _IMAGE_BYTES > idx.MAX_BYTES:
        return np.empty(0)
    rows = map(_as_vector, value)
    are_images = all(row.shape == (_IMAGE_BYTES,) and row.dtype == np.uint8 for row in rows)
    return np.array(value) if are_images else np.empty(0)


def _as_vector(value: Any) -> np.ndarray:
    """Takes an array, or a list of whole numbers. Anything else comes out empty."""
    if isinstance(value, list | tuple) and all(isinstance(n, int | np.integer) for n in value):
        return np.array(value)
    return value if isinstance(value, np.ndarray) else np.empty(0)


def _read_class_names(folder: Path) -> list[str]:
    paths = (folder / name for name in NAMES_FILES if files.is_file(folder / name))
    path = next((p for p in paths if p.suffix != ".txt" or folders.is_own(p, folder)), None)
    if path is None:
        return []
    if path.suffix == ".txt":
        return text.read_lines(path)
    content = _unpickle(path)
    names_key = "fine_label_names" if "fine_label_names" in content else "label_names"
    names = content.get(names_key, [])
    is_list = isinstance(names, list | tuple) or (isinstance(names, np.ndarray) and names.ndim == 1)
    if not (is_list and all(map(_is_name, names))):
        raise UserError(
            f"{names_key} in {path} must be a list of names.", advice="Download it again."
        )
    return [folders.encodable(array_pickles.as_str(name)) for name in names]


def _is_name(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) <= _MAX_NAME_LENGTH
    return isinstance(value, int | float | np.number) and bool(-(2**63) <= value < 2**63)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        return array_pickles.read_dict(path)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"{path} is not a whole CIFAR file ({error}).", advice="Download it again."
        ) from None

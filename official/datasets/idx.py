"""Reads labelled images in MNIST's IDX format, under the names that its relatives use."""

import dataclasses
import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from official.datasets import folders
from official.errors import UserError

MAX_BYTES = 1 << 31  # These sets are held in memory.
MAX_CLASSES = 100_000
_NAME = re.compile(
    r"(?P<set>.*?)[-_.]?(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)"
    r"([-_.]idx\d[-_.]ubyte|\.idx)?(\.gz)?",
    re.IGNORECASE,
)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4"}


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Images as uint8 [examples, height, width, channels], and their labels as int32."""

    images: np.ndarray
    labels: np.ndarray


def read_splits(data_dir: Path) -> dict[str, Labelled]:
    """Returns the "train" and "eval" splits that `data_dir` has, as IDX files or `mnist.npz`."""
    found = _find_files(data_dir) if data_dir.is_dir() else {}
    if not found:
        archives = [data_dir] if data_dir.is_file() else folders.files_in(data_dir)
        archives = [path for path in archives if path.suffix.lower() == ".npz"]
        named = [path for path in archives if path.name.lower() == "mnist.npz"] or archives
        return _read_npz(named[0]) if len(named) == 1 else {}
    splits = {}
    for split in sorted({split for split, _ in found}, reverse=True):
        images, labels = found.get((split, "images")), found.get((split, "labels"))
        if images is None or labels is None:
            missing = "images" if images is None else "labels"
            raise UserError(f"{images or labels} has no file of {missing} beside it. Add it.")
        pixels = read_idx(images)
        if images.name.lower().startswith("emnist") and pixels.ndim == 3:
            pixels = pixels.transpose(0, 2, 1)  # EMNIST stores columns first.
        splits[split] = _pair(pixels, read_idx(labels), str(images), str(labels))
    return _check_alike(splits, data_dir)


def read_idx(path: Path) -> np.ndarray:
    """Reads one file. Its content tells whether it is gzipped, since names often lie."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _TYPES:
                raise UserError(f"{path} is not an IDX file of whole numbers. Download it again.")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * np.dtype(_TYPES[code]).itemsize
            if size > MAX_BYTES:
                raise UserError(f"{path} declares {size:,} bytes; the limit is {MAX_BYTES:,}.")
            content = file.read(size + 1)
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is cut off or damaged. Download it again.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) != size:
        fault = "is cut off: it has only" if len(content) < size else "has more than"
        raise UserError(
            f"{path} {fault} {min(len(content), size):,} bytes of data, and its header says "
            f"{size:,}. Download it again."
        )
    return np.frombuffer(content, _TYPES[code]).reshape(shape)


def _find_files(data_dir: Path) -> dict[tuple[str, str], Path]:
    """Looks in the folder, and where archives and torchvision unpack to, up to two below it."""
    level = [data_dir]
    for _ in range(3):
        paths = [path for folder in level for path in folders.files_in(folder)]
        matches = {path: match for path in paths if (match := _NAME.fullmatch(path.name))}
        if matches:
            break
        level = [below for folder in level for below in folders.folders_in(folder)]
        if len(level) > 8:  # These are class folders, which may hold millions of files.
            return {}
    found: dict[tuple[str, str], Path] = {}
    for path, match in matches.items():
        key = ("train" if match["split"].lower() == "train" else "eval", match["kind"].lower())
        first = found.setdefault(key, path)
        same_place = first.parent == path.parent or path.parent.name in (first.name, path.name)
        if matches[first]["set"] != match["set"] or not same_place:
            raise UserError(f"{data_dir} holds two data sets, {first} and {path}. Keep one there.")
    return found


def _read_npz(path: Path) -> dict[str, Labelled]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_BYTES:
                raise UserError(f"{path} holds {size:,} bytes; the limit is {MAX_BYTES:,}.")
        with np.load(path, allow_pickle=False) as arrays:
            splits = {
                split: _pair(arrays[f"x_{k}"], arrays[f"y_{k}"], f"x_{k} of {path}", f"y_{k}")
                for split, k in (("train", "train"), ("eval", "test"))
            }
    except (OSError, ValueError, KeyError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} must hold the arrays x_train, y_train, x_test and y_test, but: {error}"
        ) from None
    return _check_alike(splits, path)


def _pair(images: np.ndarray, labels: np.ndarray, images_name: str, labels_name: str) -> Labelled:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or images.dtype != np.uint8:
        raise UserError(f"{images_name} holds {images.dtype} {images.shape}, not 8-bit images.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise UserError(f"{labels_name} holds {labels.dtype} {labels.shape}, not whole labels.")
    if len(images) != len(labels) or not len(labels):
        raise UserError(
            f"{images_name} has {len(images):,} images, but {labels_name} has {len(labels):,} "
            "labels. Use the files of one data set."
        )
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise UserError(f"{labels_name} has labels outside 0 to {MAX_CLASSES - 1:,}.")
    return Labelled(images, labels.astype(np.int32))


def _check_alike(splits: dict[str, Labelled], where: Path) -> dict[str, Labelled]:
    if len(shapes := {split.images.shape[1:] for split in splits.values()}) > 1:
        raise UserError(f"The training and test images in {where} differ in size: {shapes}.")
    return splits

"""Reads MNIST and its relatives, from IDX files or from Keras's `mnist.npz`.

An IDX file holds one array. Its header is two zero bytes, a byte for the element type, a byte for
the rank, and a 32-bit length for each axis. All numbers are big-endian.
"""

import dataclasses
import gzip
import io
import lzma
import math
import re
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from official import files
from official.datasets import folders
from official.datasets.formats import npy
from official.errors import UserError

__all__ = ["MAX_BYTES", "Labelled", "read_idx", "read_splits"]

MAX_BYTES = 1 << 31  # The size of the largest file, since a data set is held in memory.
MAX_CLASSES = 100_000

_MAX_RANK = 32  # NumPy 1 has no more axes.
_CHUNK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4"}
# For example "train-images-idx3-ubyte.gz", or "emnist-digits-test-labels.idx1-ubyte".
_FILE_NAME = re.compile(
    r"(?P<dataset>.*?)[-_.]?(?P<split>train|t10k|test)[-_.](?P<kind>images|labels)"
    r"([-_.]idx\d[-_.]ubyte|\.idx)?(\.gz)?",
    re.IGNORECASE,
)
_NPZ_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_MAX_NPY_HEADER_BYTES = 512  # That of an array of numbers takes 128.
# `RuntimeError` is for encryption, and for versions and methods that Python does not know.
_ZIP_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
# NumPy parses a header as Python, and passes on what that raises.
_NPY_HEADER_ERRORS = (SyntaxError, TypeError, IndexError, tokenize.TokenError)
_SEARCH_DEPTH = 2  # torchvision, for one, unpacks into MNIST/raw.
_MAX_FOLDERS_SEARCHED = 8  # More on one level are class folders, which may hold millions of files.


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Labelled images in memory."""

    images: np.ndarray  # uint8 [examples, height, width, 1 or 3]
    labels: np.ndarray  # int32 [examples]
    files: Sequence[Path] = dataclasses.field(default=(), compare=False)  # Where they were.


@dataclasses.dataclass(frozen=True)
class _IdxFile:
    """A file, and what its name says about it."""

    path: Path
    dataset: str  # The start of the name, such as "emnist-digits". MNIST's own is empty.
    split: str  # "train" or "eval"
    kind: str  # "images" or "labels"


def read_splits(data_dir: Path) -> dict[str, Labelled]:
    """Reads a data set of IDX files or, if there are none, an `.npz` archive.

    Args:
        data_dir: A folder with IDX files, gzipped or not, in it or up to two levels below it.
            It may also be an `.npz` archive, or the folder of one.

    Returns:
        The splits that exist, under the keys "train" and "eval". It is empty if `data_dir` holds
        neither format.
    """
    idx_files = _find_idx_files(data_dir)
    if idx_files:
        splits = _read_idx_files(idx_files, data_dir)
        _check_same_image_shape(splits, data_dir)
        return splits

    archive = _find_npz(data_dir)
    if archive is None:
        return {}
    splits = _read_npz(archive)
    _check_same_image_shape(splits, archive)
    return splits


def read_idx(path: Path) -> np.ndarray:
    """Reads one IDX file of integers.

    Args:
        path: The file. Its content tells whether it is gzipped, because browsers unpack
            downloads and leave ".gz" in the name.

    Returns:
        A read-only array of the shape and type that the header declares.
    """
    try:
        with files.open_bytes(path) as file:
            is_gzipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
            return _read_array(stream, path)
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is cut off or damaged.", advice="Download it again.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _read_array(stream: IO[bytes] | gzip.GzipFile, path: Path) -> np.ndarray:
    leading_zeros, type_code, rank = struct.unpack(">HBB", stream.read(4))
    if leading_zeros != 0 or type_code not in _DTYPE_BY_CODE or rank > _MAX_RANK:
        raise UserError(f"{path} is not an IDX file of whole numbers.", advice="Download it again.")
    dtype = np.dtype(_DTYPE_BY_CODE[type_code])
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))

    declared_bytes = math.prod(shape) * dtype.itemsize
    if declared_bytes > MAX_BYTES:
        raise UserError(f"{path} declares {declared_bytes:,} bytes; the limit is {MAX_BYTES:,}.")
    if math.prod(filter(None, shape)) > MAX_BYTES:  # It holds nothing, and still overflows NumPy.
        raise UserError(
            f"{path} declares the impossible shape {shape}.", advice="Download it again."
        )
    content = _read_at_most(stream, declared_bytes + 1)  # The extra byte reveals a longer file.
    advice = f"its header says {declared_bytes:,}. Download it again."
    if len(content) < declared_bytes:
        raise UserError(
            f"{path} is cut off: it has only {len(content):,} bytes of data, and {advice}"
        )
    if len(content) > declared_bytes:
        raise UserError(f"{path} has more than {declared_bytes:,} bytes of data, and {advice}")
    return np.frombuffer(memoryview(content).toreadonly(), dtype).reshape(shape)


def _read_at_most(stream: IO[bytes] | gzip.GzipFile, count: int) -> bytearray:
    """A single `read` would reserve all that a header declares, however little the file holds."""
    content = bytearray()
    while chunk := stream.read(min(count - len(content), _CHUNK_BYTES)):
        content += chunk
    return content


def _find_idx_files(data_dir: Path) -> list[_IdxFile]:
    """Returns the IDX files on the highest level of folders that has any."""
    if not files.is_dir(data_dir):
        return []
    level = [data_dir]
    for _ in range(1 + _SEARCH_DEPTH):
        idx_files = [file for folder in level for file in _idx_files_in(folder)]
        if idx_files:
            return idx_files
        level = [subfolder for folder in level for subfolder in folders.folders_in(folder)]
        if len(level) > _MAX_FOLDERS_SEARCHED:
            break
    return []


def _idx_files_in(folder: Path) -> list[_IdxFile]:
    idx_files = []
    for path in folders.files_in(folder):
        match = _FILE_NAME.fullmatch(path.name)
        if match:
            split = "train" if match["split"].lower() == "train" else "eval"
            kind = match["kind"].lower()
            idx_files.append(_IdxFile(path, match["dataset"], split, kind))
    return idx_files


def _read_idx_files(idx_files: list[_IdxFile], data_dir: Path) -> dict[str, Labelled]:
    splits = {}
    for split in ("train", "eval"):
        images_path = _choose_file(idx_files, split, "images", data_dir)
        labels_path = _choose_file(idx_files, split, "labels", data_dir)
        if images_path and labels_path:
            images = _read_upright_images(images_path)
            labels = read_idx(labels_path)
            pair = _checked_pair(images, labels, str(images_path), str(labels_path))
            splits[split] = dataclasses.replace(pair, files=[images_path, labels_path])
        elif images_path:
            raise UserError(f"{images_path} has no file of labels beside it.", advice="Add it.")
        elif labels_path:
            raise UserError(f"{labels_path} has no file of images beside it.", advice="Add it.")
    return splits


def _choose_file(idx_files: list[_IdxFile], split: str, kind: str, data_dir: Path) -> Path | None:
    """Returns the file of this split and kind. If there are several, they must be copies."""
    candidates = [file for file in idx_files if file.split == split and file.kind == kind]
    if not candidates:
        return None
    chosen = candidates[0]
    for other in candidates[1:]:
        if not _is_copy(other, chosen):
            raise UserError(
                f"{data_dir} holds two data sets, {chosen.path} and {other.path}.",
                advice="Keep one there.",
            )
    return chosen.path


def _is_copy(file: _IdxFile, original: _IdxFile) -> bool:
    """Whether two files look like the packed and the unpacked form of one download."""
    folder = file.path.parent
    is_beside_original = folder == original.path.parent
    # Some tools unpack each file into a folder that has the file's name.
    is_in_own_folder = folder.name in (file.path.name, original.path.name)
    return file.dataset == original.dataset and (is_beside_original or is_in_own_folder)


def _read_upright_images(path: Path) -> np.ndarray:
    images = read_idx(path)
    if path.name.lower().startswith("emnist") and images.ndim == 3:
        return images.transpose(0, 2, 1)  # EMNIST stores each image column by column.
    return images


def _find_npz(data_dir: Path) -> Path | None:
    """Returns `mnist.npz`, or else the only `.npz` archive."""
    paths = [data_dir] if files.is_file(data_dir) else folders.files_in(data_dir)
    candidates = [path for path in paths if path.name.lower() == "mnist.npz"]
    if not candidates:
        candidates = [path for path in paths if path.suffix.lower() == ".npz"]
    return candidates[0] if len(candidates) == 1 else None


def _read_npz(path: Path) -> dict[str, Labelled]:
    try:
        with files.open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            unpacked_bytes = sum(entry.file_size for entry in archive.infolist())
            if unpacked_bytes > MAX_BYTES:
                raise UserError(
                    f"{path} holds {unpacked_bytes:,} bytes; the limit is {MAX_BYTES:,}."
                )
            x_train, y_train, x_test, y_test = (_read_npy(archive, name) for name in _NPZ_ARRAYS)
    except (ValueError, *_ZIP_ERRORS) as error:
        raise UserError(
            f"{path} must hold the arrays x_train, y_train, x_test and y_test, but: {error}.",
            advice="Save or download it again.",
        ) from None
    train = _checked_pair(x_train, y_train, f"x_train of {path}", f"y_train of {path}")
    test = _checked_pair(x_test, y_test, f"x_test of {path}", f"y_test of {path}")
    splits = {"train": train, "eval": test}
    return {use: dataclasses.replace(split, files=[path]) for use, split in splits.items()}


def _read_npy(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Unlike `np.load`, this takes memory for what is there, and not for what is declared."""
    entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    if name not in entries:
        raise ValueError(f"it lacks {name}")
    with archive.open(entries[name]) as stream:
        content = _read_at_most(stream, MAX_BYTES)

    header = io.BytesIO(content[:_MAX_NPY_HEADER_BYTES])
    try:
        shape, is_fortran, dtype = npy.read_header(header)
        if dtype.hasobject:
            raise ValueError(f"{name} holds objects, which need allow_pickle and could run code")
        values = np.frombuffer(content, dtype, offset=header.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")
    except _NPY_HEADER_ERRORS:
        raise ValueError(f"the header of {name} is damaged") from None


def _checked_pair(
    images: np.ndarray, labels: np.ndarray, images_name: str, labels_name: str
) -> Labelled:
    """Brings the arrays to the shapes of `Labelled`. The two names are for messages."""
    if images.ndim == 3:
        images = images[..., np.newaxis]
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or images.dtype != np.uint8:
        raise UserError(f"{images_name} holds {images.dtype} {images.shape}, not 8-bit images.")

    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    has_integer_labels = labels.dtype.kind in "iu"
    if labels.ndim != 1 or not has_integer_labels:
        raise UserError(f"{labels_name} holds {labels.dtype} {labels.shape}, not whole labels.")

    if len(images) != len(labels) or len(labels) == 0:
        raise UserError(
            f"{images_name} has {len(images):,} images, but {labels_name} has {len(labels):,} "
            "labels.",
            advice="Use the files of one data set.",
        )
    if images.size == 0:
        raise UserError(
            f"{images_name} has images of no pixels: {images.shape}.", advice="Write it again."
        )
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise UserError(f"{labels_name} has labels outside 0 to {MAX_CLASSES - 1:,}.")
    return Labelled(images, labels.astype(np.int32))


def _check_same_image_shape(splits: dict[str, Labelled], location: Path) -> None:
    shapes = {split.images.shape[1:] for split in splits.values()}
    if len(shapes) > 1:
        raise UserError(f"The training and test images in {location} differ in size: {shapes}.")

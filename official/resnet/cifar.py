"""Reads CIFAR-10 and CIFAR-100, in their binary and their Python versions."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from official.datasets import folders, idx, text
from official.errors import UserError

_PIXELS = 3 * 32 * 32
_FILES = {"train": r"(data_batch_\d+|train)(\.bin)?", "eval": r"(test_batch|test)(\.bin)?"}


def read_splits(folder: Path) -> tuple[dict[str, idx.Labelled], list[str]]:
    """Returns the splits that `folder` has, and the class names if it has those."""
    splits = {}
    for use, pattern in _FILES.items():
        paths = [path for path in folders.files_in(folder) if re.fullmatch(pattern, path.name)]
        paths = [path for path in paths if path.suffix] or paths  # Both versions may be there.
        if (size := sum(path.stat().st_size for path in paths)) > idx.MAX_BYTES:
            raise UserError(f"{folder} holds {size:,} bytes; the limit is {idx.MAX_BYTES:,}.")
        if parts := [(_read_binary if p.suffix else _read_pickled)(p) for p in paths]:
            pixels, labels = map(np.concatenate, zip(*parts, strict=True))
            images = np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
            splits[use] = idx.Labelled(images, labels.astype(np.int32))
    names = _class_names(folder) if splits else []
    for split in splits.values():
        if split.labels.min() < 0 or split.labels.max() >= (len(names) or idx.MAX_CLASSES):
            raise UserError(f"{folder} has labels past its {len(names)} class names. Mend either.")
    return splits, names


def _read_binary(path: Path) -> tuple[np.ndarray, np.ndarray]:
    labels = 1 if "batch" in path.name else 2  # CIFAR-100 has a coarse label, then the fine one.
    content = np.fromfile(path, np.uint8)
    if not content.size or content.size % (labels + _PIXELS):
        raise UserError(f"{path} is cut off: its rows must have {labels + _PIXELS} bytes each.")
    rows = content.reshape(-1, labels + _PIXELS)
    return rows[:, labels:], rows[:, labels - 1]


def _read_pickled(path: Path) -> tuple[np.ndarray, np.ndarray]:
    batch = _unpickle(path)
    pixels, labels = (
        np.asarray(batch.get("data")),
        np.asarray(batch.get("fine_labels", batch.get("labels"))),
    )
    fits = labels.ndim == 1 and labels.size and pixels.shape == (len(labels), _PIXELS)
    if not (fits and pixels.dtype == np.uint8 and labels.dtype.kind in "iu"):
        raise UserError(f"{path} must have a label for each row of {_PIXELS} bytes of data.")
    return pixels, labels


def _class_names(folder: Path) -> list[str]:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if (folder / name).exists():
            return text.read_lines(folder / name)
    for name in ("batches.meta", "meta"):
        if (folder / name).is_file():
            meta = _unpickle(folder / name)
            return list(map(_text, meta.get("fine_label_names", meta.get("label_names", []))))
    return []


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): lambda: "ndarray",  # Only ever handed to `_reconstruct`.
            ("numpy", "dtype"): _numeric_dtype,
            ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
            ("numpy.core.multiarray", "scalar"): lambda dtype, raw: np.frombuffer(raw, dtype)[0],
            ("numpy.core.numeric", "_frombuffer"): _from_buffer,
            ("_codecs", "encode"): lambda string, _: string.encode("latin1"),
        }
        try:
            return allowed[module.replace("._core", ".core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}") from None


def _numeric_dtype(code: str | bytes, *_: object) -> np.dtype[Any]:
    if not re.fullmatch(r"[iuf]\d", _text(code)):
        raise pickle.UnpicklingError(f"it has an array of {_text(code)}")
    return np.dtype(_text(code), copy=True)


def _from_buffer(raw: bytes, dtype: np.dtype[Any], shape: Any, order: Any) -> np.ndarray:
    return np.frombuffer(raw, dtype).reshape(shape, order=order)


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return {_text(k): v for k, v in _ArraysOnly(file, encoding="bytes").load().items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(f"{path} is not a whole CIFAR file ({error}). Download it again.") from None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)

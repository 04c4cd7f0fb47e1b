"""Content hashes of 64 bits. They show changes and copies, and are no defence against forgery."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash

UNKNOWN = 0  # Stands for the hash of what could not be read. It equals no other, nor itself.

_BYTES_AT_ONCE = 1 << 24  # An array may be memory-mapped, and larger than the memory.


def of_bytes(content: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(content)


def of_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Returns uint64 [examples]: a hash of each example's rows in arrays of [examples, ...]."""
    return np.fromiter((of_bytes(row.data) for row in _joined_rows(arrays)), np.uint64)


def of_arrays(arrays: Iterable[np.ndarray]) -> str:
    """Returns one hash of whole arrays of [examples, ...], with their types and shapes."""
    hasher = xxhash.xxh3_64()
    for array in arrays:
        hasher.update(f"{array.dtype.name} {array.shape}".encode())
        for rows in _chunks([array]):
            hasher.update(_as_bytes(array[rows]).data)
    return hasher.hexdigest()


def as_text(hashes: np.ndarray) -> list[str]:
    """Each hash as 16 hexadecimal digits."""
    digits = hashes.astype(">u8").tobytes().hex()
    return [digits[start : start + 16] for start in range(0, len(digits), 16)]


def from_text(texts: Sequence[str]) -> np.ndarray:
    """Undoes `as_text`. Raises `ValueError` for anything else."""
    hashes = np.frombuffer(bytes.fromhex("".join(texts)), ">u8").astype(np.uint64)
    if len(hashes) != len(texts):
        raise ValueError("a hash does not have 16 digits")
    return hashes


def _joined_rows(arrays: Sequence[np.ndarray]) -> Iterable[np.ndarray]:
    for rows in _chunks(arrays):
        yield from np.hstack([_as_bytes(array[rows]) for array in arrays])


def _chunks(arrays: Sequence[np.ndarray]) -> list[slice]:
    bytes_per_row = sum(array[:1].nbytes for array in arrays)
    size = max(_BYTES_AT_ONCE // max(bytes_per_row, 1), 1)
    return [slice(start, start + size) for start in range(0, len(arrays[0]), size)]


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """From [examples, ...] to uint8 [examples, bytes]. Each string is replaced by its hash."""
    rows = np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:]))
    if rows.dtype.kind in "OSU":  # Their bytes are addresses, or are padded to the longest.
        hashes = [of_bytes(repr(value).encode()) for value in rows.ravel().tolist()]
        rows = np.array(hashes, np.uint64).reshape(rows.shape)
    return rows.view(np.uint8)

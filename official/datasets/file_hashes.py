"""Hashes the contents of many files, and reads again only those that may have changed.

A file's stamp is a hash of its inode, size and times. As in git, a file with a known stamp has
known contents. The stamps are kept in the user's cache folder. A run keeps its own too, because
a job that is resumed in a new container has an empty cache.
"""

import contextlib
import contextvars
import os
import stat
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from official import files
from official.datasets import hashing, sharing
from official.errors import UserError

_NO_STAMP = 0
_FILES_AT_ONCE = 256
_BYTES_AT_ONCE = 1 << 20
# Some file systems keep times this coarsely. A younger file could change and keep its stamp.
_NANOSECONDS_TO_SETTLE = 2 * 10**9


class Table:
    """Content hashes by stamp.

    Attributes:
        by_checksums: For a run's table: whether a hash is of `files.checksum`, and not of the
            content itself. A bucket tells those in its listing, so nothing need be downloaded.
    """

    def __init__(self, rows: np.ndarray | None = None) -> None:
        self.by_checksums = False
        self._stamps = np.empty(0, np.uint64)  # They are sorted.
        self._hashes = np.empty(0, np.uint64)
        if rows is not None:
            self.add(rows)

    @classmethod
    def read(cls, path: Path) -> "Table":
        """A table that is missing or damaged is empty, which only costs time."""
        with contextlib.suppress(OSError, ValueError):
            content = files.read_bytes(path) if files.is_file(path) else b""
            checksum, rows = content[:8], content[8:]
            if checksum == xxhash.xxh3_64_digest(rows):
                return cls(np.frombuffer(rows, "<u8").reshape(-1, 2))
        return cls()

    def write(self, path: Path) -> None:
        rows = self.rows().astype("<u8").tobytes()
        if rows:
            with contextlib.suppress(UserError):  # That too only costs time.
                files.write_bytes(path, xxhash.xxh3_64_digest(rows) + rows)

    def rows(self) -> np.ndarray:
        """uint64 [files, (stamp, hash)]"""
        return np.stack([self._stamps, self._hashes], axis=1)

    def add(self, rows: np.ndarray) -> bool:
        """Takes in rows as `rows` returns them, and returns whether any was new."""
        is_usable = (rows[:, 0] != _NO_STAMP) & (rows[:, 1] != hashing.UNKNOWN)
        stamps, hashes = np.concatenate([self.rows(), rows[is_usable]]).T
        known_before = len(self._stamps)
        self._stamps, firsts = np.unique(stamps, return_index=True)
        self._hashes = hashes[firsts]
        return len(self._stamps) > known_before

    def look_up(self, stamps: np.ndarray) -> np.ndarray:
        """The hash for each stamp, or `hashing.UNKNOWN`."""
        if not len(self._stamps):
            return np.full_like(stamps, hashing.UNKNOWN)
        places = np.searchsorted(self._stamps, stamps) % len(self._stamps)
        return np.where(self._stamps[places] == stamps, self._hashes[places], hashing.UNKNOWN)


_run_table = contextvars.ContextVar[Table | None]("run_table", default=None)


@contextlib.contextmanager
def also_using(table: Table) -> Iterator[None]:
    """Meanwhile, `of_files` looks into this table too, and adds to it."""
    token = _run_table.set(table)
    try:
        yield
    finally:
        _run_table.reset(token)


def of_files(paths: Sequence[str]) -> np.ndarray:
    """Returns uint64 [files]. It is `hashing.UNKNOWN` for a file that cannot be read."""
    if not paths:
        return np.empty(0, np.uint64)
    cache_path = _cache_path(paths)
    cached = Table.read(cache_path)
    of_run = _run_table.get() or Table()
    by_checksums = of_run.by_checksums if _run_table.get() else files.in_bucket(paths[0])
    hash_of = _hash_of_checksum if by_checksums else _hash_of_content
    known = Table(np.concatenate([cached.rows(), of_run.rows()]))

    def hash_chunk(chunk: Sequence[str]) -> sharing.Arrays:
        stamps, sizes = np.array(
            [_stamp_and_size(path, by_checksums) for path in chunk], np.uint64
        ).T
        hashes = known.look_up(stamps)
        for index in np.flatnonzero((hashes == hashing.UNKNOWN) & (sizes > 0)).tolist():
            hashes[index] = hash_of(chunk[index])
        return [np.stack([stamps, hashes], axis=1)]

    starts = range(0, len(paths), _FILES_AT_ONCE)
    chunks = [paths[start : start + _FILES_AT_ONCE] for start in starts]
    results = sharing.map_files(hash_chunk, chunks, lambda: sharing.identify_files(paths))
    # A row of another worker has the stamp of that worker's file, so it is true on any disk.
    rows = np.concatenate([chunk_rows for [chunk_rows] in results])
    of_run.add(rows)
    if cached.add(rows):
        cached.write(cache_path)
    return rows[:, 1].copy()


def _cache_path(paths: Sequence[str]) -> Path:
    """There is a table for each folder that holds a split."""
    folder = os.path.commonpath([os.path.abspath(path) for path in (min(paths), max(paths))])
    return files.cache_folder() / "file-hashes" / f"{hashing.of_bytes(os.fsencode(folder)):016x}"


def _stamp_and_size(path: str, by_checksums: bool) -> tuple[int, int]:
    """The size is 0 for what is no plain file, since reading a pipe would wait for ever."""
    if files.in_bucket(path):
        if not files.is_file(path):
            return _NO_STAMP, 0
        return hashing.of_bytes(repr((files.stamp(path), by_checksums)).encode()), files.size(path)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return _NO_STAMP, 0
    if not stat.S_ISREG(status.st_mode):
        return _NO_STAMP, 0
    if time.time_ns() - status.st_ctime_ns < _NANOSECONDS_TO_SETTLE:
        return _NO_STAMP, status.st_size
    fields = struct.pack("<QQdd", status.st_ino, status.st_size, status.st_mtime, status.st_ctime)
    return hashing.of_bytes(fields + b"+" * by_checksums), status.st_size


def _hash_of_checksum(path: str) -> int:
    try:
        return hashing.of_bytes(files.checksum(path).encode())
    except OSError:
        return hashing.UNKNOWN


def _hash_of_content(path: str) -> int:
    hasher = xxhash.xxh3_64()
    try:
        with _open_to_read_through(path) as file:
            while content := file.read(_BYTES_AT_ONCE):
                hasher.update(content)
    except OSError:  # Whatever reads the example names the fault.
        return hashing.UNKNOWN
    return hasher.intdigest()


def _open_to_read_through(path: str) -> BinaryIO:
    """On disk, a buffer would add system calls, at each of which the threads trade the GIL."""
    return files.open_bytes(path) if files.in_bucket(path) else open(path, "rb", buffering=0)

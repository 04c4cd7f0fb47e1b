"""Reads files and lists folders. Each function raises `OSError` as the system's own would."""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Protocol

import msgspec

from official.errors import RunError
from official.files import disk
from official.files.buckets import client, folders, snapshot
from official.files.buckets.client import Version, locate

AnyPath = str | Path

# Enough for eight replicas. A thread starts only when all others are busy.
_readers = ThreadPoolExecutor(8 * snapshot.READS_AT_ONCE, thread_name_prefix="bucket")


class Entry(Protocol):
    """Of a folder, as `os.DirEntry` is."""

    @property
    def name(self) -> str: ...

    @property
    def path(self) -> str: ...

    def is_dir(self) -> bool: ...


@dataclasses.dataclass(frozen=True, slots=True)
class _BucketEntry:
    name: str
    path: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder


def in_bucket(path: AnyPath | None) -> bool:
    return str(path).startswith(client.SCHEMES)


def is_file(path: AnyPath) -> bool:
    """A pipe is none, and reading one would wait for ever."""
    return folders.version_of(locate(path)) is not None if in_bucket(path) else os.path.isfile(path)


def is_dir(path: AnyPath) -> bool:
    return folders.is_folder(locate(path)) if in_bucket(path) else os.path.isdir(path)


def exists(path: AnyPath) -> bool:
    return is_file(path) or is_dir(path) if in_bucket(path) else os.path.exists(path)


def size(path: AnyPath) -> int:
    return (
        folders.existing_version_of(locate(path)).size if in_bucket(path) else os.stat(path).st_size
    )


def stamp(path: AnyPath) -> tuple[object, ...]:
    """It differs from file to file, and changes whenever the file does."""
    if in_bucket(path):
        return str(locate(path)), *folders.existing_version_of(locate(path))
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def checksum(path: AnyPath) -> str:
    """An object's ETag. For a file on disk, the one that S3 gives it if it is uploaded whole."""
    if in_bucket(path):
        return folders.existing_version_of(locate(path)).etag.strip('"')
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def scan(folder: AnyPath) -> Sequence[Entry]:
    """Returns a folder's entries, in no fixed order."""
    if not in_bucket(folder):
        with os.scandir(folder) as entries:
            return list(entries)
    named = folders.entries(locate(folder)).items()
    return [_BucketEntry(name, os.path.join(folder, name), is_dir) for name, is_dir in named]


def files_below(folder: Path) -> list[Path]:
    """The paths from `folder` to all that it holds, but for folders. It need not exist."""
    if in_bucket(folder):
        return list(map(Path, folders.keys_below(locate(folder))))
    return disk.files_below(folder)


def open_bytes(path: AnyPath) -> BinaryIO:
    """Opens a file to read, on disk or in a bucket.

    Args:
        path: Such as one below --data_dir.
    """
    return folders.open_bytes(locate(path)) if in_bucket(path) else open(path, "rb")


def read_bytes(path: AnyPath, span: range | None = None) -> bytes:
    """Reads a file, on disk or in a bucket.

    Args:
        path: Such as one below --data_dir.
        span: The places of the bytes to read. By default, all are.
    """
    if in_bucket(path):
        return folders.read(locate(path), span)
    with open(path, "rb") as file:
        if span is not None:
            file.seek(span.start)
        return file.read(-1 if span is None else len(span))


def read_ahead(parts: Sequence[tuple[str, range | None]]) -> list[bytes]:
    """Reads these paths and spans all at once. One that fails is empty: `read_bytes` tells why."""

    def read(part: tuple[str, range | None]) -> bytes:
        try:
            return read_bytes(*part)
        except (OSError, RunError):
            return b""

    return list(_readers.map(read, parts))


def list_once(folder: AnyPath) -> None:
    """From now on, a folder in a bucket is read as it is now, and with no further listing."""
    if in_bucket(folder) and not folders.is_listed(locate(folder)):
        folders.add_snapshot(locate(folder), client.list_below(locate(folder)))


def listing_for_others(folder: AnyPath) -> bytes:
    """Lists a folder in a bucket, for `take_listing` in every worker."""
    return zlib.compress(msgspec.msgpack.encode(client.list_below(locate(folder))), level=1)


def take_listing(folder: AnyPath, listing: bytes) -> None:
    """As `list_once`, with what `listing_for_others` has returned."""
    versions = msgspec.msgpack.decode(zlib.decompress(listing), type=dict[str, Version])
    folders.add_snapshot(locate(folder), versions)


def forget_listings() -> None:
    folders.snapshots.clear()
    client.forget_connections()


def reads_to_overlap() -> int:
    """How many reads must be under way to hide the wait for each. It is 0 for data on disk."""
    return snapshot.READS_AT_ONCE if folders.snapshots else 0


def raise_if_a_read_has_failed() -> None:
    """For a caller that passes over errors. That a bucket has failed is no fault of one file."""
    for each in folders.snapshots:
        if each.failure:
            raise each.failure

"""Writes files so that a crash or a full disk never leaves half of one, or costs an earlier one."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from official.files import disk, reading
from official.files.buckets import folders
from official.files.buckets.client import locate
from official.files.disk import writing
from official.files.reading import in_bucket


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a local path to write to, which takes the place of `path` once it is whole."""
    staging = folders.staging(locate(path.parent)) if in_bucket(path) else disk.staging(path.parent)
    with writing(path), staging as staged:
        yield staged / path.name


def publishing(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields a local folder to write into, whose files go to `folder` once all are whole.

    A file that is replaced by a different one is kept, under `EARLIER`.
    """
    if in_bucket(folder):
        return folders.staging(locate(folder), keeps_earlier=True)
    return disk.publishing(folder)


@contextlib.contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yields a local folder to write into, which takes the place of `folder` once it is whole.

    In a bucket, and where the system cannot swap two folders, the files are replaced one by one.
    """
    staging = (
        folders.staging(locate(folder)) if in_bucket(folder) else disk.replacing_folder(folder)
    )
    with staging as staged:
        yield staged


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Keeps other runs from writing to `folder`.

    Meanwhile, writes to a bucket are uploaded in the background. They have all arrived at the end.
    """
    return folders.holding(locate(folder)) if in_bucket(folder) else disk.locked(folder)


def finish_uploads(folder: Path) -> None:
    if in_bucket(folder):
        folders.flush(locate(folder))


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, as_json(value))


def publish_json(path: Path, value: Any) -> None:
    """As `write_json`, but a different earlier file is kept."""
    with publishing(path.parent) as staged, writing(path):
        (staged / path.name).write_bytes(as_json(value))


def append_bytes(path: Path, content: bytes) -> None:
    """Adds all of `content` to a file, or none of it."""
    if in_bucket(path):
        folders.append(locate(path), content)
    else:
        disk.append_bytes(path, content)


def append_json(path: Path, value: Any) -> None:
    """Adds a line to a file of JSON lines."""
    append_bytes(path, json.dumps(value).encode() + b"\n")


def remove(path: Path, is_referred_to: bool = False) -> None:
    """It need not exist. If another file has referred to it, a bucket still gets it in between."""
    if in_bucket(path):
        folders.remove(locate(path), is_referred_to)
    else:
        path.unlink(missing_ok=True)


def rename(path: Path, new_path: Path) -> None:
    """In a bucket, the file is copied through this machine."""
    if in_bucket(path):
        write_bytes(new_path, reading.read_bytes(path))
        remove(path)
    else:
        path.replace(new_path)


def as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"

"""Reads and writes in a bucket: directly, unless `Uploads` or a `Snapshot` hold the place."""

import contextlib
import errno
import functools
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from official.files import disk
from official.files.buckets import client
from official.files.buckets.client import Location, Version
from official.files.buckets.object_file import ObjectFile
from official.files.buckets.snapshot import Snapshot
from official.files.buckets.tree import Tree
from official.files.buckets.uploads import Uploads

snapshots: list[Snapshot] = []
_held: list[Uploads] = []


def version_of(place: Location) -> Version | None:
    """None if it is no file."""
    holder = _holder_of(place)
    return holder.tree.versions.get(place.key) if holder else client.find(place)


def existing_version_of(place: Location) -> Version:
    if (version := version_of(place)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(place))
    return version


def is_folder(place: Location) -> bool:
    holder = _holder_of(place)
    return holder.tree.is_folder(place.key) if holder else client.has_below(place)


def entries(place: Location) -> dict[str, bool]:
    """As `Tree.entries`."""
    return _tree_of(place).entries(place.key)


def keys_below(place: Location) -> list[str]:
    """Each is relative to `place`."""
    keys = [key for key in list(_tree_of(place).versions) if key != place.key]
    inside = (key for key in keys if place.holds(Location(place.bucket, key)))
    return sorted(key.removeprefix(place.key).lstrip("/") for key in inside)


def read(place: Location, span: range | None = None) -> bytes:
    holder = _holder_of(place)
    return holder.read(place, span) if holder else client.get(place, span)


def open_bytes(place: Location) -> BinaryIO:
    size = existing_version_of(place).size
    return io.BufferedReader(ObjectFile(str(place), size, functools.partial(read, place)))


def is_listed(place: Location) -> bool:
    return any(snapshot.folder.holds(place) for snapshot in snapshots)


def add_snapshot(folder: Location, versions: Mapping[str, Version]) -> None:
    snapshots.append(Snapshot(folder, versions))


@contextlib.contextmanager
def holding(folder: Location) -> Iterator[None]:
    """Keeps other runs out of the folder. At the end, the bucket has all that was written."""
    uploads = Uploads(folder)
    _held.append(uploads)
    try:
        try:
            yield
        except KeyboardInterrupt:  # The user does not want to wait.
            raise
        except BaseException:
            uploads.flush()  # If that fails, a message that says "saved" would be untrue.
            raise
        uploads.flush()
    finally:
        _held.remove(uploads)
        uploads.close()


def flush(place: Location) -> None:
    if uploads := _uploads_of(place):
        uploads.flush()


def put(place: Location, file: Path) -> None:
    """It may take the file away."""
    if uploads := _uploads_of(place):
        uploads.put(place, file)
    else:
        client.put(place, file)


def append(place: Location, content: bytes) -> None:
    if uploads := _uploads_of(place):
        uploads.append(place, content)
    else:
        client.put(place, (read(place) if version_of(place) else b"") + content)


def remove(place: Location, is_referred_to: bool) -> None:
    if uploads := _uploads_of(place):
        uploads.remove(place, is_referred_to)
    else:
        client.delete(place)


@contextlib.contextmanager
def staging(folder: Location, keeps_earlier: bool = False) -> Iterator[Path]:
    """Yields a local folder, whose files then go to `folder`. Each is whole there, or absent."""
    with disk.temporary_folder() as temporary:
        staged = Path(temporary)
        yield staged
        with disk.writing(staged):
            if keeps_earlier:
                _keep_earlier(staged, folder)
            for name in disk.files_below(staged):
                put(folder.child(name.as_posix()), staged / name)


def _keep_earlier(staged: Path, folder: Location) -> None:
    names = disk.files_below(staged)
    # One listing takes the place of a request for each of many files.
    may_exist = set(keys_below(folder)) if len(names) > 10 else set(map(Path.as_posix, names))
    kept = staged / disk.EARLIER / disk.time_stamp()
    for name in names:
        place = folder.child(name.as_posix())
        if name.as_posix() in may_exist and version_of(place):
            earlier = read(place)
            if earlier != (staged / name).read_bytes():
                (kept / name).parent.mkdir(parents=True, exist_ok=True)
                (kept / name).write_bytes(earlier)


def _uploads_of(place: Location) -> Uploads | None:
    return next((uploads for uploads in _held if uploads.folder.holds(place)), None)


def _holder_of(place: Location) -> Uploads | Snapshot | None:
    """A run may lie inside its data folder, or its data inside the run's."""
    holders: list[Uploads | Snapshot] = [*_held, *snapshots]
    around = [holder for holder in holders if holder.folder.holds(place)]
    return max(around, key=lambda holder: len(holder.folder.key), default=None)


def _tree_of(place: Location) -> Tree:
    holder = _holder_of(place)
    return holder.tree if holder else Tree(client.list_below(place))

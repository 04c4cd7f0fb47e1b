"""A run's folder in a bucket. Writes wait on the local disk, and are uploaded in their order.

So training never waits for the network, and the bucket always holds an earlier state of the run.
"""

import errno
import itertools
import os
import shutil
import threading
from pathlib import Path
from typing import NamedTuple

from official.errors import RunError
from official.files import disk
from official.files.buckets import client
from official.files.buckets.client import Location, Version
from official.files.buckets.lease import Lease
from official.files.buckets.tree import Tree

_SECONDS_BETWEEN_APPENDS = 30  # An object cannot grow, so it is uploaded whole each time.


class _Change(NamedTuple):
    key: str
    is_removal: bool = False


class Uploads:
    """Holds the folder's lease until `close`. Reads see all that has been written."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._lease = Lease(folder)
        self.tree = Tree(client.list_below(folder))
        self._spool = disk.temporary_folder()
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._queue: dict[_Change, Path | bytes | None] = {}  # With the content of each upload.
        self._sent = set(self.tree.versions)  # The keys that the bucket may have.
        self._sending: Path | bytes | None = None
        self._growing: dict[str, bytearray] = {}  # The files that are appended to.
        self._have_grown: set[str] = set()
        self._failure: RunError | None = None
        self._is_closed = False
        threading.Thread(target=self._upload, daemon=True).start()

    def read(self, place: Location, span: range | None = None) -> bytes:
        with self._changed:
            if place.key not in self.tree.versions:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(place))
            local = self._growing.get(place.key, self._queue.get(_Change(place.key)))
            content = local.read_bytes() if isinstance(local, Path) else local
        if content is None:
            return client.get(place, span)
        return bytes(content if span is None else content[span.start : span.stop])

    def put(self, place: Location, file: Path) -> None:
        """Takes the file away."""
        spooled = Path(shutil.move(file, Path(self._spool.name, str(next(self._numbers)))))
        with self._changed:
            self._raise_any_failure()
            self._queue_what_has_grown()  # A checkpoint must not be ahead of the metrics.
            self._growing.pop(place.key, None)
            self._drop(_Change(place.key, is_removal=True))
            self.tree.add(place.key, Version(spooled.stat().st_size, ""))
            self._enqueue(_Change(place.key), spooled)

    def append(self, place: Location, content: bytes) -> None:
        if place.key not in self._growing:
            exists = place.key in self.tree.versions
            self._growing[place.key] = bytearray(self.read(place) if exists else b"")
        with self._changed:
            self._raise_any_failure()
            self._growing[place.key] += content
            self._have_grown.add(place.key)
            self._drop(_Change(place.key, is_removal=True))
            self.tree.add(place.key, Version(len(self._growing[place.key]), ""))

    def remove(self, place: Location, is_referred_to: bool) -> None:
        """A file that is still waiting is never uploaded, unless another may refer to it."""
        with self._changed:
            self._raise_any_failure()
            waiting = self._queue.get(_Change(place.key))
            if not (is_referred_to or waiting is None or waiting is self._sending):
                self._skip(_Change(place.key))
            self._growing.pop(place.key, None)
            self.tree.remove(place.key)
            if is_referred_to or place.key in self._sent:
                self._enqueue(_Change(place.key, is_removal=True), None)

    def flush(self) -> None:
        """Returns once the bucket has all that was written."""
        with self._changed:
            self._queue_what_has_grown()
            self._changed.wait_for(lambda: not self._queue or self._failure)
            self._raise_any_failure()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._failure is None:  # Else it would only wait once more.
            self._lease.release()
        self._lease.stop_renewing()
        self._spool.cleanup()

    def _enqueue(self, change: _Change, content: Path | bytes | None) -> None:
        """A file that is written anew goes to the back, with the removals that waited for it."""
        later = list(itertools.dropwhile(lambda each: each != change, self._queue))[1:]
        self._drop(change)
        self._queue[change] = content
        for removal in [each for each in later if each.is_removal]:
            self._queue[removal] = self._queue.pop(removal)
        self._changed.notify_all()

    def _drop(self, change: _Change) -> None:
        content = self._queue.pop(change, None)
        if isinstance(content, Path) and content is not self._sending:
            content.unlink()

    def _skip(self, skipped: _Change) -> None:
        """What it was to make superfluous must now stay until the next file beside it is there."""
        later = list(self._queue)[list(self._queue).index(skipped) + 1 :]
        self._drop(skipped)
        folder = os.path.dirname(skipped.key)
        files_beside = [c for c in later if not c.is_removal and os.path.dirname(c.key) == folder]
        end = later.index(files_beside[0]) + 1 if files_beside else len(later)
        removals = [change for change in later[:end] if change.is_removal]
        for change in [*removals, *later[end:]]:
            self._queue[change] = self._queue.pop(change)

    def _queue_what_has_grown(self) -> None:
        """A file that is waiting already keeps its place, ahead of the checkpoints since."""
        for key in sorted(self._have_grown & self._growing.keys()):
            self._queue[_Change(key)] = bytes(self._growing[key])
        self._have_grown.clear()
        self._changed.notify_all()

    def _raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _upload(self) -> None:
        try:
            while (item := self._next()) is not None:
                self._send(*item)
        except Exception as error:  # The next write raises it.
            with self._changed:
                unknown = RunError(f"Could not upload to {self.folder} ({type(error).__name__}).")
                self._failure = error if isinstance(error, RunError) else unknown
                self._changed.notify_all()

    def _next(self) -> tuple[_Change, Path | bytes | None] | None:
        with self._changed:
            while not (self._queue or self._is_closed):
                if not self._changed.wait(_SECONDS_BETWEEN_APPENDS):
                    self._queue_what_has_grown()
            if self._is_closed:
                return None
            change, self._sending = next(iter(self._queue.items()))
            self._sent.add(change.key)
            return change, self._sending

    def _send(self, change: _Change, content: Path | bytes | None) -> None:
        """It stays in the queue meanwhile, so that reads still find it."""
        place = Location(self.folder.bucket, change.key)
        self._lease.check()
        if content is None:
            client.delete(place)
        else:
            client.put(place, content)
        with self._changed:
            if change in self._queue and self._queue[change] is content:
                del self._queue[change]
            elif isinstance(self._queue.get(change), bytes):  # It has grown, and waits its turn.
                self._queue[change] = self._queue.pop(change)
            if isinstance(content, Path):
                content.unlink(missing_ok=True)
            self._sending = None
            self._changed.notify_all()

"""A run's folder in a bucket. Writes wait on the local disk, and are uploaded in their order.

So training never waits for the network, and the bucket always holds an earlier state of the run.
"""

import errno
import itertools
import os
import shutil
import tempfile
import threading
from pathlib import Path

from official.errors import RunError
from official.files.buckets import client
from official.files.buckets.client import Location, Version
from official.files.buckets.lease import Lease
from official.files.buckets.tree import Tree

_SECONDS_BETWEEN_APPENDS = 30  # An object cannot grow, so it is uploaded whole each time.


class Uploads:
    """Holds the folder's lease until `close`. Reads see all that has been written."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._lease = Lease(folder)
        self.tree = Tree(client.list_below(folder))
        self._spool = tempfile.TemporaryDirectory(prefix="samestep-")
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._queue: dict[str, Path | bytes | None] = {}  # By key. None is a removal.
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
            local = self._growing.get(place.key, self._queue.get(place.key))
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
            self.tree.add(place.key, Version(spooled.stat().st_size, ""))
            self._enqueue(place.key, spooled)

    def append(self, place: Location, content: bytes) -> None:
        if place.key not in self._growing:
            exists = place.key in self.tree.versions
            self._growing[place.key] = bytearray(self.read(place) if exists else b"")
        with self._changed:
            self._raise_any_failure()
            self._growing[place.key] += content
            self._have_grown.add(place.key)
            self.tree.add(place.key, Version(len(self._growing[place.key]), ""))

    def remove(self, place: Location) -> None:
        """If the file is still waiting, it is never uploaded. So a slow link skips checkpoints."""
        with self._changed:
            self._raise_any_failure()
            if self._queue.get(place.key) is not None:
                # What it was to make superfluous must now stay until its successor is there.
                for key in [key for key, content in self._queue.items() if content is None]:
                    self._enqueue(key, None)
            self._growing.pop(place.key, None)
            self.tree.remove(place.key)
            self._enqueue(place.key, None)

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

    def _enqueue(self, key: str, content: Path | bytes | None) -> None:
        replaced = self._queue.pop(key, None)
        if isinstance(replaced, Path) and replaced is not self._sending:
            replaced.unlink()
        self._queue[key] = content
        self._changed.notify_all()

    def _queue_what_has_grown(self) -> None:
        """A file that is waiting already keeps its place, ahead of the checkpoints since."""
        for key in sorted(self._have_grown & self._growing.keys()):
            self._queue[key] = bytes(self._growing[key])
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

    def _next(self) -> tuple[str, Path | bytes | None] | None:
        with self._changed:
            while not (self._queue or self._is_closed):
                if not self._changed.wait(_SECONDS_BETWEEN_APPENDS):
                    self._queue_what_has_grown()
            if self._is_closed:
                return None
            key, self._sending = next(iter(self._queue.items()))
            return key, self._sending

    def _send(self, key: str, content: Path | bytes | None) -> None:
        """It stays in the queue meanwhile, so that reads still find it."""
        place = Location(self.folder.bucket, key)
        self._lease.check()
        if content is None:
            client.delete(place)
        else:
            client.put(place, content)
        with self._changed:
            if key in self._queue and self._queue[key] is content:
                del self._queue[key]
            elif isinstance(self._queue.get(key), bytes):  # It has grown, and must wait its turn.
                self._queue[key] = self._queue.pop(key)
            if isinstance(content, Path):
                content.unlink(missing_ok=True)
            self._sending = None
            self._changed.notify_all()

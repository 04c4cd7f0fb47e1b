"""An object as a file that can seek, so that a header costs no more than its own bytes."""

import io
import os
from collections.abc import Callable
from typing import Any

_FIRST_BYTES = 1 << 14
_MOST_BYTES_AT_ONCE = 1 << 24


class ObjectFile(io.RawIOBase):
    """Fetches more at a time, the longer it is read in order.

    Args:
        name: What messages call it.
        size: In bytes.
        fetch: Returns a span of it.
    """

    def __init__(self, name: str, size: int, fetch: Callable[[range], bytes]) -> None:
        self.name = name
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._start, self._fetched = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise OSError("a place before the start of the file was sought")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))

    def _take(self, count: int) -> bytes:
        """Returns at most so many bytes, and none only at the end."""
        if self._position >= self._size:
            return b""
        end = self._start + len(self._fetched)
        if not self._start <= self._position < end:
            ahead = min(4 * len(self._fetched), _MOST_BYTES_AT_ONCE) if self._position == end else 0
            stop = min(self._position + max(count, ahead, _FIRST_BYTES), self._size)
            self._start, self._fetched = self._position, self._fetch(range(self._position, stop))
        offset = self._position - self._start
        content = self._fetched[offset : offset + count]
        self._position += len(content)
        return content

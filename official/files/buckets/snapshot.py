"""A data folder in a bucket, as it was when it was listed. Only those versions are ever read."""

import bisect
import collections
import errno
import functools
import os
import posixpath
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from official.errors import RunError, UserError
from official.files.buckets import client
from official.files.buckets.client import Location, Version
from official.files.buckets.tree import Tree

READS_AT_ONCE = 128

# Many formats have such a file for each image, and a reader goes through them one by one.
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json")
_MOST_BYTES_OF_AN_ANNOTATION = 1 << 18
_ANNOTATIONS_AHEAD = 512
_MOST_BYTES_KEPT = 1 << 28


class Snapshot:
    """Serves the reads below one folder.

    Attributes:
        failure: The first lasting fault. Once there is one, every read raises it.
    """

    def __init__(self, folder: Location, versions: Mapping[str, Version]) -> None:
        self.folder = folder
        self.tree = Tree(versions)
        self.failure: RunError | None = None
        self._annotations = collections.OrderedDict[str, bytes]()
        self._bytes_kept = 0
        self._lock = threading.Lock()

    def read(self, place: Location, span: range | None = None) -> bytes:
        if place.key not in self.tree.versions:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(place))
        if not self._is_annotation(place.key):
            return self._fetch(place.key, span)
        with self._lock:
            if place.key not in self._annotations:
                self._fetch_annotations_from(place.key)
            content = self._annotations[place.key]
        return content if span is None else content[span.start : span.stop]

    def _fetch(self, key: str, span: range | None = None) -> bytes:
        """A fault is no `UserError`, which --skip_bad_files would take for the file's own."""
        place, version = Location(self.folder.bucket, key), self.tree.versions[key]
        try:
            if self.failure is None:
                return client.get(place, span, version.etag) if version.size else b""
        except (client.Changed, FileNotFoundError):
            self.failure = RunError(
                f"{place} has been changed or removed since the run listed it.",
                advice="Restore it, and run the command again.",
            )
        except (UserError, client.Unreachable) as error:
            self.failure = RunError(error.cause, error.advice)
        raise RunError(self.failure.cause, self.failure.advice)

    def _is_annotation(self, key: str) -> bool:
        is_small = self.tree.versions[key].size <= _MOST_BYTES_OF_AN_ANNOTATION
        return is_small and key.lower().endswith(_ANNOTATION_SUFFIXES)

    @functools.cached_property
    def _annotations_by_kind(self) -> dict[tuple[str, str], list[str]]:
        by_kind = collections.defaultdict(list)
        for key in sorted(filter(self._is_annotation, self.tree.versions)):
            by_kind[_kind_of(key)].append(key)
        return by_kind

    def _fetch_annotations_from(self, first: str) -> None:
        """Also fetches those that follow it in its folder, all at once."""
        while self._bytes_kept > _MOST_BYTES_KEPT:
            self._bytes_kept -= len(self._annotations.popitem(last=False)[1])
        alike = self._annotations_by_kind[_kind_of(first)]
        start = bisect.bisect_left(alike, first)
        keys = [
            key for key in alike[start : start + _ANNOTATIONS_AHEAD] if key not in self._annotations
        ]
        with ThreadPoolExecutor(READS_AT_ONCE) as pool:
            for key, content in zip(keys, pool.map(self._fetch, keys), strict=True):
                self._annotations[key] = content
                self._bytes_kept += len(content)


def _kind_of(key: str) -> tuple[str, str]:
    return posixpath.dirname(key), posixpath.splitext(key)[1]

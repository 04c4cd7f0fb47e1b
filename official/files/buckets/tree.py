"""Shows the keys of some objects as files and folders."""

import collections
import posixpath
from collections.abc import Mapping

from official.files.buckets.client import Version


class Tree:
    """A folder exists as long as it holds a file.

    Attributes:
        versions: Of each file, by its key. Only `add` and `remove` may change it.
    """

    def __init__(self, versions: Mapping[str, Version]) -> None:
        self.versions: dict[str, Version] = {}
        self._names = collections.defaultdict[str, set[str]](set)  # Of each folder's entries.
        for key, version in versions.items():
            self.add(key, version)
        for key in self._names.keys() & self.versions.keys():  # A console marks a new folder so.
            del self.versions[key]

    def add(self, key: str, version: Version) -> None:
        self.versions[key] = version
        while key:
            key, name = posixpath.split(key)
            if name in self._names[key]:
                break
            self._names[key].add(name)

    def remove(self, key: str) -> None:
        if self.versions.pop(key, None) is None:
            return
        while key and not self._names.get(key):
            key, name = posixpath.split(key)
            self._names[key].discard(name)

    def is_folder(self, key: str) -> bool:
        return bool(self._names.get(key))

    def entries(self, key: str) -> dict[str, bool]:
        """For each name in a folder, whether it is a folder too."""
        names = list(self._names.get(key, ()))
        return {name: self.is_folder(posixpath.join(key, name)) for name in names}

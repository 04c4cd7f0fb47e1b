"""What a run's manifest says of each example, in columns."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeVar

import numpy as np

from official.datasets import hashing

__all__ = ["Entries"]

Kind = Literal["files", "images", "rows", "opaque"]
S = TypeVar("S")


@dataclasses.dataclass(frozen=True)
class Entries:
    """The name, the content hash and the label of each example of a source.

    Attributes:
        kind: What the hashes are of, which decides how examples can be duplicates.
            "files": Image files, whose names are their paths.
            "images": Images in arrays or records.
            "rows": Other arrays, where equal examples are no fault.
            "opaque": The source's fingerprint, so that all change if any example does.
        names: str [examples]
        hashes: uint64 [examples]
        labels: str [examples]: a class's name, or a hash of a mask or of boxes.
        groups: str [examples]: a patient or the like, or "" for none.
    """

    kind: Kind
    names: np.ndarray
    hashes: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(
        cls, kind: Kind, names: Iterable[str], hashes: np.ndarray, labels: Iterable[str] = ()
    ) -> "Entries":
        """Makes entries without groups.

        Args:
            kind: See the class.
            names: One for each hash.
            hashes: uint64 [examples].
            labels: One for each hash, or none.
        """
        blank = np.full(len(hashes), "", object)
        label_column = text_column(labels)
        if not len(label_column):
            label_column = blank
        return cls(kind, text_column(names), hashes, label_column, blank)

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        """One after another. The first part that has any gives the kind."""
        parts = [part for part in parts if len(part)] or [NO_ENTRIES]
        by_column = zip(*(part._columns() for part in parts), strict=True)  # noqa: SLF001
        return cls(parts[0].kind, *map(np.concatenate, by_column))

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, rows: np.ndarray) -> "Entries":
        """`rows` are indices or a mask."""
        return Entries(self.kind, *(column[rows] for column in self._columns()))

    @property
    def are_images(self) -> bool:
        return self.kind in ("files", "images")

    def digest(self) -> str:
        """It covers the contents, the labels and their order. A file may be renamed."""
        labels = "\0".join(self.labels).encode()
        return f"{hashing.of_bytes(self.hashes.astype('<u8').tobytes() + labels):016x}"

    def _columns(self) -> tuple[np.ndarray, ...]:
        return self.names, self.hashes, self.labels, self.groups


def cached(manifest_entries: Callable[[S], Entries]) -> Callable[[S], Entries]:
    """Has a source make its entries once, since that hashes all its data."""

    @functools.wraps(manifest_entries)
    def method(source: S) -> Entries:
        if "_cached_entries" not in vars(source):
            vars(source)["_cached_entries"] = manifest_entries(source)
        entries: Entries = vars(source)["_cached_entries"]
        return entries

    return method


def text_column(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(texts, object)


NO_ENTRIES = Entries.of("rows", [], np.empty(0, np.uint64))

"""Notes which rows a dataset has given, whatever their order."""

from collections.abc import Iterable, Iterator

import numpy as np

from official.keras_fit.batches import GlobalBatch
from official.stored import Count

Digest = tuple[Count, str]  # How many batches there were, and the sum of their rows' hashes.


class Reading:
    """The rows of some batches. It has the sum of their hashes, and with `keeps_rows` each."""

    def __init__(self, keeps_rows: bool = False) -> None:
        self._batches = 0
        self._sum = 0
        self._rows = [np.empty(0, np.uint64)] if keeps_rows else None

    @classmethod
    def of(cls, batches: Iterable[GlobalBatch]) -> "Reading":
        reading = cls()
        for batch in batches:
            reading.add(batch)
        return reading

    @classmethod
    def restored(cls, digest: Digest | None, rows: object) -> "Reading":
        """One that goes on from what a checkpoint holds."""
        reading = cls()
        if digest:
            reading._batches, reading._sum = digest[0], int(digest[1], 16)
        if isinstance(rows, np.ndarray):
            reading._rows = [rows]
        return reading

    def add(self, batch: GlobalBatch) -> None:
        hashes = batch.row_hashes()
        self._batches += 1
        self._sum = (self._sum + int(hashes.sum())) % 2**64
        if self._rows is not None:
            self._rows.append(hashes)

    def noting(self, batches: Iterable[GlobalBatch]) -> Iterator[GlobalBatch]:
        for batch in batches:
            self.add(batch)
            yield batch

    def digest(self) -> Digest:
        return self._batches, f"{self._sum:016x}"

    def rows(self) -> np.ndarray | None:
        """uint64 [rows], if they are kept."""
        if self._rows is None:
            return None
        self._rows = [np.concatenate(self._rows)]
        return self._rows[0]

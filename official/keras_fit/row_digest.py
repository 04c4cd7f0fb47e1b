"""Notes which rows a dataset has given, whatever their order."""

from collections.abc import Iterable, Iterator

import numpy as np

from official.keras_fit.batches import GlobalBatch
from official.stored import Count

RowSum = tuple[Count, str]  # How many batches there were, and the sum of their rows' hashes.


class RowDigest:
    """The rows of some batches. It has the sum of their hashes, and with `keeps_rows` each."""

    def __init__(self, keeps_rows: bool = False) -> None:
        self._batches = 0
        self._sum = 0
        self._rows = [np.empty(0, np.uint64)] if keeps_rows else None

    @classmethod
    def of(cls, batches: Iterable[GlobalBatch]) -> "RowDigest":
        row_digest = cls()
        for batch in batches:
            row_digest.add(batch)
        return row_digest

    @classmethod
    def restored(cls, total: RowSum | None, rows: object) -> "RowDigest":
        """One that goes on from what a checkpoint holds."""
        row_digest = cls()
        if total:
            row_digest._batches, row_digest._sum = total[0], int(total[1], 16)
        if isinstance(rows, np.ndarray):
            row_digest._rows = [rows]
        return row_digest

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

    def total(self) -> RowSum:
        return self._batches, f"{self._sum:016x}"

    def rows(self) -> np.ndarray | None:
        """uint64 [rows], if they are kept."""
        if self._rows is None:
            return None
        self._rows = [np.concatenate(self._rows)]
        return self._rows[0]

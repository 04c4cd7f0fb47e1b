"""Makes global batches of a source of single examples, in the driver or in a worker."""

from collections.abc import Mapping

import numpy as np

from official.errors import UserError
from official.keras_fit.batches import GlobalBatch, UnreadRows, in_types_of, standardize
from official.keras_fit.sources import Source, Span


class SourceReader:
    """Makes batches of a source. All have the outline of its first example.

    Args:
        source: The user's.
        class_weight: Becomes the sample weights.
        threads: How many examples are read at once.
    """

    def __init__(
        self, source: Source, class_weight: Mapping[int, float] | None, threads: int
    ) -> None:
        self._source = source
        self._class_weight = class_weight
        self._threads = threads
        if not len(source):
            raise UserError("The source has no examples.")
        self._first = standardize(source.read(Span(0, 0, False, 0, 1)), class_weight)

    def blank(self, span: Span) -> GlobalBatch:
        size = span.stop - span.start
        fields = {
            name: np.broadcast_to(array, (size, *array.shape[1:]))
            for name, array in self._first.fields.items()
        }
        return GlobalBatch(self._first.structure, fields, size, UnreadRows(self.read, span))

    def read(self, span: Span) -> GlobalBatch:
        blank = self.blank(span)._replace(unread=None)
        if not blank.size:
            return blank
        batch = standardize(self._source.read(span, self._threads), self._class_weight)
        shapes = [{name: a.shape[1:] for name, a in b.fields.items()} for b in (blank, batch)]
        if batch.structure != blank.structure or shapes[0] != shapes[1]:
            raise UserError(
                f"The source's first example has the shapes {shapes[0]}, but another has "
                f"{shapes[1]}.",
                advice="Resize or pad them to one shape.",
            )
        return in_types_of(blank, batch)

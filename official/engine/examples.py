"""All examples of a task's data in one numbering, so that a manifest can choose among them."""

import dataclasses

import numpy as np

from official.datasets.entries import Entries
from official.datasets.source import Source, before_split
from official.run.manifest import Manifest, Split, split_column
from official.training.data import Data
from official.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Examples:
    """The pool of training data, before any part was held out, and then the data's own split.

    Attributes:
        pool: As it is trained on. In `--mode eval` it is as it is evaluated.
        pool_to_evaluate: The same examples, if any are held out of them.
        given: The data's own evaluation or test split.
        manifest: A row for each example of `pool` and then of `given`, with the task's splits.
    """

    pool: Source | None
    pool_to_evaluate: Source | None
    given: Source | None
    manifest: Manifest

    @classmethod
    def of(cls, data: Data, settings: Settings) -> "Examples":
        """Hashes the examples, which the workers do together. `--mode eval` skips `data.train`."""
        held_out = None if data.eval is None else before_split(data.eval)
        rest = None if data.train is None else before_split(data.train)
        pool: Source | None
        if settings.mode == "eval":
            pool = held_out.whole if held_out else None
        elif held_out and rest:
            pool = rest.whole
        else:  # A task that has chosen among its examples again has made a split of its own.
            pool, held_out = data.train, None
        given = data.test if held_out else data.eval

        sources = [source for source in (pool, given) if source]
        entries = Entries.joined([data.entries_of(source, settings) for source in sources])
        if settings.use_synthetic_data:  # It repeats a few images.
            entries = dataclasses.replace(entries, kind="rows")
        given_split: Split = "test" if held_out else "eval"
        splits = np.concatenate(
            [split_column("train", len(pool or ())), split_column(given_split, len(given or ()))]
        )
        if held_out:
            splits[held_out.ids] = "held_out"
        return cls(pool, held_out.whole if held_out else None, given, Manifest(entries, splits))

    @property
    def pool_size(self) -> int:
        return len(self.pool or ())

    def to_train(self, rows: np.ndarray) -> Source | None:
        return _only(self.pool, rows)

    def to_evaluate(self, rows: np.ndarray) -> Source | None:
        """`rows` are all of the pool, or all of the given split."""
        if len(rows) and rows[0] >= self.pool_size:
            return _only(self.given, rows - self.pool_size)
        return _only(self.pool_to_evaluate, rows)


def _only(source: Source | None, ids: np.ndarray) -> Source | None:
    if source is None or not len(ids):
        return None
    return source if np.array_equal(ids, np.arange(len(source))) else source.select(ids)

"""What a fit of 0.3.0 noted of its data: a digest of one batch."""

import collections
from collections.abc import Iterable

from official.datasets.source import Rows, digest


def identity_of_arrays(first_batch: Rows) -> str:
    """What its `config.json` has as `data.train`. For a dataset, that is None."""
    return digest(first_batch.values())[:12]


def ends_with(batches: Iterable[Rows], last_batch: str) -> bool:
    """Whether these end with the batch that a checkpoint has noted as its last."""
    last = collections.deque(batches, maxlen=1)
    return bool(last) and digest(last[0].values()) == last_batch

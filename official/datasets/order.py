"""Which examples a step trains on, and who computes them.

The first is a function of the seed and the position in the data alone. It rests on an integer hash
and on no library's random generator, so that a run resumes in the same order on any version.
"""

import dataclasses

import numpy as np

from official.arithmetic import ceil_div


@dataclasses.dataclass(frozen=True)
class Plan:
    """Cuts a global batch into micro-batches, and gives each replica some: its local batch."""

    batch_size: int
    micro_batch_size: int
    num_replicas: int

    @property
    def num_micro_batches(self) -> int:
        return ceil_div(self.batch_size, self.micro_batch_size)

    @property
    def takes_one_pass(self) -> bool:
        """Whether no replica has a second micro-batch. A gradient is then final when computed."""
        return self.num_micro_batches <= self.num_replicas

    def local_rows(self, replica: int, size: int | None = None) -> range:
        """The rows of a global batch that are `replica`'s; `size` is that of a short batch."""
        rows = range(self.batch_size if size is None else size)
        return rows[self._first_row(replica) : self._first_row(replica + 1)]

    def _first_row(self, replica: int) -> int:
        """Where the micro-batches do not divide evenly, the first replicas take one more."""
        each, extra = divmod(self.num_micro_batches, self.num_replicas)
        return (replica * each + min(replica, extra)) * self.micro_batch_size


def example_keys(seed: int, epoch: int, ids: np.ndarray) -> np.ndarray:
    """Returns two 32-bit words for each id: the source of all that is random about that example."""
    hashes = _hash(seed, 2 * epoch, ids)
    return np.stack([hashes >> np.uint64(32), hashes & np.uint64(0xFFFFFFFF)], -1).astype(np.int64)


def epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    """Returns the ids 0 to `size` - 1 in the order of this epoch."""
    return np.argsort(_hash(seed, 2 * epoch + 1, np.arange(size)), kind="stable")


def _hash(seed: int, stream: int, ids: np.ndarray) -> np.ndarray:
    state = _split_mix(np.array([seed], np.uint64))
    state = _split_mix(state ^ np.uint64(stream))
    return _split_mix(state ^ ids.astype(np.uint64))


def _split_mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64 (Steele, Lea and Flood 2014), a bijection on 64-bit words."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))

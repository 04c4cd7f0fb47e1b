"""A model of step time from compute and bytes sent, for more workers than can be measured.

A ring all-reduce over n workers takes 2 (n - 1) rounds, in each of which a worker sends 1/n of
the bytes. So a step takes

    compute + 2 (n - 1) (latency + bytes / n / bandwidth)
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

WORKERS = (8, 32, 128, 512)


@dataclasses.dataclass(frozen=True)
class Network:
    latency: float  # Seconds for each round.
    seconds_per_byte: float

    def seconds(self, workers: int, size: float) -> float:
        return float(np.dot(_terms(workers, size), [self.latency, self.seconds_per_byte]))


def fit(observed: Sequence[tuple[int, float, float]]) -> Network | None:
    """From (workers, bytes, seconds of communication), by least relative squares."""
    if len({size for _, size, _ in observed}) < 2:
        return None
    rows = np.array([np.divide(_terms(n, size), seconds) for n, size, seconds in observed])
    scale = rows.max(0)
    return Network(*(nnls(rows / scale, np.ones(len(rows)))[0] / scale))


def _terms(workers: int, size: float) -> tuple[float, float]:
    return 2 * (workers - 1), 2 * (workers - 1) * size / workers

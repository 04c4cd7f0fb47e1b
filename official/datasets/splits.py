"""Gives data that has no evaluation split one that every run and worker agrees on."""

import numpy as np

from official.datasets.order import epoch_order

__all__ = ["at_random", "last"]

SEED = 0  # Not the run's seed: runs with different seeds must be comparable.


def at_random(
    groups: np.ndarray, fraction: float, clusters: np.ndarray | None = None
) -> tuple[np.ndarray, str]:
    """Returns the ids to evaluate, and which they are in words, for `Data.hold_out`.

    Args:
        groups: Integers [examples] to stratify by, such as labels. The examples of each are split
            on their own, and at least one is kept for training.
        fraction: The part of each that is held out.
        clusters: Integers [examples]. Examples with the same one stay on one side.
    """
    shuffled = epoch_order(SEED, 0, len(groups))
    return _held_out(shuffled, groups, fraction, clusters), f"{fraction:.0%} (seed {SEED})"


def last(
    groups: np.ndarray, fraction: float, clusters: np.ndarray | None = None
) -> tuple[np.ndarray, str]:
    """Like `at_random`, for slices and frames, whose neighbours are nearly the same picture.

    Args:
        groups: As for `at_random`. The last examples of each are held out.
        fraction: The part of each that is held out.
        clusters: As for `at_random`.
    """
    ids = _held_out(np.arange(len(groups))[::-1], groups, fraction, clusters)
    where = ", over all folders," if len(np.unique(groups)) > 1 else ""
    return ids, f"the last {len(ids)} by name{where}"


def _held_out(
    order: np.ndarray, strata: np.ndarray, fraction: float, clusters: np.ndarray | None
) -> np.ndarray:
    """Takes the clusters of each stratum that come first in `order`."""
    if not len(order):
        return order
    if clusters is None:
        clusters = np.arange(len(order))
    _, clusters, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    cluster_strata = _rarest_stratum_of_each(clusters, strata)

    _, first_places = np.unique(clusters[order], return_index=True)
    ordered = np.lexsort([first_places, cluster_strata])
    stratum_starts = np.flatnonzero(np.diff(cluster_strata[ordered])) + 1
    is_held_out = np.zeros(len(sizes), bool)
    for members in np.split(ordered, stratum_starts):
        is_held_out[members[_choose(sizes[members].tolist(), fraction)]] = True
    return np.flatnonzero(is_held_out[clusters])


def _rarest_stratum_of_each(clusters: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """A patient may have images of several classes. The rarest has most need of a fair split."""
    _, strata, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rarest_first = np.lexsort([strata, counts[strata]])
    _, firsts = np.unique(clusters[rarest_first], return_index=True)
    return strata[rarest_first[firsts]]


def _choose(sizes: list[int], fraction: float) -> list[int]:
    """Takes each cluster that brings the count nearer to its aim: at least one, and never all."""
    if len(sizes) < 2:
        return []
    missing = max(round(fraction * sum(sizes)), 1)
    chosen: list[int] = []
    for index, size in enumerate(sizes):
        if missing <= 0 or len(chosen) == len(sizes) - 1:
            break
        if size < 2 * missing:
            chosen.append(index)
            missing -= size
    return chosen or [sizes.index(min(sizes))]

"""Gives data that has no evaluation split one that every run and worker agrees on."""

import numpy as np

from official.datasets.order import epoch_order

__all__ = ["at_random", "last"]

SEED = 0  # Not the run's seed: runs with different seeds must be comparable.


def at_random(groups: np.ndarray, fraction: float) -> tuple[np.ndarray, str]:
    """Returns the ids to evaluate, and which they are in words, for `Data.hold_out`.

    Args:
        groups: Integers [examples], such as labels. Each group is split on its own, and keeps at
            least one example for training.
        fraction: The part of each group that is held out.
    """
    shuffled = epoch_order(SEED, 0, len(groups))
    return _held_out(shuffled, groups, fraction), f"{fraction:.0%} (seed {SEED})"


def last(groups: np.ndarray, fraction: float) -> tuple[np.ndarray, str]:
    """Like `at_random`, for slices and frames, whose neighbours are nearly the same picture.

    Args:
        groups: As for `at_random`. The last examples of each are held out.
        fraction: The part of each group that is held out.
    """
    ids = _held_out(np.arange(len(groups))[::-1], groups, fraction)
    where = ", over all folders," if len(np.unique(groups)) > 1 else ""
    return ids, f"the last {len(ids)} by name{where}"


def _held_out(order: np.ndarray, groups: np.ndarray, fraction: float) -> np.ndarray:
    """Takes those of each group that come first in `order`."""
    by_group = order[np.argsort(groups[order], kind="stable")]
    group_starts = np.flatnonzero(np.diff(groups[by_group])) + 1
    is_held_out = np.zeros(len(groups), bool)
    for members in np.split(by_group, group_starts):
        count = max(round(fraction * len(members)), 1)
        count = min(count, len(members) - 1)
        is_held_out[members[:count]] = True
    return np.flatnonzero(is_held_out)

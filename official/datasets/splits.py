"""Gives data that has no evaluation split one that every run and worker agrees on."""

import numpy as np

from official.datasets.order import epoch_order

__all__ = ["at_random"]

SEED = 0  # Not the run's seed: runs with different seeds must be comparable.


def at_random(groups: np.ndarray, fraction: float) -> tuple[np.ndarray, str]:
    """Returns the ids to evaluate, and which they are in words, for `Data.hold_out`.

    Args:
        groups: Integers [examples], such as labels. Each group is split on its own, and keeps at
            least one example for training.
        fraction: The part of each group that is held out.
    """
    shuffled = epoch_order(SEED, 0, len(groups))
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    group_starts = np.flatnonzero(np.diff(groups[by_group])) + 1
    is_held_out = np.zeros(len(groups), bool)
    for members in np.split(by_group, group_starts):
        count = max(round(fraction * len(members)), 1)
        count = min(count, len(members) - 1)
        is_held_out[members[:count]] = True
    return np.flatnonzero(is_held_out), f"{fraction:.0%} (seed {SEED})"

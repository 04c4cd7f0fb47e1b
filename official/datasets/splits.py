"""Gives data that has no evaluation split one that every run and worker agrees on."""

import numpy as np

from official.datasets.order import epoch_order

SEED = 0  # Not the run's seed: runs with different seeds must be comparable.


def at_random(groups: np.ndarray, fraction: float) -> tuple[np.ndarray, str]:
    """Returns the ids to evaluate, and which they are in words. No group is left without others."""
    order = epoch_order(SEED, 0, len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    held = np.zeros(len(groups), bool)
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return np.flatnonzero(held), f"{fraction:.0%} (seed {SEED})"

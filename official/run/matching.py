"""Finds the examples of a manifest in the data as it is now, and says what has changed."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from official.datasets.duplicates import NONE
from official.datasets.entries import Entries

_NAMES_SHOWN = 3


def pair(before: Entries, now: Entries, by_name: bool = True) -> np.ndarray:
    """Returns int [before]: the index of each example in `now`, or `NONE`. None is taken twice.

    An example is known by its name and content, or else by its content alone, since it may have
    been renamed. Failing both, and with `by_name`, its name alone will do.
    """
    criteria = [("names", "hashes", "labels"), ("hashes", "labels")]
    criteria += [("names",), ("hashes",)] if by_name else [("hashes",)]
    partners = np.full(len(before), NONE)
    is_free = np.ones(len(now), bool)
    for columns in criteria:
        unpaired, free = np.flatnonzero(partners == NONE), np.flatnonzero(is_free)
        found = _pair_keys(_keys(before[unpaired], columns), _keys(now[free], columns))
        taken = free[found[found != NONE]]
        partners[unpaired[found != NONE]] = taken
        is_free[taken] = False
    return partners


@dataclasses.dataclass(frozen=True)
class Changes:
    """How examples differ from those of a manifest. The masks are over those."""

    before: Entries
    is_changed: np.ndarray  # It has another content.
    is_relabelled: np.ndarray
    is_missing: np.ndarray
    new: Entries

    @classmethod
    def between(
        cls, before: Entries, now: Entries, partners: np.ndarray, new: Entries
    ) -> "Changes":
        """`partners` is what `pair` returns."""
        is_missing = partners == NONE
        paired = now[partners[~is_missing]]
        is_changed, is_relabelled = np.zeros([2, len(before)], bool)
        is_changed[~is_missing] = before.hashes[~is_missing] != paired.hashes
        is_relabelled[~is_missing] = before.labels[~is_missing] != paired.labels
        return cls(before, is_changed, is_relabelled & ~is_changed, is_missing, new)

    def without(self, is_excused: np.ndarray) -> "Changes":
        """Drops the changes of content and label to some examples."""
        return dataclasses.replace(
            self,
            is_changed=self.is_changed & ~is_excused,
            is_relabelled=self.is_relabelled & ~is_excused,
        )

    def describe(self) -> str:
        """Such as "1 is new (cat/9.png)". It is empty if nothing has changed."""
        names = self.before.names
        kinds = [
            (names[self.is_changed], "has other content", "have other content"),
            (names[self.is_relabelled], "has another label", "have other labels"),
            (names[self.is_missing], "is missing", "are missing"),
            (self.new.names, "is new", "are new"),
        ]
        phrases = [
            f"{len(of_kind):,} {one if len(of_kind) == 1 else several} ({some(of_kind.tolist())})"
            for of_kind, one, several in kinds
            if len(of_kind)
        ]
        if phrases and self.before.kind == "opaque":
            return "its fingerprint differs"
        return "; ".join(phrases)


def some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _keys(entries: Entries, columns: Sequence[str]) -> np.ndarray:
    rows = zip(*(getattr(entries, column).tolist() for column in columns), strict=True)
    return np.fromiter(map(hash, rows), np.int64)


def _pair_keys(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Pairs the n-th occurrence of each key with its n-th occurrence among the others."""
    order, other_order = np.argsort(keys, kind="stable"), np.argsort(other_keys, kind="stable")
    keys, other_keys = keys[order], other_keys[other_order]
    occurrences = np.arange(len(keys)) - np.searchsorted(keys, keys)
    places = np.searchsorted(other_keys, keys) + occurrences
    is_found = places < np.searchsorted(other_keys, keys, side="right")
    partners = np.full(len(keys), NONE)
    partners[order[is_found]] = other_order[places[is_found]]
    return partners

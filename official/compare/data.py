"""How the data of two runs differs, by their manifests."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from official.datasets import duplicates
from official.datasets.entries import Entries
from official.run import manifest, matching
from official.run.manifest import TRAINED
from official.run.matching import Changes

from .runs import Run


def differences(first: Run, other: Run) -> Iterator[str]:
    """Yields what follows the name of `other` in a sentence."""
    if first.config.predates_manifests == other.config.predates_manifests:
        if first.eval_data and other.eval_data and first.eval_data != other.eval_data:
            yield "is evaluated on other examples, so the scores cannot be compared"
        if first.config.data.train == other.config.data.train:
            return
    else:
        yield "is of another release, so it is not known to be evaluated on the same examples"
    if not all(manifest.exists(Path(run.name)) for run in (first, other)):
        return
    theirs, ours = (manifest.read(Path(run.name)) for run in (first, other))
    if changes := _changes(theirs.of("train"), ours.of("train")):
        yield f"trains on other examples: {changes}"
    evaluated = theirs.of("held_out", "eval", "test")
    is_trained = duplicates.find(evaluated, ours.of(*TRAINED), by_name=False) != duplicates.NONE
    if is_trained.any():
        yield f"has trained on {is_trained.sum():,} of the examples that {first.name} evaluates"


def _changes(before: Entries, now: Entries) -> str:
    partners = matching.pair(before, now)
    new = now[~np.isin(np.arange(len(now)), partners)]
    return Changes.between(before, now, partners, new).describe()

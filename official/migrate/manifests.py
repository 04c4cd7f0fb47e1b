"""Rebuilds a manifest from what earlier releases stored: a count and a digest for each split.

That digest covers names and labels, and not the contents of image files. So the manifest takes
those as they are at the time.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from official.datasets.formats.searches import Search
from official.datasets.source import Source
from official.engine.examples import Examples
from official.migrate.v0_2.search import FirstSearch
from official.migrate.v0_3.search import SecondSearch
from official.outputs.config import DataIdentity
from official.run.manifest import Manifest
from official.training.data import HoldOut


def search_of(identity: DataIdentity) -> Search | None:
    """The search that finds a run's own data, if that is not today's."""
    if identity.listed_by == "0.2.0":
        return FirstSearch(identity.facts.get("class_names", []))
    return SecondSearch() if identity.listed_by == "0.3.0" else None


def rebuild(
    identity: DataIdentity, examples: Examples, rule: HoldOut | None, is_bad: np.ndarray
) -> Manifest | None:
    """Returns None unless these are the examples that the run was trained on.

    Args:
        identity: From the run's `config.json`.
        examples: Found by `search_of`, and with nothing held out for early stopping.
        rule: `Data.rule`.
        is_bad: bool [examples]: those that --skip_bad_files finds.
    """
    for source, rows in _possible_training_splits(examples, rule):
        # 0.2.0 did not store which examples it had skipped.
        for left_out in (identity.left_out, np.flatnonzero(is_bad[rows]).tolist()):
            if _describe(source, left_out) == identity.train:
                return _manifest(identity, examples, rows, left_out, is_bad)
    return None


def _possible_training_splits(
    examples: Examples, rule: HoldOut | None
) -> Iterator[tuple[Source, np.ndarray]]:
    """Yields each as the source that an earlier release would have made, and as rows."""
    if examples.pool is None:
        return
    rows = np.arange(examples.pool_size)
    yield examples.pool, rows
    hold_outs = [np.flatnonzero(examples.manifest.has("held_out"))]
    if rule:  # Neither release kept duplicates together, and 0.2.0's U-Net had no strata.
        hold_outs += [rule.choose()[0], rule.method(np.zeros_like(rows), rule.fraction)[0]]
    for held_out in hold_outs:
        train = np.delete(rows, held_out)
        yield examples.pool.select(train), train


def _manifest(
    identity: DataIdentity,
    examples: Examples,
    train: np.ndarray,
    left_out: Sequence[int],
    is_bad: np.ndarray,
) -> Manifest:
    splits = examples.manifest.splits.copy()
    splits[: examples.pool_size] = "held_out"
    splits[is_bad] = "unreadable"
    splits[train] = "train"
    splits[train[np.isin(np.arange(len(train)), left_out)]] = "unreadable"

    is_kept = np.ones(len(splits), bool)
    bad_in_given = np.flatnonzero(is_bad[examples.pool_size :]).tolist()
    if examples.given and _describe(examples.given, bad_in_given) != identity.eval:
        is_kept[examples.pool_size :] = False  # The run has not been evaluated on these.
    return Manifest(examples.manifest.entries[is_kept], splits[is_kept])


def _describe(source: Source, left_out: Sequence[int]) -> str:
    if left_out:
        source = source.select(np.setdiff1d(np.arange(len(source)), left_out))
    return f"{len(source):,} examples (digest {source.fingerprint()[:12]})"

"""Decides what a command trains on and evaluates, so that nothing trained on is scored as unseen.

Each function takes what has been `found` in the data: a manifest with the splits that the task has
given. Its first rows are the training data, with any that are held out of it.
"""

import dataclasses

import numpy as np

from official.datasets import duplicates, hashing
from official.datasets.duplicates import NONE
from official.datasets.entries import NO_ENTRIES, Entries, text_column
from official.errors import UserError
from official.run import matching
from official.run.manifest import TRAINED, Manifest, split_column
from official.run.matching import Changes


@dataclasses.dataclass(frozen=True)
class Origin:
    """The run that has trained the weights which a command starts from."""

    manifest: Manifest
    name: str  # Its folder.
    is_same_folder: bool  # Whether the command's examples have their names in its --data_dir.


@dataclasses.dataclass(frozen=True)
class Selection:
    """The examples to use, as rows of what was found."""

    manifest: Manifest  # What a run stores.
    train: np.ndarray
    eval: np.ndarray
    evaluated: Entries  # Those of `eval`.
    trained_on_eval: bool | None  # None if that is not known.
    # Examples that were left out, each with the name of its duplicate on the other side.
    not_trained: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    not_scored: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    added: int = 0  # Those that are not scored because they came after the run's own split.
    knows_the_data: bool = True  # Whether the origin's own training examples could be told.


class ChangedData(UserError):
    """A run cannot resume. `rows` are those of the examples that are there but differ."""

    def __init__(self, changes: Changes, rows: np.ndarray) -> None:
        described = changes.describe()
        super().__init__(
            f"This run cannot resume, since its training data has changed: {described}."
        )
        self.rows = rows
        self.has_others = bool(changes.is_missing.any() or len(changes.new))


def for_new_run(found: Manifest, is_bad: np.ndarray, origin: Origin | None) -> Selection:
    """`is_bad` is bool [found]: the examples that cannot be read, and are skipped."""
    splits = _following(found, origin) if origin else found.splits.copy()
    splits[is_bad] = "unreadable"
    not_trained = _leave_out_of_training(found.entries, splits)

    inherited = _inherited(found.entries, splits, origin) if origin else NO_ENTRIES
    manifest = Manifest(
        Entries.joined([found.entries, inherited]),
        np.concatenate([splits, split_column("pretrained", len(inherited))]),
        _can_tell(found, origin, bool(found.has("held_out").any())) and _has_known_past(origin),
    )
    selection = _with_evaluation(manifest, found, rows=np.arange(len(splits)))
    return dataclasses.replace(selection, not_trained=not_trained)


def for_resuming(found: Manifest, is_bad: np.ndarray, stored: Manifest) -> Selection:
    """Gives the run its own examples in their order. The evaluation data may have changed.

    Raises:
        ChangedData: A training example is new, missing or different.
    """
    pool_size = int(found.has("train", "held_out").sum())
    pool = found.entries[np.arange(pool_size)]
    # `trained` and `known` are rows of `stored`. `partners` and `train_rows` are theirs in `found`.
    trained = np.flatnonzero(stored.has("train"))
    known = np.r_[trained, np.flatnonzero(stored.has("held_out", "overlap", "unreadable"))]
    partners = matching.pair(stored.entries[known], pool)
    train_rows = partners[: len(trained)]

    # An example may have gone bad and be skipped, or have been bad and be mended.
    before = stored.entries[trained]
    is_skipped = (train_rows != NONE) & is_bad[train_rows]
    may_differ = is_skipped | ((train_rows != NONE) & (before.hashes == hashing.UNKNOWN))
    is_new = ~np.isin(np.arange(pool_size), partners) & ~is_bad[:pool_size]
    changes = Changes.between(before, pool, train_rows, new=pool[is_new]).without(may_differ)
    if changes.describe():
        raise ChangedData(changes, train_rows[changes.is_changed | changes.is_relabelled])

    splits = found.splits.copy()
    splits[partners[partners != NONE]] = stored.splits[known[partners != NONE]]
    splits[is_bad] = "unreadable"
    splits[train_rows] = "train"

    # The new manifest begins with the training examples. Those that are skipped stay as they were.
    rows = np.r_[train_rows, np.flatnonzero(splits != "train")]
    entries = found.entries[rows]
    skipped = np.flatnonzero(is_skipped)
    entries.hashes[skipped] = before.hashes[skipped]
    entries.labels[skipped] = before.labels[skipped]
    inherited = stored.of("pretrained")
    manifest = Manifest(
        Entries.joined([entries, inherited]),
        np.concatenate([splits[rows], split_column("pretrained", len(inherited))]),
        stored.is_complete,
    )
    return _with_evaluation(manifest, found, rows)


def for_evaluation(found: Manifest, origin: Origin | None, is_unsplit: bool) -> Selection:
    """Scores the part that the run has held out of this data, or else all that it has not seen.

    Args:
        found: The evaluation split or, if there is none, all examples.
        origin: None for published weights.
        is_unsplit: Whether the data has no evaluation split of its own.
    """
    entries, rows = found.entries, np.arange(len(found.entries))
    originals = np.full(len(rows), "", object)
    added = 0
    if origin:
        earlier_splits, is_own = _earlier_splits(entries, origin)
        originals = _names_of_duplicates(entries, origin.manifest.of(*TRAINED), is_own)
        if is_unsplit:
            is_trained = np.isin(earlier_splits, TRAINED) & (originals == "")
            originals[is_trained] = entries.names[is_trained]
            if is_own and (earlier_splits == "held_out").any():
                rows = np.flatnonzero(earlier_splits == "held_out")
                added = int((earlier_splits == "").sum())

    knows_the_data = _can_tell(found, origin, is_unsplit)
    is_known = knows_the_data and _has_known_past(origin)
    scored, not_scored, trained_on_eval = _unseen(entries, rows, originals[rows], is_known)
    manifest = Manifest(entries[scored], split_column("eval", len(scored)))
    return Selection(
        manifest,
        train=rows[:0],
        eval=scored,
        evaluated=manifest.entries,
        trained_on_eval=trained_on_eval,
        not_scored=not_scored,
        added=added,
        knows_the_data=knows_the_data,
    )


def _following(found: Manifest, origin: Origin) -> np.ndarray:
    """The splits, where what the earlier run has trained on or held out stays on its side."""
    splits = found.splits.copy()
    if not found.has("held_out").any():
        return splits
    is_in_pool = found.has("train", "held_out")
    pool = found.entries[is_in_pool]
    earlier_splits, is_own = _earlier_splits(pool, origin)
    pool_splits = splits[is_in_pool]
    for theirs, ours in ((("held_out",), "held_out"), (TRAINED, "train")):
        is_duplicate = duplicates.find(pool, origin.manifest.of(*theirs), is_own) != NONE
        pool_splits[is_duplicate | np.isin(earlier_splits, theirs)] = ours
    if {"train", "held_out"} <= set(pool_splits):
        splits[is_in_pool] = pool_splits
    return splits


def _leave_out_of_training(entries: Entries, splits: np.ndarray) -> list[tuple[str, str]]:
    """Changes the split of the duplicates of evaluated examples, and returns their names."""
    is_given = (splits == "eval") | (splits == "test")
    held_out = np.flatnonzero(splits == "held_out")
    is_in_given = duplicates.find(entries[held_out], entries[is_given]) != NONE
    if not is_in_given.all():
        splits[held_out[is_in_given]] = "overlap"

    train = np.flatnonzero(splits == "train")
    evaluated = entries[is_given | (splits == "held_out")]
    originals = _names_of_duplicates(entries[train], evaluated, by_name=True)
    overlap = train[originals != ""]
    pairs = list(zip(entries.names[overlap], originals[originals != ""], strict=True))
    copies = np.sum(duplicates.find(entries[overlap], evaluated, by_name=False) != NONE)
    all_are_copies = copies == len(train)
    is_one_cluster = not is_given.any() and len(overlap) == len(train)
    if all_are_copies or is_one_cluster:
        return []  # Nothing would be left. The scores will be marked as those of seen examples.
    lost_to_groups, not_copies = len(overlap) - copies, len(train) - copies
    if lost_to_groups > not_copies / 2:
        raise UserError(
            f"{len(overlap):,} of the {len(train):,} training images show a picture, a patient or "
            f"another group that is also evaluated, as {pairs[0][0]} and {pairs[0][1]} do.",
            advice="Split the data anew, or give --group_by none to take it as it is.",
        )
    splits[overlap] = "overlap"
    return pairs


def _inherited(entries: Entries, splits: np.ndarray, origin: Origin) -> Entries:
    """What the earlier run has trained on, and the new one does not."""
    trained = origin.manifest.of(*TRAINED)
    if not (trained.are_images if entries.are_images else trained.kind == entries.kind == "rows"):
        return NO_ENTRIES
    inherited = trained[~np.isin(trained.hashes, entries.hashes[splits == "train"])]
    if _earlier_splits(entries, origin)[1]:
        return inherited
    # The names and groups of another data set must not be taken for this one's.
    names = text_column(f"{origin.name}: {name}" for name in inherited.names)
    return dataclasses.replace(inherited, names=names, groups=np.full(len(names), "", object))


def _with_evaluation(manifest: Manifest, found: Manifest, rows: np.ndarray) -> Selection:
    """Leaves what is trained on out of the evaluation. `rows` are the manifest's in `found`."""
    entries, splits = manifest.entries, manifest.splits.copy()
    train = rows[splits[: len(rows)] == "train"]
    candidates = np.flatnonzero(manifest.has(manifest.monitored))
    originals = _names_of_duplicates(entries[candidates], manifest.of(*TRAINED), by_name=True)
    scored, not_scored, trained_on_eval = _unseen(
        entries, candidates, originals, manifest.is_complete
    )
    splits[np.setdiff1d(candidates, scored)] = "overlap"
    evaluated = rows[scored]
    if not len(evaluated) and found.has("held_out").any():
        # The run began with an evaluation split that is gone, and has trained on all the rest.
        evaluated = np.intersect1d(np.flatnonzero(found.has("held_out")), train)
        trained_on_eval = bool(len(evaluated))
    manifest = dataclasses.replace(manifest, splits=splits)
    return Selection(
        manifest, train, evaluated, found.entries[evaluated], trained_on_eval, not_scored=not_scored
    )


def _unseen(
    entries: Entries, rows: np.ndarray, originals: np.ndarray, is_known: bool
) -> tuple[np.ndarray, list[tuple[str, str]], bool | None]:
    """Returns the rows to score, the others as `Selection` names them, and `trained_on_eval`.

    `originals` has the name of a trained duplicate for each of `rows`, or "". If all have one,
    all are scored.
    """
    is_seen = originals != ""
    if len(rows) and is_seen.all():
        return rows, [], True
    pairs = list(zip(entries.names[rows[is_seen]], originals[is_seen], strict=True))
    return rows[~is_seen], pairs, False if is_known else None


def _names_of_duplicates(entries: Entries, others: Entries, by_name: bool) -> np.ndarray:
    """Returns str [entries]: the name of a duplicate among the others, or ""."""
    return np.append(others.names, "")[duplicates.find(entries, others, by_name)]


def _earlier_splits(entries: Entries, origin: Origin) -> tuple[np.ndarray, bool]:
    """Returns each example's split in the earlier run or "", and whether this is its data set."""
    manifest = origin.manifest
    by_name = origin.is_same_folder and entries.kind == "files"
    partners = matching.pair(manifest.entries, entries, by_name)
    splits = np.full(len(entries), "", object)
    splits[partners[partners != NONE]] = manifest.splits[partners != NONE]
    # Where only an evaluation split is at hand, its own examples tell.
    is_found = [partners[manifest.has(split)] != NONE for split in ("train", "eval", "test")]
    is_mostly_there = any(2 * each.sum() > len(each) for each in is_found)
    return splits, is_mostly_there or by_name


def _can_tell(found: Manifest, origin: Origin | None, is_unsplit: bool) -> bool:
    """Whether the earlier run's training examples would be recognised among these."""
    if origin is None:
        return found.is_complete
    is_opaque = "opaque" in (found.entries.kind, origin.manifest.entries.kind)
    if not (is_opaque and is_unsplit):
        return True
    return bool(np.isin(found.entries.hashes, origin.manifest.entries.hashes).any())


def _has_known_past(origin: Origin | None) -> bool:
    return origin is None or origin.manifest.is_complete

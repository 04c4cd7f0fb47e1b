"""What a run does about examples that cannot be read: find them early, skip them, or say how."""

import logging

import numpy as np

from official.command.job import Job
from official.datasets.pipeline import find_fault
from official.datasets.screening import unreadable
from official.datasets.source import Source
from official.errors import FIX_OR_REMOVE, UserError
from official.training.optional_flags import ImageFileFlags
from official.training.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_TO_LOOK_AHEAD = 3


def find(job: Job, source: Source, skipped: list[str]) -> list[int]:
    """The workers share out the reading. All get the same ids, and add their names to `skipped`."""
    process_group = job.process_group
    local = process_group.together(
        lambda: unreadable(
            source, process_group.index, process_group.size, process_group.watchdog.tick
        )
    )
    bad = sorted(index for part in process_group.gather(local) for index in part)
    if bad:
        skipped += [source.name(index) for index in bad]
        log.warning(f"Skipped {len(bad)} of {len(source):,} examples. {find_fault(source, bad[0])}")
    return bad


def without(source: Source, ids: list[int]) -> Source:
    return source.select(np.setdiff1d(np.arange(len(source)), ids)) if ids else source


def with_stand_ins(source: Source, is_bad: np.ndarray) -> Source:
    """Gives the place of each example that has gone bad to another, so that no other moves."""
    if not is_bad.any():
        return source
    ids = np.arange(len(source))
    if is_bad.all():
        raise UserError("No training example can be read.", advice="Check --data_dir.")
    # That is the next good one, which in sorted data has the same class.
    good_ids = ids[~is_bad]
    return source.select(good_ids[np.searchsorted(good_ids, ids) % len(good_ids)])


def look_ahead(job: Job, source: Source | None) -> None:
    """Reads as many files as is cheap, since a bad one would otherwise show only after an epoch."""
    settings, process_group = job.settings, job.process_group
    has_files = isinstance(settings, ImageFileFlags) and settings.data_dir
    if not (source and has_files) or settings.skips_bad_examples:
        return

    def look() -> None:
        tick = process_group.watchdog.tick
        for index in unreadable(
            source, process_group.index, process_group.size, tick, _SECONDS_TO_LOOK_AHEAD
        ):
            if fault := find_fault(source, index):
                raise fault

    process_group.together(look)


def advise_for_resuming(error: UserError, settings: Settings) -> None:
    """Once a run has trained, removing a file would change the order of all examples."""
    if error.advice != FIX_OR_REMOVE:
        return
    error.advice = "Restore it, and resume."
    if isinstance(settings, ImageFileFlags):
        error.advice = "Restore it, or leave it in its place and resume with --skip_bad_files."

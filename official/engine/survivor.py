"""Saves the last whole step after a worker is lost.

The chief does that. If it is the one that is lost, its deputy does: the first other worker that
sees the same folder.
"""

import contextlib
import logging
from collections.abc import Callable

from official import files
from official.distribute.last_save import LastSave
from official.distribute.process_group import ProcessGroup
from official.engine.saving import Saver
from official.engine.state import Snapshot
from official.run import model_dir
from official.run.checkpoints import Checkpoints
from official.run.config import FILE_NAME as CONFIG_FILE

log = logging.getLogger(__name__)


class Survivor:
    """Every worker has one, around its training."""

    def __init__(self, process_group: ProcessGroup, saver: Saver, checkpoints: Checkpoints) -> None:
        self._process_group = process_group
        self._saver = saver
        self._checkpoints = checkpoints
        self._folder = checkpoints.folder.parent
        self._last_save = LastSave(process_group.abort_collectives)
        self._chiefs_mark: list[int] | None = None

    def __enter__(self) -> None:
        process_group = self._process_group
        self._chiefs_mark, *marks = process_group.gather(self._mark())
        sharing = [index for index, mark in enumerate(marks, 1) if mark == self._chiefs_mark]
        if process_group.is_chief:
            process_group.watchdog.last_save = self._last_save
        elif self._chiefs_mark and sharing[:1] == [process_group.index]:
            process_group.watchdog.save_for_chief = self._last_save

    def __exit__(self, *_: object) -> None:
        self._last_save.end()

    @property
    def can_trust_sums(self) -> bool:
        """Whether a step that has just returned has had the whole gradient."""
        return not self._last_save.has_aborted_collectives

    def save_if_asked(self, step: int, take_snapshot: Callable[[], Snapshot]) -> bool:
        """Call it after a collective has failed. Returns whether this worker was to save."""
        if not self._last_save.take():
            return False
        is_chief = self._process_group.is_chief  # It holds the lock already.
        with contextlib.nullcontext() if is_chief else model_dir.locked(self._folder):
            # A deputy that was frozen may wake when the run has long been resumed.
            is_same_run = is_chief or self._mark() == self._chiefs_mark
            if step and is_same_run:
                self._saver.save_without_peers(take_snapshot)
                files.finish_uploads(self._folder)
                log.info(f"Saved {self._checkpoints.path(step)}.")
        return True

    def _mark(self) -> list[int] | None:
        """Tells the folder from a copy on another disk. Each start of a run changes it."""
        if files.in_bucket(self._folder):  # No deputy can wait until the chief's lease has run out.
            return None
        try:
            status = (self._folder / CONFIG_FILE).stat()
        except OSError:
            return None
        return [status.st_ino, status.st_mtime_ns]

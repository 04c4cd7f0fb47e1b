"""Lets a worker save before it follows a lost peer out of the job.

The watchdog's thread learns of the loss, but only the training thread knows whether its weights are
those of a whole step. That one is most likely waiting in a collective, and must be woken.
"""

import threading
from collections.abc import Callable

from official.distribute import exits
from official.errors import RunError

SECONDS_TO_NAME_A_LOST_PEER = 2  # A collective may fail a little before the watchdog knows why.
_SECONDS_TO_FAIL_BY_ITSELF = 1
_MOST_SECONDS_TO_END_A_STEP = 30


class LastSave:
    """One chance to save, which the watchdog offers and the training thread takes.

    Args:
        abort_collectives: Wakes the training thread, from another.

    Attributes:
        has_aborted_collectives: NCCL may then report success for a sum that it has not finished.
    """

    def __init__(self, abort_collectives: Callable[[], None]) -> None:
        self._abort_collectives = abort_collectives
        self.has_aborted_collectives = False
        self._is_offered = threading.Event()
        self._is_decided = threading.Event()
        self._is_over = threading.Event()

    def offer(self, error: RunError, timeout: float, seconds_to_write: float) -> None:
        """Returns once the training thread has saved, has declined, or has not woken in time."""
        exits.announce(error)
        error.already_shown = True
        exits.ask_launcher_to_wait()
        self._is_offered.set()
        if not self._is_decided.wait(_SECONDS_TO_FAIL_BY_ITSELF):
            self.has_aborted_collectives = True
            self._abort_collectives()
        if self._is_decided.wait(min(timeout, _MOST_SECONDS_TO_END_A_STEP)):
            self._is_over.wait(seconds_to_write)

    def take(self) -> bool:
        """After a collective has failed: whether a peer is lost, so that it is time to save."""
        is_offered = self._is_offered.wait(SECONDS_TO_NAME_A_LOST_PEER)
        self._is_decided.set()
        return is_offered

    def end(self) -> None:
        """Once training is over, the watchdog has nothing to wait for."""
        self._is_decided.set()
        self._is_over.set()

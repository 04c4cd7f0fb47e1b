"""Keeps a second run out of a folder in a bucket, where no lock dies with its process.

The holder rewrites one object every few seconds, each time on the condition that it is still the
version that it wrote last. Another run may take the object over once it has watched it stand still.
Neither compares its clock with the other's.

Some stores ignore the condition. There a run reads before each write, and a new one waits to see
that its first write was also the last (Fischer's mutual exclusion).
"""

import contextlib
import secrets
import threading
import time

from official.errors import RunError
from official.files import disk
from official.files.buckets import client
from official.files.buckets.client import Location

NAME = ".lock"
SECONDS_TO_RENEW = 4.0  # Google takes one write a second to an object.
_RENEWALS_MISSED = 5  # After so many, the holder counts as dead.


class Lease:
    """Takes the folder, or raises a `UserError` if a living run has it."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._place = folder.child(NAME)
        self._own_mark = secrets.token_hex(8)
        self._lock = threading.Lock()
        self._is_released = threading.Event()
        self._expected: dict[str, str] | None = None
        self._renewed = 0.0
        self._store_has_conditions = True
        self._take()
        threading.Thread(target=self._keep, daemon=True).start()

    def check(self) -> None:
        """Call it before each write. It raises a `RunError` if another run has taken over."""
        with self._lock:
            is_surely_ours = time.monotonic() - self._renewed < 2 * SECONDS_TO_RENEW
            if not (is_surely_ours or self._write()):
                raise RunError(
                    f"Another run has taken over {self._folder}, while this one was cut off.",
                    advice="Let that one go on.",
                )

    def stop_renewing(self) -> None:
        self._is_released.set()

    def release(self) -> None:
        self.stop_renewing()
        with contextlib.suppress(RunError):  # The next run then only has to wait.
            self.check()
            with self._lock:
                client.delete(self._place)

    def _take(self) -> None:
        self._wait_for_holder()  # First, since a store without conditions would take any write.
        if not self._write():
            raise disk.in_use(self._folder)
        try:
            client.put_if(self._place, self._content(), expected=None)
        except client.Changed:
            return
        self._store_has_conditions = False
        time.sleep(SECONDS_TO_RENEW)
        if not self._write():
            raise disk.in_use(self._folder)

    def _wait_for_holder(self) -> None:
        """Returns once the lock is gone or has stood still, with what to expect of it."""
        first = now = client.get_with_expectation(self._place)
        deadline = time.monotonic() + _RENEWALS_MISSED * SECONDS_TO_RENEW
        while now is not None and time.monotonic() < deadline:
            time.sleep(SECONDS_TO_RENEW / 4)
            now = client.get_with_expectation(self._place)
            if now not in (first, None):
                raise disk.in_use(self._folder)
        self._expected = now[1] if now else None

    def _keep(self) -> None:
        while not self._is_released.wait(SECONDS_TO_RENEW):
            with self._lock, contextlib.suppress(RunError):  # `check` finds out, when it matters.
                if not self._is_released.is_set():
                    self._write()

    def _write(self) -> bool:
        """Returns whether the lock is ours now."""
        started = time.monotonic()
        if not (self._store_has_conditions or self._is_still_ours()):
            return False
        try:
            self._expected = client.put_if(self._place, self._content(), self._expected)
        except client.Changed:
            # A write whose answer was lost has been repeated, and has then met itself.
            return self._is_still_ours() and self._write()
        self._renewed = started
        return True

    def _is_still_ours(self) -> bool:
        """Reads the lock, and if it is ours notes what the next write is to expect."""
        found = client.get_with_expectation(self._place)
        if found is None or not found[0].startswith(self._own_mark.encode()):
            return False
        self._expected = found[1]
        return True

    def _content(self) -> bytes:
        """It differs each time, so that its ETag does."""
        return f"{self._own_mark} {secrets.token_hex(8)}\n".encode()

"""Does the slow part of a save on another thread."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

from official.distribute import exits


class Background:
    """Runs one piece of work at a time. `finish` gives its result, or raises its error."""

    def __init__(self) -> None:
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._work: futures.Future[Any] | None = None

    @property
    def is_idle(self) -> bool:
        return self._work is None

    @property
    def is_running(self) -> bool:
        return self._work is not None and not self._work.done()

    def start(self, work: Callable[[], Any]) -> None:
        assert self.is_idle
        self._work = self._thread.submit(work)
        exits.saves_under_way.add(self._work)

    def finish(self) -> Any:
        work, self._work = self._work, None
        return work.result() if work else None

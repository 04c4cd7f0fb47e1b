"""`max_restarts`: after a worker is lost, new workers are brought to where the old ones stood.

A worker's state follows from the commands that it has had. So the driver keeps those since it last
read all variables, and sends them again. The data and the callbacks notice nothing.
"""

import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import optree

from official.distribute.layout import Layout
from official.errors import RunError, Stopped, UserError
from official.keras_fit.pool import WorkerPool
from official.keras_fit.settings import FitSettings

log = logging.getLogger(__name__)

T = TypeVar("T")
_MOST_SECONDS_TO_REPEAT = 60
_MOST_BYTES = 1 << 30  # Of the batches that are kept.
_LASTING_VERBS = ("begin", "program")


class _Entry(NamedTuple):
    worker: int
    command: dict[str, Any] | None  # None stands for an answer that was taken.
    token: str | None = None  # That of the Python op for which that answer asked.


class RestartingPool(WorkerPool):
    """A pool on this machine that hides the loss of a worker, up to `max_restarts` times."""

    def __init__(self, layout: Layout, settings: FitSettings) -> None:
        super().__init__(layout, settings)
        self._restarts = 0
        self._call: tuple[str, FitSettings] | None = None
        self._journal: list[_Entry] = []
        self._journal_bytes = 0
        self._journal_began = time.monotonic()
        self._is_retrying = False
        self._early_requests: list[dict[str, Any]] = []  # Of the chief, for Python ops.

    def assemble(self, call: str, settings: FitSettings) -> None:
        self._retrying(lambda: WorkerPool.assemble(self, call, settings))
        self._call = call, settings

    def tell_one(self, worker: int, **message: Any) -> None:
        self._retrying(lambda: WorkerPool.tell_one(self, worker, **message))
        self._note(_Entry(worker, message))

    def answer_of(self, worker: int) -> dict[str, Any]:
        def take() -> dict[str, Any]:
            is_early = worker == 0 and self._early_requests
            return self._early_requests.pop(0) if is_early else WorkerPool.answer_of(self, worker)

        answer = self._retrying(take)
        self._note(_Entry(worker, None, answer.get("token")))
        return answer

    def wants_values(self) -> bool:
        is_old = time.monotonic() - self._journal_began > _MOST_SECONDS_TO_REPEAT
        return is_old or self._journal_bytes > _MOST_BYTES

    def note_values(self, values: Mapping[int, np.ndarray]) -> None:
        self._journal = [
            entry
            for entry in self._journal
            if entry.command and entry.command["verb"] in _LASTING_VERBS
        ]
        assign = {"verb": "assign", "values": values}
        self._journal += [_Entry(worker, assign) for worker in range(len(self.members))]
        self._journal_bytes = 0
        self._journal_began = time.monotonic()

    def _note(self, entry: _Entry) -> None:
        if self._is_retrying:  # It is part of assembling.
            return
        self._journal.append(entry)
        if entry.command and entry.command["verb"] not in _LASTING_VERBS:
            content: Any = entry.command
            leaves = optree.tree_leaves(content)
            self._journal_bytes += sum(getattr(leaf, "nbytes", 0) for leaf in leaves)

    def _retrying(self, exchange: Callable[[], T]) -> T:
        if self._is_retrying:
            return exchange()
        self._is_retrying = True
        try:
            return self._until_it_works(exchange)
        finally:
            self._is_retrying = False

    def _until_it_works(self, exchange: Callable[[], T]) -> T:
        has_failed = False
        while True:
            try:
                if has_failed:
                    self._start_again()
                return exchange()
            except RunError as error:
                most = self._settings.max_restarts
                if isinstance(error, UserError | Stopped) or self._restarts == most:
                    raise
                self._restarts += 1
                log.warning(f"{error.cause} Restart {self._restarts} of {most}.")
                has_failed = True

    def _start_again(self) -> None:
        self.dismiss(self._settings.peer_timeout)
        self._start()
        self._early_requests = []
        if self._call:
            super().assemble(*self._call)
        for worker, command, token in self._journal:
            if command:
                super().tell_one(worker, **command)
            else:
                self._skip_answer(worker, token)

    def _skip_answer(self, worker: int, token: str | None) -> None:
        """A step's Python ops may ask in another order than they did before."""
        for place, request in enumerate(self._early_requests):
            if request["token"] == token:
                del self._early_requests[place]
                return
        while (answer := super().answer_of(worker)).get("token") != token:
            self._early_requests.append(answer)

"""Saves checkpoints while training goes on.

A save starts with a snapshot. A thread hashes each replica's weights, the workers compare the
hashes between two steps, and the chief's thread writes the file. Only the loop's own thread may
talk to the other workers, so they look at how things stand about once a second.
"""

import time
from collections.abc import Callable, Sequence
from concurrent import futures

import numpy as np

from official.distribute import exits
from official.distribute.team import Team
from official.outputs.checkpoints import Checkpoints, Content
from official.training import state as states
from official.training.state import State

_SECONDS_BETWEEN_LOOKS = 1
_MOST_STEPS_BETWEEN_LOOKS = 200


class Saver:
    """Saves `state` into `checkpoints`. Every worker calls its methods at the same points."""

    def __init__(self, state: State, team: Team, checkpoints: Checkpoints) -> None:
        self._state = state
        self._team = team
        self._checkpoints = checkpoints
        self._finite_names = list(states.weights_that_must_be_finite(state.model))
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._hashing: futures.Future[list[str]] | None = None
        self._waiting: tuple[Content, int] | None = None  # To be written, with how many to keep.
        self._writing: futures.Future[None] | None = None
        self._last_start = self._last_look = time.monotonic()
        self._steps_between_looks = self._steps_until_look = 1

    def start(self, keep: int) -> None:
        """Takes a snapshot, once any earlier save is done."""
        self.finish()
        self._last_start = time.monotonic()
        content = self._state.snapshot()
        has_copies = self._team.num_replicas > 1
        replicas = states.weights_by_replica(self._state.model, self._team) if has_copies else []
        hashing = self._thread.submit(self._examine, content, replicas)
        if self._team.size == 1:
            self._write_soon(content, keep, hashing.result)
        else:
            self._hashing, self._waiting = hashing, (content, keep)

    def between_steps(self, every_seconds: float) -> bool:
        """Moves a save on, and raises if it has failed. Returns whether the next one is due."""
        self._steps_until_look -= 1
        if self._steps_until_look > 0:
            return False
        now = time.monotonic()
        work = self._hashing or self._writing
        report = [work is None or work.done(), now - self._last_start, now - self._last_look]
        reports = self._team.gather(report)
        _, since_save, since_look = reports[0]  # The chief's clock counts.
        self._last_look = now
        if self._team.size > 1:
            steps = self._steps_between_looks * _SECONDS_BETWEEN_LOOKS / max(since_look, 1e-6)
            self._steps_between_looks = int(np.clip(steps, 1, _MOST_STEPS_BETWEEN_LOOKS))
        self._steps_until_look = self._steps_between_looks

        if not all(is_done for is_done, *_ in reports):
            return False
        if self._hashing:
            self.compare()
            return False
        self.finish()
        return bool(0 < every_seconds <= since_save)

    def compare(self) -> None:
        """Waits for the hashes. From then on, the save needs nothing more of the loop."""
        hashing, waiting = self._hashing, self._waiting
        self._hashing = self._waiting = None
        if hashing and waiting:
            by_worker = self._team.gather(self._team.together(hashing.result))
            hashes = [sha for worker in by_worker for sha in worker]
            states.check_same_hashes(hashes, waiting[0].progress["step"])
            self._write_soon(*waiting, lambda: hashes)

    def finish(self) -> None:
        """Returns once the last snapshot is durable."""
        self.compare()
        writing, self._writing = self._writing, None
        if writing:
            self._team.together(writing.result)

    def close(self) -> None:
        """Lets a write end that is under way. This needs no other worker."""
        with self._team.watchdog.patient():
            futures.wait([self._writing] if self._writing else [])

    def _examine(self, content: Content, replicas: Sequence[Sequence[np.ndarray]]) -> list[str]:
        weights = {name: content.arrays[name] for name in self._finite_names}
        states.check_finite(weights, content.progress["step"])
        return list(map(states.sha256, replicas))

    def _write_soon(self, content: Content, keep: int, hashes: Callable[[], list[str]]) -> None:
        step, best_step = content.progress["step"], content.progress["best_step"]

        def write() -> None:
            states.check_same_hashes(hashes(), step)
            if self._team.is_chief:
                self._checkpoints.save(step, content, keep, best_step)

        self._writing = self._thread.submit(write)
        exits.saves_under_way.add(self._writing)

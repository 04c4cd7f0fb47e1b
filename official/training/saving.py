"""Saves checkpoints while training goes on.

A save has a snapshot and two stages in the background: each worker hashes its replicas' weights,
and if all agree, the chief writes the file. Only the loop's own thread may talk to other workers,
so a cluster goes from one stage to the next between two steps.
"""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from official.distribute.team import Team
from official.outputs.background import Background
from official.outputs.checkpoints import Checkpoints, Content
from official.training import state as states
from official.training.state import State

_SECONDS_BETWEEN_LOOKS = 0.5  # In a cluster, a look at the clock is a collective.
_MOST_STEPS_BETWEEN_LOOKS = 50


class Saver:
    """Saves `state` into `checkpoints`. Every worker calls its methods at the same points."""

    def __init__(self, state: State, team: Team, checkpoints: Checkpoints) -> None:
        self._state = state
        self._team = team
        self._checkpoints = checkpoints
        self._finite_names = list(states.weights_that_must_be_finite(state.model))
        self._background = Background()
        self._unverified: tuple[int, Callable[[], None]] | None = None  # A step, and its writing.
        self._last_start = self._last_look = time.monotonic()
        self._steps_since_look = 0
        self._steps_between_looks = 1

    def start(self, keep: int) -> None:
        """Takes a snapshot, once any earlier save is done."""
        self.finish()
        self._last_start = time.monotonic()
        step, content = self._state.progress.step, self._state.snapshot()
        has_copies = self._team.num_replicas > 1
        replicas = states.weights_by_replica(self._state.model, self._team) if has_copies else []
        examine = functools.partial(self._examine, content, replicas)
        write = functools.partial(self._write, content, keep)

        def both_stages() -> None:
            states.check_same_hashes(examine(), step)
            write()

        if self._team.size == 1:
            self._background.start(both_stages)
        else:
            self._background.start(examine)
            self._unverified = step, write

    def verify_and_start_writing(self) -> None:
        """Waits for the hashes. From then on, the save needs nothing more of the loop."""
        unverified, self._unverified = self._unverified, None
        if unverified:
            step, write = unverified
            by_worker = self._team.gather(self._team.together(self._background.finish))
            states.check_same_hashes([sha for worker in by_worker for sha in worker], step)
            self._background.start(write)

    def finish(self) -> None:
        """Returns once the last snapshot is durable."""
        self.verify_and_start_writing()
        if not self._background.is_idle:
            self._team.together(self._background.finish)

    def finish_alone(self) -> None:
        """As `finish`, when the other workers cannot be asked. An unverified snapshot is lost."""
        with self._team.watchdog.patient():
            self._background.finish()

    def between_steps(self, every_seconds: float) -> bool:
        """Moves a save on, and raises if it has failed. Returns whether the next one is due."""
        self._steps_since_look += 1
        if self._steps_since_look < self._steps_between_looks and not self._unverified:
            return False
        now = time.monotonic()
        report = [self._background.is_running, now - self._last_start, now - self._last_look]
        reports = self._team.gather(report)
        _, since_save, since_look = reports[0]  # The chief's clock counts.
        self._plan_next_look(since_look)
        self._last_look = now

        if any(is_running for is_running, *_ in reports):
            return False
        if self._unverified:
            self.verify_and_start_writing()
            return False
        self.finish()
        return bool(0 < every_seconds <= since_save)

    def _plan_next_look(self, since_look: float) -> None:
        """The interval grows by a step at most, so that one quick step does not decide it."""
        if self._team.size > 1:
            steps_that_fit = self._steps_since_look * _SECONDS_BETWEEN_LOOKS / max(since_look, 1e-6)
            most = min(self._steps_between_looks + 1, _MOST_STEPS_BETWEEN_LOOKS)
            self._steps_between_looks = int(np.clip(steps_that_fit, 1, most))
        self._steps_since_look = 0

    def _examine(self, content: Content, replicas: Sequence[Sequence[np.ndarray]]) -> list[str]:
        """Returns a hash for each replica."""
        weights = {name: content.arrays[name] for name in self._finite_names}
        states.check_finite(weights, content.progress["step"])
        return list(map(states.sha256, replicas))

    def _write(self, content: Content, keep: int) -> None:
        if self._team.is_chief:
            progress = content.progress
            self._checkpoints.save(progress["step"], content, keep, progress["best_step"])

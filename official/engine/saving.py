"""Saves checkpoints while training goes on, for a task and for `api.fit`.

A save has a snapshot and two stages in the background: each worker hashes its replicas' weights,
and if all agree, the chief writes the file. Only the loop's own thread may talk to other workers,
so a cluster goes from one stage to the next between two steps.
"""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from official.distribute import exits
from official.distribute.process_group import ProcessGroup
from official.engine import host_weights
from official.engine.state import Snapshot
from official.errors import RunError
from official.run.checkpoints import Checkpoints
from official.training.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.5  # In a cluster, a look at the clock is a collective.
_MOST_STEPS_BETWEEN_LOOKS = 50


class _Unverified(NamedTuple):
    snapshot: Snapshot
    write: Callable[[], None]


class Saver:
    """Says when a save is due, and writes it. Every worker calls it at the same points."""

    def __init__(
        self, checkpoints: Checkpoints, settings: Settings, process_group: ProcessGroup
    ) -> None:
        self._checkpoints = checkpoints
        self._settings = settings
        self._process_group = process_group
        self._thread = futures.ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._stage: futures.Future[Any] | None = None
        self._unverified: _Unverified | None = None
        self._last_start = self._last_look = time.monotonic()
        self._steps_since_look = 0
        self._steps_between_looks = 1

    def is_scheduled(self, step: int) -> bool:
        return step > 0 and step % self._settings.checkpoint_every_steps == 0

    def start(self, take_snapshot: Callable[[], Snapshot], prunes: bool = True) -> None:
        """Waits for any earlier save first, so that only one snapshot is in memory.

        Args:
            take_snapshot: Called before this returns.
            prunes: Whether older checkpoints may go. They must stay if these weights may be bad.
        """
        self.finish()
        self._last_start = time.monotonic()
        snapshot = take_snapshot()
        check = functools.partial(_check_and_hash, snapshot)
        write = functools.partial(self._write, snapshot, prunes)

        def both_stages() -> None:
            host_weights.check_same_hashes(check(), snapshot.step)
            write()

        if self._process_group.size == 1:
            self._start_stage(both_stages)
        else:
            self._start_stage(check)
            self._unverified = _Unverified(snapshot, write)

    def verify_and_start_writing(self) -> None:
        """Waits for the hashes. From then on, the save needs nothing more of the loop."""
        unverified, self._unverified = self._unverified, None
        if unverified:
            step, write = unverified.snapshot.step, unverified.write
            own_hashes = self._process_group.together(self._finish_stage)
            by_worker = self._process_group.gather(own_hashes)
            host_weights.check_same_hashes([sha for worker in by_worker for sha in worker], step)
            self._start_stage(write)

    def finish(self) -> None:
        """Returns once the last snapshot is durable."""
        self.verify_and_start_writing()
        if self._stage:
            self._process_group.together(self._finish_stage)

    def finish_alone(self) -> None:
        """As `finish`, when the other workers cannot be asked. An unverified snapshot is lost."""
        with self._process_group.watchdog.patient():
            self._finish_stage()

    def save_without_peers(self, take_snapshot: Callable[[], Snapshot]) -> None:
        """After a peer is lost. Their weights cannot be compared, so no older checkpoint goes."""
        unverified, self._unverified = self._unverified, None
        self._finish_stage()
        snapshots = [unverified.snapshot] if unverified else []  # It may be that of the best step.
        for snapshot in (*snapshots, take_snapshot()):
            if snapshot.kept_step not in (None, snapshot.step, *self._checkpoints.steps()):
                raise RunError("It would name a best checkpoint that the chief has not written.")
            host_weights.check_same_hashes(_check_and_hash(snapshot), snapshot.step)
            self._checkpoints.save(snapshot.step, snapshot.content, sys.maxsize, snapshot.kept_step)

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Finishes after the block. A save that fails does not hide the block's own error."""
        try:
            yield
        except BaseException:
            try:
                self.finish_alone()
            except RunError as failure:
                log.warning(f"The last steps are not saved. {failure}")
            raise
        self.finish()

    def between_steps(self) -> bool:
        """Moves a save on, and raises if it has failed. Returns whether it is time for the next."""
        self._steps_since_look += 1
        if self._steps_since_look < self._steps_between_looks and not self._unverified:
            return False
        now = time.monotonic()
        is_running = self._stage is not None and not self._stage.done()
        report = [is_running, now - self._last_start, now - self._last_look]
        reports = self._process_group.gather(report)
        _, since_save, since_look = reports[0]  # The chief's clock counts.
        self._plan_next_look(since_look)
        self._last_look = now

        if any(is_running for is_running, *_ in reports):
            return False
        if self._unverified:
            self.verify_and_start_writing()
            return False
        self.finish()
        return bool(0 < self._settings.checkpoint_every_seconds <= since_save)

    def _plan_next_look(self, since_look: float) -> None:
        """The interval grows by a step at most, so that one quick step does not decide it."""
        if self._process_group.size > 1:
            steps_that_fit = self._steps_since_look * _SECONDS_BETWEEN_LOOKS / max(since_look, 1e-6)
            most = min(self._steps_between_looks + 1, _MOST_STEPS_BETWEEN_LOOKS)
            self._steps_between_looks = int(np.clip(steps_that_fit, 1, most))
        self._steps_since_look = 0

    def _start_stage(self, work: Callable[[], Any]) -> None:
        assert self._stage is None
        self._stage = self._thread.submit(work)
        exits.saves_under_way.add(self._stage)

    def _finish_stage(self) -> Any:
        stage, self._stage = self._stage, None
        return stage.result() if stage else None

    def _write(self, snapshot: Snapshot, prunes: bool) -> None:
        if self._process_group.is_chief:
            keep = self._settings.keep_checkpoints if prunes else sys.maxsize
            self._checkpoints.save(snapshot.step, snapshot.content, keep, snapshot.kept_step)


def _check_and_hash(snapshot: Snapshot) -> list[str]:
    """Returns a hash for each replica."""
    host_weights.check_finite(snapshot.must_be_finite, snapshot.step)
    return list(map(host_weights.sha256, snapshot.replicas))

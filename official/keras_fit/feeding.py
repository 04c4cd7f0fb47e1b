"""Says once if the workers wait for the user's pipeline."""

import contextlib
import logging
import time
from collections.abc import Iterator

from official.observers.input_watch import LEAST_SECONDS, TOLERATED

log = logging.getLogger(__name__)


class Feeding:
    """A batch is made while the one before is computed, so the slower of the two sets the pace."""

    def __init__(self) -> None:
        self._making_seconds = 0.0  # Of the latest batch.
        self._seconds = 0.0
        self._waited = 0.0
        self._steps = 0
        self._has_warned = False

    @contextlib.contextmanager
    def making_a_batch(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._making_seconds = time.perf_counter() - started

    def after_step(self, step_seconds: float) -> None:
        making_seconds, self._making_seconds = self._making_seconds, 0.0
        self._steps += 1
        if self._steps == 1 or self._has_warned:  # The first step traces.
            return
        self._seconds += max(making_seconds, step_seconds)
        self._waited += max(making_seconds - step_seconds, 0)
        if self._seconds >= LEAST_SECONDS and self._waited > TOLERATED * self._seconds:
            self._has_warned = True
            log.warning(
                f"Training has waited for input {self._waited / self._seconds:.0%} of the time. "
                "Give the dataset `num_parallel_calls` and `prefetch`, or a PyDataset `workers`."
            )

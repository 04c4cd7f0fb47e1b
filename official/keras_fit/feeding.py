"""Says once if the workers wait for the user's pipeline."""

import contextlib
import time
from collections.abc import Iterator

from official.engine.observers.input_watch import InputWait

_ADVICE = "Give the dataset `num_parallel_calls` and `prefetch`, or a PyDataset `workers`."


class Feeding:
    """A batch is made while the one before is computed, so the slower of the two sets the pace."""

    def __init__(self) -> None:
        self._making_seconds = 0.0  # Of the latest batch.
        self._wait = InputWait()

    @contextlib.contextmanager
    def making_a_batch(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._making_seconds = time.perf_counter() - started

    def after_step(self, step_seconds: float) -> None:
        making_seconds, self._making_seconds = self._making_seconds, 0.0
        waited = max(making_seconds - step_seconds, 0)
        self._wait.add(step_seconds + waited, waited)
        self._wait.warn_once(self._wait.fraction, "Training", _ADVICE)

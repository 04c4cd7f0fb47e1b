"""Times the steps of any trainer in the same way, from inside its chief process."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

WARM_UP_SECONDS, WARM_UP_STEPS, LEAST_STEPS = 1.0, 2, 3


class Stopwatch:
    """Call `tick` after each finished step. The harness ends the trainer once this has written.

    `counters` returns running totals, of which the result holds the growth for each timed step.
    """

    def __init__(self, is_chief: bool, counters: Callable[[], dict[str, float]] = dict) -> None:
        self._path = Path(os.environ["BENCHMARK_RESULT"])
        self._seconds = float(os.environ["BENCHMARK_SECONDS"])
        self._running, self._counters = is_chief, counters
        self._warm_up: list[float] = []
        self._before: dict[str, float] | None = None
        self._examples, self._megabytes = 0, list[float]()
        self._process = psutil.Process()

    def tick(self, examples: int) -> None:
        if not self._running:
            return
        now = time.time()
        if self._before is None:
            self._warm_up.append(now)
            if len(self._warm_up) >= WARM_UP_STEPS and now - self._warm_up[0] >= WARM_UP_SECONDS:
                self._before = self._counters()
            return
        self._examples += examples
        self._megabytes.append(self._process.memory_info().rss / 2**20)
        steps, seconds = len(self._megabytes), now - self._warm_up[-1]
        if steps >= LEAST_STEPS and seconds >= self._seconds:
            self._write(steps, seconds, self._before)
            self._running = False

    def _write(self, steps: int, seconds: float, before: dict[str, float]) -> None:
        result = {
            "first_step_at": self._warm_up[0],
            "examples_per_second": self._examples / seconds,
            "steps": steps,
            "step_seconds": seconds / steps,
            "megabytes_after_a_tenth": max(self._megabytes[: -(-steps // 10)]),
            "megabytes_at_the_end": max(self._megabytes),
            **{name: (total - before[name]) / steps for name, total in self._counters().items()},
        }
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(result))
        partial.replace(self._path)

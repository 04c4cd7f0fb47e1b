"""How any trainer tells the harness of its steps: its chief adds a line to a file for each."""

import json
import os
import time

import psutil

VARIABLE = "BENCHMARK_TICKS"


class Stopwatch:
    def __init__(self, is_chief: bool) -> None:
        self._file = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND) if is_chief else None
        self._process = psutil.Process()

    def tick(self, examples: int, **of_this_step: float) -> None:
        """Call it after each finished step."""
        if self._file is not None:
            megabytes = self._process.memory_info().rss / 2**20
            line = {"time": time.time(), "examples": examples, "megabytes": megabytes}
            os.write(self._file, json.dumps(line | of_this_step).encode() + b"\n")

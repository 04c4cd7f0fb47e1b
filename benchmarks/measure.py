"""Runs a command, and measures it from outside."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    lines: list[tuple[float, str]]  # What it printed, and how many seconds after its start.


def run_model(model: str, *flags: str | Path, **options: Any) -> Measurement:
    """`options` are for `subprocess.Popen`."""
    command = [sys.executable, "-m", f"official.{model}", *map(str, flags)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        assert process.stdout
        lines = [(time.perf_counter() - started, line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return Measurement(time.perf_counter() - started, usage.ru_maxrss / 1024, lines)

"""One case in processes of its own, which are frozen between its turns."""

import contextlib
import dataclasses
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from . import cases, stopwatch
from .cases import OURS, Case

ROOT = Path(__file__).parents[2]
_MODULES = {OURS: "ours", "keras": "peers.keras_fit", "tf_keras": "peers.keras_fit"}
_WARM_UP_SECONDS, _WARM_UP_STEPS = 1.0, 2
_PATIENCE_SECONDS = 900
_OF_EACH_STEP = ("input_seconds", "communication_seconds", "bytes_sent")


class TrialError(Exception):
    """The trainer ended or hung."""


class Trial(contextlib.ExitStack):
    """Leaving it ends the trainer."""

    def __init__(self, case: Case, python: str = sys.executable) -> None:
        super().__init__()
        self.case = case
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log = self.enter_context((folder / "log").open("w+", errors="replace"))
        self._lines = self.enter_context((folder / "ticks").open("w+"))
        self._ticks: list[dict[str, float]] = []
        self._started = time.time()
        self._process = psutil.Popen(
            [python, "-m", f"benchmarks.speed.{_module(case)}"],
            cwd=folder,
            env=os.environ | _environment(case) | {stopwatch.VARIABLE: str(folder / "ticks")},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self._family: list[psutil.Process] = [self._process]
        self.callback(self._process.wait)
        self.callback(self._signal, signal.SIGKILL)
        if case.variant == "alone" and not case.on_gpu:
            cores = self._process.cpu_affinity()
            self._process.cpu_affinity(cores[: max(len(cores) // case.replicas, 1)])

    def warm_up(self) -> None:
        self._run(_WARM_UP_SECONDS, _WARM_UP_STEPS)

    def turn(self, seconds: float) -> dict[str, float]:
        """Times whole steps for at least `seconds`, and returns the figures so far."""
        first, *ticks = self._run(seconds, 1)
        elapsed = ticks[-1]["time"] - first["time"]
        memory = [tick["megabytes"] for tick in self._ticks]
        return {
            "examples_per_second": sum(tick["examples"] for tick in ticks) / elapsed,
            "step_seconds": elapsed / len(ticks),
            **{k: statistics.mean(t[k] for t in ticks) for k in _OF_EACH_STEP if k in first},
            "first_step_seconds": self._ticks[0]["time"] - self._started,
            "peak_megabytes": sum(map(_peak_megabytes, self._family)),
            "steps": len(self._ticks),
            "megabytes_grown": max(memory) - max(memory[: -(-len(memory) // 10)]),
        }

    def megabytes(self, steps: int) -> list[float]:
        """Takes `steps` more steps, and returns the chief's memory after each."""
        return [tick["megabytes"] for tick in self._run(0, steps)[:steps]]

    def _run(self, seconds: float, steps: int) -> list[dict[str, float]]:
        """The step that was under way when the trainer froze only marks the start."""
        self._read()
        before, deadline = len(self._ticks), time.time() + _PATIENCE_SECONDS + seconds
        self._signal(signal.SIGCONT)
        while True:
            time.sleep(0.03)
            self._read()
            new = self._ticks[before:]
            if len(new) > steps and new[-1]["time"] - new[0]["time"] >= seconds:
                self._signal(signal.SIGSTOP)
                return new
            if self._process.poll() is not None or time.time() > deadline:
                self._log.seek(0)
                raise TrialError(f"{self.case} gave no timing:\n{self._log.read()[-3000:]}")

    def _read(self) -> None:
        self._ticks += map(json.loads, self._lines.readlines())

    def _signal(self, number: signal.Signals) -> None:
        """The launcher is the first to freeze and the last to wake, so that it notices nothing."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family = [self._process, *self._process.children(recursive=True)]
        for process in self._family[:: -1 if number == signal.SIGCONT else 1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def bare_import_seconds() -> float:
    """Up to the end of `import tensorflow`. A first import brings its files into memory."""
    program = "import tensorflow, os; os._exit(0)"
    for _ in range(2):
        started = time.time()
        subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    return time.time() - started


def _module(case: Case) -> str:
    if case.variant == "api.fit":
        return "our_fit"
    return _MODULES.get(case.trainer, f"peers.{case.trainer}")


def _environment(case: Case) -> dict[str, str]:
    env = {
        cases.VARIABLE: json.dumps(dataclasses.asdict(case)),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(cases.FOREVER),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Frozen trainers share the GPUs.
    }
    if case.variant.startswith("oneDNN"):  # Which of the two TensorFlow ships depends on the CPU.
        env["TF_ENABLE_ONEDNN_OPTS"] = str(int(case.variant.startswith("oneDNN on")))
    if case.variant == "api.fit":  # As in a script that imports `official.api` before Keras.
        env["TF_ENABLE_ONEDNN_OPTS"] = "1"
    env |= {"TF_USE_LEGACY_KERAS": "1"} if case.trainer == "tf_keras" else {}
    return env if case.on_gpu else env | {"CUDA_VISIBLE_DEVICES": ""}


def _peak_megabytes(process: psutil.Process) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))

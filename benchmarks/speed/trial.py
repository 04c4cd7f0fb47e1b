"""Starts one case in new processes, waits for its stopwatch, and ends it."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from .cases import OURS, VARIABLE, Case

ROOT = Path(__file__).parents[2]
_MODULES = {OURS: "ours", "keras": "peers.keras_fit", "tf_keras": "peers.keras_fit"}
_SECONDS_TO_START = 900


class TrialError(Exception):
    """The trainer ended or hung before it was timed."""


def measure(case: Case, seconds: float, python: str = sys.executable) -> dict[str, float]:
    module = _MODULES.get(case.trainer, f"peers.{case.trainer}")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        path = Path(folder, "result.json")
        env = os.environ | _environment(case)
        env |= {"BENCHMARK_RESULT": str(path), "BENCHMARK_SECONDS": str(seconds)}
        started = time.time()
        process = psutil.Popen(
            [python, "-m", f"benchmarks.speed.{module}"],
            cwd=folder,
            env=env,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            if case.variant == "alone" and not case.on_gpu:
                cores = process.cpu_affinity()
                process.cpu_affinity(cores[: max(len(cores) // case.replicas, 1)])
            while not path.exists():
                if (
                    process.poll() is not None
                    or time.time() > started + _SECONDS_TO_START + seconds
                ):
                    log.seek(0)
                    raise TrialError(f"{case} gave no timing:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            result: dict[str, float] = json.loads(path.read_text())
            result["peak_megabytes"] = sum(map(_peak_megabytes, _family(process)))
        finally:
            _end(process)
    result["first_step_seconds"] = result.pop("first_step_at") - started
    return result


def bare_import_seconds() -> float:
    """Up to the end of `import tensorflow`, without the time that Python takes to exit."""
    started = time.time()
    program = "import tensorflow, os; os._exit(0)"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    return time.time() - started


def _environment(case: Case) -> dict[str, str]:
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    env = {VARIABLE: json.dumps(dataclasses.asdict(case)), "PYTHONPATH": os.pathsep.join(paths)}
    if case.variant.startswith("oneDNN"):  # Which of the two TensorFlow ships depends on the CPU.
        env["TF_ENABLE_ONEDNN_OPTS"] = str(int(case.variant == "oneDNN on"))
    env |= {"TF_USE_LEGACY_KERAS": "1"} if case.trainer == "tf_keras" else {}
    return env if case.on_gpu else env | {"CUDA_VISIBLE_DEVICES": ""}


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _peak_megabytes(process: psutil.Process) -> float:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM"))


def _end(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        family = _family(process)
        for member in reversed(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        while any(_is_alive(member) for member in family):
            time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False

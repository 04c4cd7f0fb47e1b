"""The runs that are disturbed, and how to tell where they stand."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from official import files
from official.run.checkpoints import Checkpoints, decode

RECIPES = {
    "mnist": "official.mnist --deterministic -bs 24 --micro_batch_size 8 -te 50",
    "resnet": "official.resnet --deterministic --image_size 16 -bs 12 --bn_group_size 4 -te 50",
    "unet": "official.unet --deterministic --depth 2 --crop_size 32 -bs 6 -te 500",
    "detr": "official.detr --deterministic --image_size 32 -bs 6 --micro_batch_size 2 -te 50",
    "fit": "benchmarks.faults.fit",
}


class Run:
    """A recipe in its folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.checkpoints = Checkpoints(folder)

    @contextlib.contextmanager
    def started(self, flags: str) -> Iterator[psutil.Popen]:
        words = f"{RECIPES[self.name]} {flags}".split()
        command = [sys.executable, "-m", *words, "--model_dir", str(self.folder)]
        job = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        try:
            yield job
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (*job.children(), job):
                    process.kill()

    def newest_step(self) -> int:
        return max(self.checkpoints.steps(), default=0)

    def check_checkpoints(self) -> None:
        """Each must be whole, so that no resume falls back on an older one."""
        for step in self.checkpoints.steps():
            decode(self.checkpoints.path(step).read_bytes())

    def saves_under_way(self) -> set[Path]:
        return set(self.checkpoints.folder.glob(f"{files.PARTIAL}*"))

    def hash_at(self, step: int) -> str:
        with self.started(f"--max_train_steps {step}") as job:
            _, message = job.communicate(timeout=1800)
        require(job.returncode == 0, message)
        return str(json.loads((self.folder / "results.json").read_text())["weights_sha256"])


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"Failed: {fault}")


def wait_until(condition: Callable[[], object], seconds: float, fault: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        require(time.monotonic() < deadline, fault)
        time.sleep(0.001)

"""What the manifest costs beside 0.3.0, which had none: `python -m benchmarks.manifest`.

The targets: a first start adds at most 1.3 times the time of reading the files, a resume takes at
most 1.5 times as long, and ten times the files cost at most twelve times as much. It needs a git
checkout, and 12 GB in the temporary folder.
"""

import argparse
import collections
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import run_model
from official.distribute.devices import allowed_cores

CHECKOUT = Path(__file__).parents[2]
RELEASE = "942b197"
CLASSES = 100
FIRST_START, RESUME, TEN_TIMES = 1.3, 1.5, 12


def write_photographs(folder: Path, count: int) -> list[Path]:
    """JPEGs of 500 x 375 and about 110 kB, as in ImageNet. Each has its number as a comment."""
    coarse = np.random.RandomState(0).randint(0, 256, (125, 167, 3), np.uint8)
    content = io.BytesIO()
    Image.fromarray(coarse).resize((500, 375)).save(content, "JPEG", quality=88, comment="#" * 12)
    paths = [folder / f"class_{n % CLASSES}/photo_{n}.jpg" for n in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.getvalue().replace(b"#" * 12, b"%012d" % number))
    os.sync()
    return sorted(paths)


def drop_from_memory(paths: Sequence[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(paths: Sequence[Path], threads: int) -> float:
    def read(names: Sequence[str]) -> None:
        for name in names:
            with open(name, "rb", buffering=0) as file:
                file.read()

    chunks = [list(map(str, paths[start : start + 256])) for start in range(0, len(paths), 256)]
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, chunks))
    return time.perf_counter() - started


class Bench:
    """Each figure is taken in a new process, with an empty cache folder."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        command = ["git", "-C", str(CHECKOUT), "archive", RELEASE, "official"]
        archive = subprocess.run(command, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(scratch / "release", filter="data")
        self.code = {"0.3.0": scratch / "release", "now": CHECKOUT}
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)

    def round(self, paths: Sequence[Path], size: str) -> None:
        data = paths[0].parents[1]
        for place in ("disk", "memory"):
            for threads in (1, allowed_cores()):
                if place == "disk":
                    drop_from_memory(paths)
                self._note(f"{size}: reading from {place}, {threads} thread(s)", paths, threads)
            for version in self.code:
                shutil.rmtree(self._scratch / version, ignore_errors=True)
                if place == "disk" and version == "now":  # 0.3.0 reads no file.
                    drop_from_memory(paths)
                self._start(f"{size}: first start from {place}, {version}", version, data)
        for version in self.code:
            self._start(f"{size}: resume, {version}", version, data)

    def resume_commands(self, data: Path, rounds: int) -> None:
        """The time from a whole command's start to its first step."""
        for step in range(1, rounds + 2):
            for version, code in self.code.items():
                folder = self._scratch / f"command of {version}"
                flags = f"-bs 32 --log_every_steps 1 --max_train_steps {step}".split()
                places = "--data_dir", data, "--model_dir", folder
                done = run_model("resnet", *places, *flags, cwd=code, env=self._environment(code))
                seconds = next(when for when, line in done.lines if line.startswith("step "))
                if step > 1:
                    self.seconds[f"resumed command, {version}"].append(seconds)

    def median(self, name: str) -> float:
        return float(np.median(self.seconds[name]))

    def _note(self, name: str, paths: Sequence[Path], threads: int) -> None:
        self.seconds[name].append(seconds_to_read(paths, threads))

    def _start(self, name: str, version: str, data: Path) -> None:
        script = Path(__file__).with_name("start.py")
        command = [sys.executable, *map(str, (script, data, self._scratch / version))]
        environment = self._environment(self.code[version])
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        self.seconds[name].append(float(done.stdout))

    def _environment(self, code: Path) -> dict[str, str]:
        cache = tempfile.mkdtemp(dir=self._scratch)
        return os.environ | {"PYTHONPATH": str(code), "XDG_CACHE_HOME": cache}


def report(bench: Bench) -> bool:
    """Prints the medians and the ratios, and returns whether the targets are met."""
    for name, seconds in bench.seconds.items():
        print(f"{name}: {bench.median(name):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    median, ratios = bench.median, {}
    for place in ("disk", "memory"):
        before, now = (median(f"all: first start from {place}, {v}") for v in ("0.3.0", "now"))
        readings = [name for name in bench.seconds if name.startswith(f"all: reading from {place}")]
        reading = min(map(median, readings))
        ratios[f"added to a first start, over reading from {place}"] = (
            (now - before) / reading,
            FIRST_START,
        )
    commands = median("resumed command, now") / median("resumed command, 0.3.0")
    ratios["a resumed command, over 0.3.0's"] = commands, RESUME
    print(f"its data alone: {median('all: resume, now') / median('all: resume, 0.3.0'):.2f}")
    for name in ("first start from memory, now", "resume, now"):
        growth = median(f"all: {name}") / median(f"a tenth: {name}")
        ratios[f"ten times the files, {name}"] = growth, TEN_TIMES
    for name, (ratio, target) in ratios.items():
        print(f"{name}: {ratio:.2f} (at most {target}){'' if ratio <= target else ', missed'}")
    return all(ratio <= target for ratio, target in ratios.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        bench = Bench(scratch)
        counts = {"a tenth": arguments.files // 10, "all": arguments.files}
        paths = {size: write_photographs(scratch / size, count) for size, count in counts.items()}
        for _ in range(arguments.rounds):
            for size in counts:
                bench.round(paths[size], size)
        bench.resume_commands(scratch / "all", arguments.rounds)
        return int(not report(bench))


if __name__ == "__main__":
    sys.exit(main())

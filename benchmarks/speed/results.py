"""The result file: the machine, the versions, and every timing of every case."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

import psutil

from official import files
from official.errors import UserError

from .cases import OURS, Case

FORMAT_VERSION = 2
_PACKAGES = ("samestep", "tensorflow", "keras", "tf_keras", "horovod", "torch", "transformers")


@dataclasses.dataclass
class Results:
    machine: dict[str, Any]
    seconds: float  # The least that each turn is timed for.
    import_seconds: list[float] = dataclasses.field(default_factory=list)
    trials: dict[Case, list[dict[str, float]]] = dataclasses.field(default_factory=dict)

    def values(self, case: Case, figure: str = "examples_per_second") -> list[float]:
        return [trial[figure] for trial in self.trials.get(case, []) if figure in trial]

    def median(self, case: Case, figure: str = "examples_per_second") -> float | None:
        values = self.values(case, figure)
        return statistics.median(values) if values else None

    def ratios(self, first: Case, second: Case) -> list[float]:
        """`first`'s speed over `second`'s in each round that both had, or else of their medians.

        Turns of one round are seconds apart, so a slow spell of the machine mostly cancels.
        """
        ours, theirs = (
            dict(zip(self.values(case, "round"), self.values(case), strict=False))
            for case in (first, second)
        )
        if shared := ours.keys() & theirs.keys():
            return [ours[number] / theirs[number] for number in shared]
        above, below = self.median(first), self.median(second)
        return [above / below] if above and below else []

    def speed_up(self, case: Case) -> float | None:
        """Over one of its replicas alone."""
        ratios = self.ratios(case, case.alone)
        return statistics.median(ratios) if ratios else None

    def next_round(self) -> float:
        return 1 + max((n for case in self.trials for n in self.values(case, "round")), default=0)

    def add(self, case: Case, trial: dict[str, float]) -> None:
        rounded = {name: float(f"{value:.5g}") for name, value in trial.items()}
        self.trials.setdefault(_portable(case), []).append(rounded)

    def forget(self, case: Case) -> None:
        self.trials.pop(_portable(case), None)

    def write(self, path: Path) -> None:
        """One case a line."""
        head = {"format_version": FORMAT_VERSION, **vars(self), "trials": None}
        cases = [json.dumps({"case": vars(c), "trials": t}) for c, t in self.trials.items()]
        text = json.dumps(head).removesuffix("null}") + "[\n" + ",\n".join(cases) + "\n]}\n"
        files.write_bytes(path, text.encode())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{path} has a newer format. Upgrade Samestep.")
            for case in (row["case"] for row in stored["trials"]):
                if version == 1 and case["trainer"] != OURS and Case(**case).processes > 1:
                    # Format 1 pinned every peer's workers, and did not say so.
                    case["variant"] = f"{case['variant']}, pinned".removeprefix(", ")
            stored["trials"] = {Case(**row["case"]): row["trials"] for row in stored["trials"]}
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a result file of this benchmark: {error}") from None


def _portable(case: Case) -> Case:
    """The data's folder is kept by its last name, which means the same on another machine."""
    return dataclasses.replace(case, data_dir=Path(case.data_dir).name)


def describe_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    installed = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    return {
        "date": time.strftime("%Y-%m-%d"),
        "cpu": cpu.get("model name", platform.machine()),
        "vectors": [flag for flag in ("avx2", "avx512f") if flag in cpu.get("flags", "").split()],
        "cores": len(os.sched_getaffinity(0)),
        "gigabytes": round(psutil.virtual_memory().total / 2**30),
        "gpus": gpu_names(),
        "versions": {"python": sys.version.split()[0]}
        | {name: installed[name] for name in _PACKAGES if name in installed},
    }


def gpu_names() -> list[str]:
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return [] if done.returncode else done.stdout.splitlines()

"""Runs a model's own command with `--audit`, and reads what it recorded."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from official.arithmetic import ceil_div
from official.command import process
from official.run import audit_files, config, manifest
from official.run.checkpoints import Checkpoints


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished or failed command. `steps` go as far as it got."""

    folder: Path
    status: int
    error: str
    header: dict[str, Any]  # The first line of its audit.
    steps: dict[int, dict[str, Any]]
    evaluation: dict[str, Any] | None

    def ops(self, kind: str) -> list[str]:
        """The ops in its graphs that are "unknown" to --portable, or that it has "replaced"."""
        path = self.folder / audit_files.OPS
        return json.loads(path.read_text())[kind] if path.exists() else []

    @property
    def num_micro_batches(self) -> int:
        """In the first step."""
        return ceil_div(len(self.steps[1]["examples"]), self.header["micro_batch_size"])


def run(module: str, flags: Sequence[str], folder: Path, threads: int | None = None) -> Run:
    """`threads` is how many ops TensorFlow may run at once; by default, one for each core."""
    flags = [*flags, "--deterministic", "--audit", f"--model_dir={folder}"]
    environment = {"NVIDIA_TF32_OVERRIDE": "0"}  # TF32 rounds more than the tolerances allow.
    if threads is not None:
        environment["TF_NUM_INTEROP_THREADS"] = str(threads)
    status, errors = launch(module, flags, environment)
    audit, results = folder / audit_files.STEPS, folder / "results.json"
    header, *steps = map(json.loads, audit.read_text().splitlines() if audit.exists() else ["{}"])
    evaluation = json.loads(results.read_text())["eval"] if results.exists() else None
    by_number = {step["step"]: step for step in steps}
    return Run(folder, status, error_message(errors), header, by_number, evaluation)


def launch(
    module: str, flags: Sequence[str], environment: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """Returns the command's status and its standard error."""
    arguments = shlex.split(module) if is_script(module) else ["-m", module]
    calls_main = is_script(module) and _has_call(Path(arguments[0]), rb"\b(api|cli)\.main\(")
    if calls_main or not is_script(module):
        arguments += flags
    if not calls_main and _may_call_fit(module):
        arguments = ["-m", "official.verify.fit_script", json.dumps(list(flags)), *arguments]
    done = subprocess.run(
        [sys.executable, *arguments],
        # The first two spare a one-file model a second start.
        env={
            **process.READ_AT_IMPORT,
            **process.SILENT,
            **os.environ,
            **(environment or {}),
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    return done.returncode, done.stderr


def is_script(module: str) -> bool:
    """Whether it is a file with its own arguments, as a shell would take them, and no module."""
    return shlex.split(module)[0].endswith(".py")


def _may_call_fit(module: str) -> bool:
    """Such a program gets seeded, which in a task would hide data that differs by process."""
    if is_script(module):
        return True
    with contextlib.suppress(ImportError, ValueError):  # The run will say what is wrong.
        spec = importlib.util.find_spec(module)
        if spec and spec.has_location and spec.origin:
            return _has_call(Path(spec.origin), rb"\bfit\(")
    return False


def _has_call(source: Path, pattern: bytes) -> bool:
    return source.is_file() and re.search(pattern, source.read_bytes()) is not None


def rewind(source: Run, step: int, folder: Path) -> None:
    """Makes `folder` a copy of the run as it stood at `step`."""
    Checkpoints(folder).folder.mkdir(parents=True)
    shutil.copy(source.folder / config.FILE_NAME, folder)
    if manifest.exists(source.folder):  # A fit has none.
        shutil.copy(source.folder / manifest.FILE_NAME, folder)
    shutil.copy(Checkpoints(source.folder).path(step), Checkpoints(folder).folder)


def error_message(errors: str) -> str:
    """Our own message if there is one, else the end of the traceback."""
    lines = [line for line in errors.splitlines() if line.strip()]
    starts = [i for i, line in enumerate(lines) if line.startswith("Error: ")]
    ours = lines[starts[-1] :] if starts else lines
    return "\n".join(ours[-12:]).removeprefix("Error: ")

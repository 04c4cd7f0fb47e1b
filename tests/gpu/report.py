"""Checks Samestep on this machine's cards, and writes one report: `make test-gpu`.

It runs the tests of this folder, the verifier and the speed benchmark. It exits with 0 if all pass,
with 1 if one fails, and with 2 if there is no card.
"""

import argparse
import dataclasses
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.results import describe_machine
from official import files
from official.distribute import launcher
from tests.gpu import mock, plan
from tests.support import ROOT, processes, words

PARTS = ("tests", "verifier", "benchmark")
_SECONDS_EACH = 2 * 3600
_LAST_LINES = 300


@dataclasses.dataclass(frozen=True)
class Check:
    title: str
    arguments: list[str]  # Of Python.
    table: Path | None = None  # Markdown that it writes, to be shown in place of its output.


@dataclasses.dataclass(frozen=True)
class Outcome:
    check: Check
    verdict: str
    seconds: float
    details: str


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.report", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--models", nargs="+", choices=plan.MODELS, default=plan.MODELS, help="default: all")
    add("--out", type=Path, default=Path("runs/gpu-report.md"), help="default: %(default)s")
    return parser.parse_args()


def choose_checks(parts, models, gpus, scratch):
    counts = sorted({2, gpus}) if gpus > 1 else []
    if "tests" in parts:
        chosen = [] if models == plan.MODELS else ["-k", " or ".join(models)]
        yield Check("Tests", [*words("-m pytest tests/gpu -q --tb=short -rfEs"), *chosen])
    if "verifier" in parts and counts:  # With one card, it would compare layouts on the CPU.
        for model in models:
            replicas = ",".join(map(str, counts))
            command = f"-m official.verify --replicas {replicas} official.{model}"
            yield Check(f"Verifier, {model}", words(command))
    if "benchmark" in parts:
        workloads = [{"resnet": "resnet20 resnet50"}.get(model, model) for model in models]
        layouts = ("--workers", *counts) if counts else ("--strategies one_device --extras",)
        command = words("-m benchmarks.speed --models", *workloads, *layouts, "--out", scratch)
        yield Check("Speed benchmark", command, table=scratch / "results.md")


def environment(gpus):
    """`processes.Process` hides the cards, and drops these variables, unless it is told."""
    own = {k: v for k, v in os.environ.items() if k.startswith(("TF_", "HOROVOD_"))}
    return own | {
        "SAMESTEP_TEST_CARDS": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")
        or ",".join(map(str, range(gpus))),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    }


def perform(check, env, seconds=_SECONDS_EACH):
    started = time.monotonic()
    arguments = map(Path, check.arguments)  # A path is not split at its spaces.
    with processes.Process(processes.PYTHON, *arguments, env=env, cwd=ROOT) as process:
        if processes.until(lambda: process.popen.poll() is not None, seconds):
            verdict = f"FAILED with status {process.status}" if process.status else "passed"
        else:
            verdict = "FAILED to end in time"
    details = fenced("\n".join(process.output.splitlines()[-_LAST_LINES:]))
    if verdict == "passed" and check.table:
        details = check.table.read_text()
    return Outcome(check, verdict, time.monotonic() - started, details)


def describe(gpus):
    """The report's first lines: the machine and the versions."""
    machine = describe_machine()
    names = "MOCK GPUs, not cards" if mock.is_installed() else ", ".join(machine["gpus"])
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    lines = [
        f"# Samestep on GPUs, {machine['date']}\n",
        f"- GPUs: {gpus} ({names})",
        f"- Host: {machine['cpu']}, {machine['cores']} cores, {machine['gigabytes']} GB",
        f"- Versions: {versions}",
        f"- Commit: {output_of('git describe --always --dirty') or 'unknown'}",
    ]
    for command in (
        "nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv",
        "nvidia-smi topo --matrix",
    ):
        if output := output_of(command):
            lines += ["", fenced(output)]
    return "\n".join(lines)


def output_of(command):
    if not shutil.which(command.split()[0]):
        return ""
    done = subprocess.run(command.split(), cwd=ROOT, capture_output=True, text=True, timeout=60)
    return "" if done.returncode else done.stdout.strip()


def render(head, checks, outcomes):
    lines = [head, "", "| check | result | minutes |", "| --- | --- | --- |"]
    lines += [f"| {o.check.title} | {o.verdict} | {o.seconds / 60:.1f} |" for o in outcomes]
    lines += [f"| {check.title} | not run yet | |" for check in checks[len(outcomes) :]]
    for outcome in outcomes:
        command = shlex.join(["python", *outcome.check.arguments])
        lines += ["", f"## {outcome.check.title}", "", f"`{command}`", "", outcome.details]
    return "\n".join(lines) + "\n"


def fenced(text):
    return f"```\n{text}\n```"


def main():
    arguments = parse()
    gpus = launcher.count_gpus()
    if not gpus:
        print("TensorFlow sees no GPU. `make test-mock` checks on mock GPUs.", file=sys.stderr)
        return 2
    head = describe(gpus)
    if gpus == 1:
        head += (
            "\n\nWith one card, no layout of several can be checked, and the verifier is left out."
        )
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="samestep-gpu-") as scratch:
        checks = list(choose_checks(arguments.parts, arguments.models, gpus, Path(scratch)))
        files.write_bytes(arguments.out, render(head, checks, outcomes).encode())
        for check in checks:
            print(f"{check.title}: ", end="", flush=True)
            outcomes.append(perform(check, environment(gpus)))
            print(outcomes[-1].verdict)
            # After each, so that an interrupted run leaves what it has.
            files.write_bytes(arguments.out, render(head, checks, outcomes).encode())
    print(f"The report is in {arguments.out}.")
    return int(any(outcome.verdict != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())

"""Compares `--portable` on this processor and on emulated ones: `python -m benchmarks.portable`.

It needs qemu-x86_64, from Debian's qemu-user. What is finished in --out is not done again.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from official.verify import reference
from official.verify.reference import Outcome

from .series import RUNS


class Processor(NamedTuple):
    variables: Mapping[str, str] = {}
    emulated_as: str | None = None


PROCESSORS = {
    "native": Processor(),
    "avx2": Processor({"ONEDNN_MAX_CPU_ISA": "AVX2"}),
    "avx512": Processor({"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}),
    "haswell": Processor(emulated_as="Haswell"),
    "rome": Processor(emulated_as="EPYC-Rome"),
}
OPS = "ops"  # Beside the runs: each op by itself.
_MIXED = ("native", "rome")  # The workers of the cluster.


@contextlib.contextmanager
def started(processor: Processor, arguments: Sequence[Any], log: Path) -> Iterator[psutil.Popen]:
    emulator = ["qemu-x86_64", "-cpu", processor.emulated_as] if processor.emulated_as else []
    command = [*emulator, sys.executable, "-m", *map(str, arguments)]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        env = {**os.environ, **processor.variables}
        child = psutil.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT)
    try:
        yield child
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()


def wait(child: psutil.Popen, processor: Processor) -> int:
    """A program that starts itself anew would leave the emulator, and so prove nothing."""
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            return int(child.wait(1))
        with contextlib.suppress(FileNotFoundError):
            if processor.emulated_as and "python" in os.readlink(f"/proc/{child.pid}/exe"):
                sys.exit("A run has left the emulator.")


def _result(folder: Path, name: str) -> Path:
    return folder / "ops.json" if name == OPS else folder / name / "results.json"


def run_missing(processor: Processor, names: Sequence[str], folder: Path) -> None:
    missing = [name for name in names if not _result(folder, name).exists()]
    commands: dict[str, list[Any]] = {}
    if runs := [name for name in missing if name != OPS]:
        commands["runs"] = ["benchmarks.portable.series", folder, *runs]
    if OPS in missing:
        commands[OPS] = ["benchmarks.portable.ops", _result(folder, OPS)]
    for name, arguments in commands.items():
        log = folder / f"{name}.log"
        with started(processor, arguments, log) as child:
            if wait(child, processor):
                sys.exit(f"A run has failed; see {log}.")


def report(names: Sequence[str], processors: Sequence[str], out: Path) -> bool:
    """Prints a row for each run, and returns whether each has one outcome."""
    print("".join(f"{cell:<18}" for cell in ["", *processors]))
    all_same = True
    for name in names:
        if name == OPS:
            tables = [json.loads(_result(out / each, OPS).read_text()) for each in processors]
            unlike = [case for case in tables[0] if len({table[case] for table in tables}) > 1]
            print(f"{len(tables[0])} cases of single ops, of which differ: {unlike or 'none'}")
            all_same &= not unlike
            continue
        outcomes = [Outcome.of_run(out / each / name) for each in processors]
        module = f"official.{name}"
        expected = reference.stored_outcome(module) if module in reference.RUNS else outcomes[0]
        is_same = all(outcome == expected for outcome in outcomes)
        hashes = "".join(f"{outcome.weights_sha256[:16]:<18}" for outcome in outcomes)
        print(f"{name:<18}{hashes}{'same' if is_same else 'DIFFERS'}")
        all_same &= is_same
    return all_same


def run_mixed_cluster(flag: str, folder: Path) -> list[int]:
    """Does MNIST's reference run on two unlike workers, with `flag`, and returns their statuses."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _MIXED]
        hosts = ",".join(f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    module, own_flags = RUNS["mnist"]
    flags = f"{flag} --num_gpus 0 {own_flags} --worker_hosts {hosts} --peer_timeout 3600"
    with contextlib.ExitStack() as stack:
        workers = []
        for index, name in enumerate(_MIXED):
            arguments = [
                module,
                *flags.split(),
                f"--task_index={index}",
                "--model_dir",
                folder / "run",
            ]
            child = stack.enter_context(
                started(PROCESSORS[name], arguments, folder / f"{name}.log")
            )
            workers.append((child, PROCESSORS[name]))
        return [wait(*worker) for worker in reversed(workers)]


def check_mixed_cluster(out: Path) -> bool:
    statuses = run_mixed_cluster("--portable", out / "mixed")
    outcome = None if any(statuses) else Outcome.of_run(out / "mixed/run")
    is_same = outcome == reference.stored_outcome("official.mnist")
    print(f"{' and '.join(_MIXED)}, with --portable: {outcome}: {'same' if is_same else 'DIFFERS'}")

    statuses = run_mixed_cluster("--deterministic", out / "refused")
    last_line = (out / "refused/native.log").read_text().splitlines()[-1]
    print(f"With --deterministic: statuses {statuses}. {last_line}")
    return is_same and statuses == [2, 2] and "--portable" in last_line


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.portable", description=__doc__)
    add = parser.add_argument
    add("--runs", nargs="*", choices=[*RUNS, OPS], default=[*RUNS, OPS])
    add("--processors", nargs="+", choices=PROCESSORS, default=list(PROCESSORS))
    add("--cluster", action=argparse.BooleanOptionalAction, default=True, help="of unlike workers")
    add("--out", type=Path, default=Path("runs/portable"))
    arguments = parser.parse_args()
    if not shutil.which("qemu-x86_64"):
        parser.error("qemu-x86_64 is not installed. Debian has it in qemu-user.")
    for name in arguments.processors:
        run_missing(PROCESSORS[name], arguments.runs, arguments.out / name)
    all_same = report(arguments.runs, arguments.processors, arguments.out)
    return (not arguments.cluster or check_mixed_cluster(arguments.out)) and all_same


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(not main())

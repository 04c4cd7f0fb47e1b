"""Measures training speed: `python -m benchmarks.speed`. docs/benchmarks.md has the method."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from official import files
from official.errors import UserError

from . import cases, report, trial
from .results import Results, describe_machine

EXTRAS = ("strong", "weak", "deterministic")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=cases.WORKLOADS, default=["mnist", "resnet20"])
    add("--strategies", nargs="+", choices=cases.STRATEGIES, default=cases.STRATEGIES)
    add("--workers", nargs="+", type=int, default=[2], help="replica counts (default: 2)")
    add("--peers", nargs="*", choices=cases.PEERS, default=list(cases.PEERS))
    add("--extras", nargs="*", choices=EXTRAS, default=EXTRAS, help="scaling, and the cost of bits")
    add("--data", nargs="+", default=[], metavar="MODEL=FOLDER", help="also trains on real files")
    add("--flags", action="append", default=[], help="also tries these: --flags='--dtype bf16'")
    add("--garden_python", default=sys.executable, help="a Python that has tf-models-official")
    add("--repeats", type=int, default=3)
    add("--seconds", type=float, default=5, help="how long each trial is timed (default: 5)")
    add("--out", type=Path, default=Path("runs/speed"), help="results there are added to")
    add("--compare", nargs=2, type=Path, metavar=("BEFORE", "AFTER"), help="two results.json")
    arguments = parser.parse_args()
    arguments.data = dict(entry.partition("=")[::2] for entry in arguments.data)
    for model, folder in arguments.data.items():
        if model not in arguments.models or not (folder and Path(folder).exists()):
            parser.error(f"--data {model}={folder} needs one of --models, and a folder that exists")
        arguments.data[model] = str(Path(folder).absolute())
    if min(arguments.workers) < 2 or arguments.repeats < 1:
        parser.error("--workers are 2 or more, as one_device has 1; --repeats is 1 or more")
    return arguments


def is_installed(name: str, module: str, python: str) -> bool:
    probe = f"import importlib.util as u, sys; sys.exit(not u.find_spec({module!r}))"
    if missing := subprocess.run([python, "-c", probe]).returncode:
        print(f"Leaving out {name}, which is not installed.", file=sys.stderr)
    return not missing


def measure(arguments: argparse.Namespace, results: Results) -> list[str]:
    """Times every case once, then every case again, so that a slow spell hits all alike."""
    pythons = {"garden": str(Path(arguments.garden_python).absolute())}
    peers = [
        peer
        for peer in arguments.peers
        if is_installed(peer, cases.PEERS[peer][0], pythons.get(peer, sys.executable))
    ]
    strategies = [
        s for s in arguments.strategies if s != "horovod" or is_installed(s, s, sys.executable)
    ]
    chosen = [
        case
        for model in arguments.models
        for case in cases.matrix(
            model,
            strategies,
            arguments.workers,
            peers,
            arguments.extras,
            arguments.flags,
            on_gpu=bool(results.machine["gpus"]),
            data_dir=arguments.data.get(model),
        )
    ]
    failures = []
    for repeat in range(arguments.repeats):
        results.import_seconds.append(round(trial.bare_import_seconds(), 2))
        for case in chosen[:: -1 if repeat % 2 else 1]:
            try:
                timing = trial.measure(
                    case, arguments.seconds, pythons.get(case.trainer, sys.executable)
                )
            except trial.TrialError as error:
                print(error, file=sys.stderr)
                failures.append(str(case))
                chosen.remove(case)
                continue
            results.add(case, timing)
            results.write(arguments.out / "results.json")
            print(
                f"{repeat + 1}. {case}: {timing['examples_per_second']:,.1f} a second", flush=True
            )
    return failures


def main() -> None:
    arguments = parse()
    if arguments.compare:
        print(report.comparison(*map(Results.read, arguments.compare)))
        return
    results, path = Results(describe_machine(), arguments.seconds), arguments.out / "results.json"
    if path.exists():
        earlier = Results.read(path)
        if (earlier.machine, earlier.seconds) != (results.machine, results.seconds):
            raise UserError(f"{path} is of another day, machine or --seconds. Change --out.")
        results = earlier
    failures = measure(arguments, results)
    if results.trials:
        text = report.markdown(results)
        files.write_bytes(arguments.out / "results.md", text.encode())
        print(f"\n{text}\nThis is in {arguments.out}.")
        if importlib.util.find_spec("matplotlib"):
            from . import plots

            plots.speeds(results, arguments.out / "speed.png")
            plots.scaling(results, arguments.out / "scaling.png")
        else:
            print("Plots need matplotlib.", file=sys.stderr)
    if failures:
        sys.exit(f"These gave no timing: {'; '.join(failures)}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.status)

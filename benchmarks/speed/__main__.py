"""Measures training speed: `python -m benchmarks.speed`. docs/benchmarks.md has the method."""

import argparse
import contextlib
import importlib.util
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from official import files
from official.errors import UserError

from . import cases, report, trial
from .cases import Case
from .results import Results, describe_machine

EXTRAS = ("strong", "weak", "deterministic")
_AT_ONCE_ON_GPUS = 4
_SPARE_SHARE = 1 / 4  # Of memory. Trainers go on growing in their turns.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=cases.WORKLOADS, default=["mnist", "resnet20"])
    add("--strategies", nargs="+", choices=cases.STRATEGIES, default=cases.STRATEGIES)
    add("--workers", nargs="+", type=int, default=[2], help="replica counts (default: 2)")
    add("--peers", nargs="*", choices=cases.PEERS, default=list(cases.PEERS))
    add(
        "--extras",
        nargs="*",
        choices=[*EXTRAS, "fit"],
        default=EXTRAS,
        help="scaling, bits, api.fit",
    )
    add("--data", nargs="+", default=[], metavar="MODEL=FOLDER", help="also trains on real files")
    add("--flags", action="append", default=[], help="also tries these: --flags='--dtype bf16'")
    add("--garden_python", default=sys.executable, help="a Python that has tf-models-official")
    add("--repeats", type=int, default=10, help="how many turns each case gets (default: 10)")
    add("--seconds", type=float, default=1, help="the least length of a turn (default: 1)")
    add("--at_once", type=int, help="how many cases take turns (default: what fits; 4 on GPUs)")
    add("--out", type=Path, default=Path("runs/speed"), help="other cases' results there stay")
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


def choose(arguments: argparse.Namespace, gpus: int) -> list[tuple[Case, str]]:
    """Returns the cases that this machine can run, each with its Python."""
    pythons = {"garden": str(Path(arguments.garden_python).absolute())}
    peers = [
        peer
        for peer in arguments.peers
        if is_installed(peer, cases.PEERS[peer][0], pythons.get(peer, sys.executable))
    ]
    strategies = [
        s for s in arguments.strategies if s != "horovod" or is_installed(s, s, sys.executable)
    ]
    workers = [count for count in arguments.workers if count <= gpus or not gpus]
    if workers != arguments.workers:
        print(f"Leaving out layouts of more than this machine's {gpus} GPUs.", file=sys.stderr)
    chosen = [
        case
        for model in arguments.models
        for case in cases.matrix(
            model,
            strategies,
            workers,
            peers,
            arguments.extras,
            arguments.flags,
            gpus > 0,
            arguments.data.get(model),
        )
    ]
    return [(case, pythons.get(case.trainer, sys.executable)) for case in chosen]


def measure(
    waiting: list[tuple[Case, str]], arguments: argparse.Namespace, results: Results
) -> bool:
    """Takes the next cases of one workload, as many as fit, and returns whether all ran.

    They are started one by one and then take turns, so that a slow spell hits all alike.
    """
    workload, trials, all_ran = waiting[0][0].workload, list[trial.Trial](), True
    results.import_seconds.append(round(trial.bare_import_seconds(), 2))
    at_once = arguments.at_once or (_AT_ONCE_ON_GPUS if results.machine["gpus"] else len(waiting))
    spare = _SPARE_SHARE * psutil.virtual_memory().available
    with contextlib.ExitStack() as stack:
        while waiting and waiting[0][0].workload == workload and len(trials) < at_once:
            free = psutil.virtual_memory().available
            trials.append(stack.enter_context(trial.Trial(*waiting.pop(0))))
            results.forget(trials[-1].case)
            print(f"Starting {trials[-1].case}", file=sys.stderr)
            try:
                trials[-1].warm_up()
            except trial.TrialError as error:
                print(error, file=sys.stderr)
                trials.pop().close()
                all_ran = False
            left = psutil.virtual_memory().available
            next_may_take = 2 * (free - left)  # It may have two processes where this has one.
            if left - next_may_take < spare:
                break
        for _ in range(arguments.repeats):
            this = {"round": results.next_round()}
            for each in trials:
                results.add(each.case, each.turn(arguments.seconds) | this)
            trials.reverse()
    results.write(arguments.out / "results.json")
    return all_ran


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
    waiting, all_ran = choose(arguments, len(results.machine["gpus"])), True
    while waiting:
        all_ran &= measure(waiting, arguments, results)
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
    if not all_ran:
        sys.exit("Some cases gave no timing; see above.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no trainer stays frozen.
    try:
        main()
    except trial.TrialError as error:
        sys.exit(str(error))
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.status)

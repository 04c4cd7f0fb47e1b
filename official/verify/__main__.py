"""Shows that a model computes the same in every layout that this machine allows.

It exits with 0 if so, with 1 after naming the first step and variable that differ, and with 2 if
the command is wrong.
"""

import argparse
import importlib.util
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from official.distribute import cards, exits, launcher
from official.errors import RunError, Stopped, UserError
from official.version import version

from . import reference
from .verifier import Verifier

STRATEGIES = ("one_device", "mirrored", "multi_worker_mirrored", "horovod")
_OUR_FLAGS = {
    *("num_gpus", "ng", "num_workers", "distribution_strategy", "ds", "worker_hosts"),
    *("mode", "model_dir", "max_train_steps"),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m official.verify", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--version", action="version", version=f"Samestep {version()}")
    add("--steps", type=int, default=6, help="how many steps to compare (default: 6)")
    add("--replicas", default="2", help="the replica counts to try, such as 2,3 (default: 2)")
    add("--strategies", default=",".join(STRATEGIES), help="default: %(default)s")
    add(
        "--reference",
        action="store_true",
        help="instead, checks the reference hashes of our models, or of one, on this machine",
    )
    add(
        "module",
        nargs="?",
        help="what follows `python -m`, such as official.mnist; or a script.py that calls api.fit",
    )
    add("flags", nargs=argparse.REMAINDER, help="the model's own flags")
    arguments = parser.parse_args()
    if arguments.reference:
        if arguments.flags:
            raise UserError("A reference run has its own flags. Leave yours out.")
        return arguments
    if not arguments.module:
        parser.error("name a module, or give --reference")
    counts = arguments.replicas.split(",")
    arguments.strategies = list(filter(None, arguments.strategies.split(",")))
    if arguments.steps < 2 or not all(count.isdecimal() and int(count) > 1 for count in counts):
        raise UserError("--steps and each of --replicas must be a whole number, 2 or more.")
    arguments.replicas = list(map(int, counts))
    if unknown := set(arguments.strategies) - set(STRATEGIES):
        raise UserError(f"--strategies has {unknown.pop()!r}. Use {','.join(STRATEGIES)}.")
    if "horovod" in arguments.strategies and not importlib.util.find_spec("horovod"):
        if tuple(arguments.strategies) != STRATEGIES:
            raise UserError("Horovod is not installed. Build it with `make horovod`.")
        print("Horovod is not installed, so it is left out.")
        arguments.strategies.remove("horovod")
    if arguments.module.endswith(".py"):  # What follows is the script's own.
        arguments.module = shlex.join([arguments.module, *arguments.flags])
        arguments.flags = []
    given = {flag.lstrip("-").split("=")[0] for flag in arguments.flags if flag.startswith("-")}
    if taken := sorted(given & _OUR_FLAGS):
        raise UserError(f"The verifier chooses --{taken[0]} itself. Leave it out; see --help.")
    return arguments


def layouts(strategies: Sequence[str], replicas: Sequence[int]) -> dict[str, list[str]]:
    """Names each layout's flags. A GPU never matches a CPU, so all take the same kind."""
    if cards.has_nvidia_card() and launcher.count_gpus() < max(replicas):
        print("There are too few GPUs for these layouts, so the CPU runs them.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    found = {"one_device": ["-ds", "one_device"]} if "one_device" in strategies else {}
    for strategy in strategies:
        if strategy != "one_device":
            flag = "--num_gpus" if strategy == "mirrored" else "--num_workers"
            found |= {f"{strategy}, {n}": ["-ds", strategy, flag, str(n)] for n in replicas}
    return found


def main() -> int:
    arguments = parse()
    if arguments.reference:
        return int(not reference.check(arguments.module))
    chosen = layouts(arguments.strategies, arguments.replicas)
    with tempfile.TemporaryDirectory(prefix="samestep-verify-") as scratch:
        verifier = Verifier(arguments.module, arguments.flags, arguments.steps, Path(scratch))
        verifier.verify(chosen)
        verifier.verify_threads()
        verifier.verify_ops()
    print("", *verifier.findings or ["Every layout computes the same."], sep="\n")
    return int(bool(verifier.findings))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(Stopped.status)
    except RunError as error:
        exits.announce(error)
        sys.exit(error.status)

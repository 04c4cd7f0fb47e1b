"""Which layouts to try a model in, for the verifier and for `official.compare --layouts`."""

import argparse
import dataclasses
import importlib.util
import os
import shlex
from collections.abc import Sequence

from official.distribute import cards, launcher, layout
from official.errors import UserError

STRATEGIES = tuple(name for name in layout.STRATEGIES if name not in ("auto", "off"))
ONE_DEVICE = ["-ds", "one_device"]
_OUR_FLAGS = {
    *("num_gpus", "ng", "num_workers", "distribution_strategy", "ds", "worker_hosts"),
    *("mode", "model_dir", "max_train_steps"),
}


def add_flags(parser: argparse.ArgumentParser, default_replicas: str | None) -> None:
    parser.add_argument(
        "--replicas",
        default=default_replicas,
        help="the replica counts to try, such as 2,3 "
        f"(default: {default_replicas or 'powers of 2 up to all GPUs, or 2 on a CPU'})",
    )
    parser.add_argument("--strategies", default=",".join(STRATEGIES), help="default: %(default)s")


@dataclasses.dataclass(frozen=True)
class Trials:
    """A model's command, and the layouts to run it in."""

    module: str  # What follows `python -m`, or a script with its arguments.
    flags: list[str]
    layouts: dict[str, list[str]]  # The flags of each, by its name.


def plan(command: Sequence[str], strategies: str, replicas: str, who: str) -> Trials:
    """Checks a module with its flags, and the values of `add_flags`. Messages name `who`."""
    module, *flags = command
    if module.endswith(".py"):  # What follows is the script's own.
        module, flags = shlex.join(command), []
    given = {flag.lstrip("-").split("=")[0] for flag in flags if flag.startswith("-")}
    if taken := sorted(given & _OUR_FLAGS):
        raise UserError(f"{who} chooses --{taken[0]} itself.", advice="Leave it out; see --help.")
    counts = _replica_counts(replicas)
    return Trials(module, flags, layouts(_installed_strategies(strategies), counts))


def _replica_counts(text: str) -> list[int]:
    counts = text.split(",")
    if not all(count.isdecimal() and int(count) > 1 for count in counts):
        raise UserError("Each of --replicas must be a whole number, 2 or more.")
    return list(map(int, counts))


def _installed_strategies(text: str) -> list[str]:
    strategies = list(filter(None, text.split(",")))
    if unknown := set(strategies) - set(STRATEGIES):
        raise UserError(
            f"--strategies has {unknown.pop()!r}.", advice=f"Use {','.join(STRATEGIES)}."
        )
    if "horovod" in strategies and not importlib.util.find_spec("horovod"):
        if tuple(strategies) != STRATEGIES:
            raise UserError("Horovod is not installed.", advice="Build it with `make horovod`.")
        print("Horovod is not installed, so it is left out.")
        strategies.remove("horovod")
    return strategies


def layouts(strategies: Sequence[str], replicas: Sequence[int]) -> dict[str, list[str]]:
    """Names each layout's flags. A GPU never matches a CPU, so all take the same kind."""
    if cards.has_nvidia_card() and launcher.count_gpus() < max(replicas):
        print("There are too few GPUs for these layouts, so the CPU runs them.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    found = {"one_device": ONE_DEVICE} if "one_device" in strategies else {}
    for strategy in strategies:
        if strategy != "one_device":
            flag = "--num_gpus" if strategy == "mirrored" else "--num_workers"
            found |= {f"{strategy}, {n}": ["-ds", strategy, flag, str(n)] for n in replicas}
    return found

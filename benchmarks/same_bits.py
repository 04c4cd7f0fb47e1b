"""What the same bits cost: `python -m benchmarks.same_bits`. docs/benchmarks.md has the method."""

import argparse
import contextlib
import os
import signal
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from unittest import mock

from benchmarks.speed.cases import OURS, WORKLOADS, Case
from benchmarks.speed.trial import Trial

PARTS = ("portable", "multi_worker_mirrored", "horovod")
_EIGHT_MICRO_BATCHES = {
    "mnist": "--micro_batch_size 16",
    "resnet20": "--micro_batch_size 16 --bn_group_size 16",
}


class Contender(NamedTuple):
    flags: str
    variables: Mapping[str, str] = {}


def comparisons(workload: str, part: str) -> Iterator[tuple[Contender, Contender]]:
    """Yields each contender with the one that it is measured against."""
    deterministic = Contender("--deterministic")
    if part == "portable":
        held = Contender("--deterministic", {"ONEDNN_MAX_CPU_ISA": "AVX2"})
        yield deterministic, Contender("")
        yield Contender("--portable"), held
        yield Contender("--portable"), deterministic
    elif flags := _EIGHT_MICRO_BATCHES.get(workload):
        yield Contender(f"{flags} --deterministic"), Contender(flags)


def measure(workload: str, part: str, rounds: int, seconds: float) -> None:
    pairs = list(comparisons(workload, part))
    layout = ("one_device", 1) if part == "portable" else (part, 2)
    trials: dict[str, Trial] = {}
    with contextlib.ExitStack() as stack:
        for contender in (contender for pair in pairs for contender in pair):
            if _name(contender) not in trials:
                with mock.patch.dict(os.environ, contender.variables):
                    trial = Trial(Case(workload, OURS, *layout, flags=contender.flags))
                trials[_name(contender)] = stack.enter_context(trial)
                trial.warm_up()
        speeds: dict[str, list[float]] = {name: [] for name in trials}
        for number in range(rounds):
            for name in list(trials)[:: -1 if number % 2 else 1]:
                speeds[name].append(trials[name].turn(seconds)["examples_per_second"])
    for ours, other in ((_name(first), _name(second)) for first, second in pairs):
        times = [theirs / own for own, theirs in zip(speeds[ours], speeds[other], strict=True)]
        low, median, high = statistics.quantiles(times)
        print(
            f"{workload}, {layout[0]}: [{ours}] takes {median:.2f} ({low:.2f} to {high:.2f}) times "
            f"as long as [{other}], at {statistics.median(speeds[ours]):,.1f} examples a second",
            flush=True,
        )


def _name(contender: Contender) -> str:
    variables = [f"{name}={value}" for name, value in contender.variables.items()]
    return " ".join([*variables, contender.flags]) or "no flag"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.same_bits", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["mnist", "resnet20"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.6, help="the least length of a turn")
    arguments = parser.parse_args()
    for workload in arguments.models:
        for part in arguments.parts:
            measure(workload, part, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no trainer stays frozen.
    main()

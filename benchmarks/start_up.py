"""How long commands take to the end of their first step. The two of each pair take turns."""

import argparse
import functools
import statistics
from collections.abc import Callable

from benchmarks.speed import trial
from benchmarks.speed.cases import OURS, Case


def first_step_seconds(case: Case) -> float:
    with trial.Trial(case) as run:
        return run.turn(0)["first_step_seconds"]


def timer(workload: str, trainer: str = OURS, replicas: int = 1) -> Callable[[], float]:
    strategy = "mirrored" if replicas > 1 else "one_device"
    # With these flags, each of eight replicas has a micro-batch.
    flags = "--bn_group_size 2" if workload == "resnet50" else ""
    case = Case(workload, trainer, strategy, replicas, flags=flags)
    return functools.partial(first_step_seconds, case)


PAIRS = {
    "mnist": {"MNIST": timer("mnist"), "import tensorflow": trial.bare_import_seconds},
    "detr": {"DETR-R50": timer("detr"), "PyTorch, eager": timer("detr", "pytorch")},
    "resnet50": {"ResNet-50 on 8": timer("resnet50", replicas=8), "on 1": timer("resnet50")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    for pair in map(PAIRS.__getitem__, arguments.pairs):
        rounds = [[measure() for measure in pair.values()] for _ in range(arguments.repeats)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        times = [f"{name}: {seconds:.1f} s" for name, seconds in zip(pair, medians, strict=True)]
        low, median, high = statistics.quantiles(first / second for first, second in rounds)
        print(*times, f"ratio {median:.2f} ({low:.2f} to {high:.2f})", sep="; ")


if __name__ == "__main__":
    main()

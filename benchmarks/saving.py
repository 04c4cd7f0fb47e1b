"""How long a save of DETR-R50 holds up training: `python -m benchmarks.saving`.

Blocks of steps with and without a save at their start take turns, and their times are compared.
So the figure has all that the background work costs the later steps, and not just the pause.
To measure another checkout, put it first on PYTHONPATH, and run this file by its path.
"""

import itertools
import statistics
import sys
import time

from official.command import cli
from official.detr.__main__ import load_task
from official.detr.settings import DetrSettings
from official.distribute.resolvers import find_cluster
from official.engine.observers.observer import Observer, StepReport

BLOCK = 3  # Steps. They must take longer than a save does.
ROUNDS = 10
FLAGS = (
    "--use_synthetic_data --detr_size r50 --image_size 128 --noaugment -bs 2 -te 1000 "
    f"--epochs_between_evals 1000 --checkpoint_every_steps {2 * BLOCK} "
    f"--max_train_steps {2 * BLOCK * (ROUNDS + 1) + 1}"
)


class Clock(Observer):
    """Notes when each step begins and ends."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []

    def before_step(self, number: int) -> None:
        self.starts.append(time.perf_counter())

    def after_step(self, report: StepReport) -> None:
        self.ends.append(time.perf_counter())

    def report(self) -> None:
        saves = range(2 * BLOCK, 2 * BLOCK * (ROUNDS + 1), 2 * BLOCK)  # The steps that are saved.
        pauses = [self.starts[step] - self.ends[step - 1] for step in saves]
        costs, steps = [], []
        for step in saves:
            ends = self.ends[step - 1 : step + 2 * BLOCK : BLOCK]
            with_save, without = (end - start for start, end in itertools.pairwise(ends))
            costs.append(with_save - without)
            steps.append(without / BLOCK)
        print(f"a step {describe(steps)}; the pause {describe(pauses)}; in all {describe(costs)}")


def describe(seconds: list[float]) -> str:
    low, median, high = statistics.quantiles(seconds)
    return f"{median:.3f} s ({low:.3f} to {high:.3f})"


def main() -> None:
    sys.argv[1:1] = FLAGS.split()
    clock, cluster = Clock(), find_cluster()
    is_chief = cluster is None or cluster.index == 0
    cli.main(DetrSettings, load_task, lambda _: clock.report() if is_chief else None, [clock])


if __name__ == "__main__":
    main()

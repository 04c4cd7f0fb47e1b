"""Runs a model's own command, with an observer that times its steps and its all-reduce."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from official.command import cli
from official.distribute.resolvers import find_cluster
from official.engine.observers.observer import Observer, StepReport
from official.training.settings import Settings

from .cases import FOREVER, WORKLOADS, Case
from .stopwatch import Stopwatch


class Clocks(Observer):
    """TensorFlow is imported late, once the command has set the process up."""

    def __init__(self, times_all_reduce: bool) -> None:
        cluster = find_cluster()
        self._stopwatch = Stopwatch(is_chief=cluster is None or cluster.index == 0)
        self._times_all_reduce = times_all_reduce
        self._bytes_sent = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        from official.engine.observers.step_times import AllReduceClock

        self._all_reduce_clock = AllReduceClock()
        yield

    def on_all_reduce(self, sent: Sequence[Any], received: Sequence[Any]) -> None:
        if self._times_all_reduce:
            self._bytes_sent = sum(t.shape.num_elements() * t.dtype.size for t in sent)
            self._all_reduce_clock.watch(sent, received)

    def must_know_now(self, number: int) -> bool:
        return False

    def after_step(self, report: StepReport) -> None:
        self._stopwatch.tick(
            int(report.sums.examples),
            input_seconds=report.input_seconds,
            communication_seconds=self._all_reduce_clock.last_seconds(),
            bytes_sent=self._bytes_sent,
        )


def flags_of(case: Case) -> list[str]:
    # Evaluating and saving are no part of a step, and a frozen worker is not lost.
    distant = ("train_epochs", "epochs_between_evals", "checkpoint_every_steps", "peer_timeout")
    flags = (
        f"{WORKLOADS[case.workload].flags} --batch_size {case.batch_size} --learning_rate 1e-4 "
        f"--distribution_strategy {case.strategy} --num_workers {case.processes} "
        f"--num_gpus {case.replicas if case.strategy == 'mirrored' else int(case.on_gpu)} "
        f"{case.flags}"
    ).split()
    flags += [f"--{name}={FOREVER}" for name in distant]
    flags += ["--deterministic"] * (case.variant == "deterministic")
    return [*flags, f"--data_dir={case.data_dir}" if case.data_dir else "--use_synthetic_data"]


def main() -> None:
    case = Case.of_this_process()
    sys.argv[1:] = flags_of(case)
    command = importlib.import_module(WORKLOADS[case.workload].module)
    [settings_class] = [
        value
        for value in vars(command).values()
        if isinstance(value, type) and issubclass(value, Settings) and value is not Settings
    ]
    # TensorFlow has no clock under determinism.
    is_shared = case.strategy != "one_device"
    clocks = Clocks(times_all_reduce=is_shared and "--deterministic" not in sys.argv)
    cli.main(settings_class, command.load_task, observers=[clocks])


if __name__ == "__main__":
    main()

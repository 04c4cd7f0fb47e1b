"""Runs a model's own command, with clocks around its step, its reading and its all-reduce."""

import runpy
import sys
import time
from typing import Any

from official.training import cli

from .cases import FOREVER, WORKLOADS, Case
from .stopwatch import Stopwatch


def add_clocks() -> None:
    import tensorflow as tf

    from official.datasets.pipeline import ShareReader
    from official.training.loop import Loop
    from official.training.step import TrainStep

    read, train_step, exchange = ShareReader.read, Loop.train_step, TrainStep._exchange
    clocks: dict[str, Any] = {"bytes": 0}

    def timed_read(reader: ShareReader) -> Any:
        started = time.perf_counter()
        share = read(reader)
        clocks["input"] += time.perf_counter() - started
        return share

    def timed_exchange(step: TrainStep, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """From the last gradient to the last sum: the communication that nothing hides."""
        sums = exchange(step, tensors)
        # Only the first replica's graph is timed. TensorFlow has no clock under determinism.
        if step._team.num_replicas > 1 and not (clocks["bytes"] or step._settings.deterministic):
            clocks["bytes"] = sum(t.shape.num_elements() * t.dtype.size for t in tensors[:-1])
            with tf.control_dependencies(tensors):
                started = tf.timestamp()
            with tf.control_dependencies(sums):
                clocks["exchange"].assign(tf.timestamp() - started)
        return sums

    def timed_step(loop: Loop) -> None:
        if "stopwatch" not in clocks:
            with tf.device("CPU:0"):
                clocks["exchange"] = tf.Variable(0, dtype=tf.float64)
            clocks["stopwatch"] = Stopwatch(loop.team.is_chief)
        position, clocks["input"] = loop.progress.position, 0
        train_step(loop)
        clocks["stopwatch"].tick(
            loop.progress.position - position,
            input_seconds=clocks["input"],
            communication_seconds=float(clocks["exchange"].numpy()),
            bytes_sent=clocks["bytes"],
        )

    for owner, name, timed in (
        (ShareReader, "read", timed_read),
        (TrainStep, "_exchange", timed_exchange),
        (Loop, "train_step", timed_step),
    ):
        setattr(owner, name, timed)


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
    case, real_main = Case.of_this_process(), cli.main

    def main_with_clocks(settings_class: Any, load_task: cli.TaskLoader) -> None:
        def load() -> Any:
            add_clocks()
            return load_task()

        real_main(settings_class, load)

    cli.main = main_with_clocks  # type: ignore[assignment]
    sys.argv[1:] = flags_of(case)
    runpy.run_module(f"official.{WORKLOADS[case.workload].model}", run_name="__main__")


if __name__ == "__main__":
    main()

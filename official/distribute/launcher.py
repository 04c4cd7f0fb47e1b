"""Starts workers on this machine, over loopback, and sees to it that none outlives the job."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import FrameType

import psutil

from official import files
from official.distribute import cards, exits, pinning, rendezvous
from official.distribute.cluster import LAUNCHER_VARIABLE
from official.distribute.layout import Layout
from official.distribute.ports import protection
from official.distribute.ports.worker_network import Worker, WorkerNetwork
from official.distribute.watchdog import PATIENCE
from official.errors import RunError, Stopped, UserError, printable

_GRACE_SECONDS = 3  # Once a worker has failed, the others get this long to leave by themselves.
_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


def launch(
    command: Sequence[str],
    layout: Layout,
    timeout: float,
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
    protections: Sequence[str] = ("namespace", "gate"),
) -> None:
    """Runs `command` once for each worker. Raises the first worker's error, if there is one.

    Args:
        command: What a worker runs.
        layout: How many workers there are, and how they find each other.
        timeout: As --peer_timeout.
        max_restarts: As --max_restarts.
        env: The workers get these variables besides those of this process.
        protections: The ways to protect the workers' ports. The first that works is taken.
    """
    signals: list[int] = []  # Those that this process got. They end the job for good.
    env = {**os.environ, **(env or {})}
    ways = protections if layout.workers_to_start else ["off"]  # A lone worker serves nobody.

    def launch_once() -> None:
        with protection.network_for_workers(ways) as network:
            _launch_once(command, env, layout, network, timeout, signals)

    for restart in range(1, max_restarts + 1):
        try:
            return launch_once()
        except RunError as error:
            if signals or isinstance(error, UserError):
                raise
            notice = f"{error.cause} Restart {restart} of {max_restarts}."
            print(printable(notice), file=sys.stderr, flush=True)
    return launch_once()


def _launch_once(
    command: Sequence[str],
    env: dict[str, str],
    layout: Layout,
    network: WorkerNetwork,
    timeout: float,
    signals: list[int],
) -> None:
    count = max(layout.workers_to_start, 1)
    if layout.workers_to_start < 0:
        count = max(len(cards.mig_slices()) or count_gpus(), 1)
    cpus = pinning.plan(count, layout.num_gpus)
    with (
        files.temporary_folder() as folder,
        rendezvous.for_workers(layout.strategy, count, network) as environments,
        contextlib.ExitStack() as cleanup,
    ):
        workers = []
        for index, environment in enumerate(environments):
            own = environment | cards.own_slice(index, count) | {LAUNCHER_VARIABLE: folder}
            worker = network.start(command, env | own)
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            if cpus:
                os.sched_setaffinity(worker.pid, cpus[index])
            workers.append(worker)
        ending = _wait(workers, folder, timeout, signals)
        failure = exits.first_announced(folder) or ending
    if failure:
        raise failure


def follow_launcher() -> None:
    """Makes a worker end when its launcher does, even if that one is killed outright."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        error = RunError("The launcher has ended.")
        error.already_shown = True  # Its terminal has gone on to other things.
        exits.abandon(error)

    if folder := os.environ.get(LAUNCHER_VARIABLE):
        exits.launchers_folders.append(Path(folder))
        threading.Thread(target=wait, daemon=True).start()


def _wait(
    workers: Sequence[Worker], folder: str, timeout: float, signals: list[int]
) -> RunError | None:
    """Waits for the workers, but not for long once one has ended or all are frozen."""

    def pass_on(number: int, _: FrameType | None) -> None:
        signals.append(number)
        if signals.count(signal.SIGINT) > 1:
            raise Stopped("Stopped at once. The last finished checkpoint is whole.")
        for worker in workers:
            worker.terminate()

    gets_signals = threading.current_thread() is threading.main_thread()
    handlers = {n: signal.signal(n, pass_on) for n in exits.stop_signals() if gets_signals}
    failure, gives_up_at = None, float("inf")
    try:
        while True:
            statuses, now = [worker.poll() for worker in workers], time.monotonic()
            if savers := exits.saving_workers(folder):
                return _wait_for_last_save(workers, savers, PATIENCE * timeout)
            for index, status in enumerate(statuses):
                if status and not failure:
                    failure, gives_up_at = _describe(index, status), now + _GRACE_SECONDS
            if None not in statuses or (failure and now > gives_up_at):
                return failure
            if now > gives_up_at:
                return RunError(f"Worker {statuses.index(None)} is frozen, and was ended.")
            if not failure:  # Workers watch each other, which takes one that still runs.
                unwatched = 0 in statuses or all(map(_is_frozen, workers))
                gives_up_at = min(gives_up_at, now + timeout) if unwatched else float("inf")
            time.sleep(0.05)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait_for_last_save(
    workers: Sequence[Worker], savers: Collection[int], seconds: float
) -> RunError:
    """Ends the others first. A saver may be waiting for one, in a collective of Horovod's."""
    for worker in workers:
        if worker.pid not in savers:
            worker.kill()
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(seconds)
    return RunError("A worker was lost.")


def _describe(index: int, status: int) -> RunError:
    if status in (-signal.SIGTERM, Stopped.status):
        return Stopped("Stopped before training began.")
    if status < 0:
        return RunError(f"Worker {index} was killed by {signal.Signals(-status).name}.")
    kind = UserError if status == UserError.status else RunError
    return kind(f"Worker {index} ended with status {status}.")


def _is_frozen(worker: Worker) -> bool:
    return worker.returncode is None and psutil.Process(worker.pid).status() == "stopped"


def count_gpus() -> int:
    """Asks another process, so that this one need not load TensorFlow."""
    output = subprocess.check_output([sys.executable, "-c", _COUNT_GPUS], stderr=subprocess.DEVNULL)
    return int(output.split()[-1])

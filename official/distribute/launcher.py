"""Starts workers on this machine, over loopback, and sees to it that none outlives the job."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

import psutil

from official.distribute import exits, pinning
from official.distribute.cluster import LAUNCHER_VARIABLE
from official.distribute.layout import Layout
from official.errors import RunError, Stopped, UserError, printable

_GRACE_SECONDS = 3  # Once a worker has failed, the others get this long to leave by themselves.
_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


def launch(
    command: Sequence[str],
    layout: Layout,
    timeout: float,
    max_restarts: int = 0,
    env: Mapping[str, str] | None = None,
) -> None:
    """Runs `command` once for each worker. Raises the first worker's error, if there is one."""
    signals: list[int] = []  # Those that this process got. They end the job for good.
    env = {**os.environ, **(env or {})}
    for restart in range(1, max_restarts + 1):
        try:
            return _launch_once(command, env, layout, timeout, signals)
        except RunError as error:
            if signals or isinstance(error, UserError):
                raise
            notice = f"{error.cause} Restart {restart} of {max_restarts}."
            print(printable(notice), file=sys.stderr, flush=True)
    return _launch_once(command, env, layout, timeout, signals)


def _launch_once(
    command: Sequence[str], env: dict[str, str], layout: Layout, timeout: float, signals: list[int]
) -> None:
    count = max(count_gpus() if layout.workers_to_start < 0 else layout.workers_to_start, 1)
    cpus = pinning.plan(count, layout.num_gpus)
    rendezvous = {"horovod": _horovod_ranks, "multi_worker_mirrored": _tf_configs}.get(
        layout.strategy, _no_cluster
    )
    with (
        tempfile.TemporaryDirectory(prefix="samestep-") as folder,
        rendezvous(count) as environments,
        contextlib.ExitStack() as cleanup,
    ):
        workers = []
        for index, environment in enumerate(environments):
            worker = subprocess.Popen(
                command,
                env=env | environment | {LAUNCHER_VARIABLE: folder},
                stdin=subprocess.PIPE,  # Closes when this process dies; see `follow_launcher`.
                start_new_session=True,  # Ctrl-C reaches this process alone, which passes it on.
            )
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            if cpus:
                os.sched_setaffinity(worker.pid, cpus[index])
            workers.append(worker)
        ending = _wait(workers, timeout, signals)
        failure = exits.first_announced(folder) or ending
    if failure:
        raise failure


def follow_launcher() -> None:
    """Makes a worker end when its launcher does, even if that one is killed outright."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        exits.abandon(RunError("The launcher has ended."))

    if LAUNCHER_VARIABLE in os.environ:
        threading.Thread(target=wait, daemon=True).start()


def _wait(
    workers: Sequence[subprocess.Popen[bytes]], timeout: float, signals: list[int]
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


def _describe(index: int, status: int) -> RunError:
    if status in (-signal.SIGTERM, Stopped.status):
        return Stopped("Stopped before training began.")
    if status < 0:
        return RunError(f"Worker {index} was killed by {signal.Signals(-status).name}.")
    kind = UserError if status == UserError.status else RunError
    return kind(f"Worker {index} ended with status {status}.")


def _is_frozen(worker: subprocess.Popen[bytes]) -> bool:
    return worker.returncode is None and psutil.Process(worker.pid).status() == "stopped"


def count_gpus() -> int:
    """Asks another process, so that this one need not load TensorFlow."""
    output = subprocess.check_output([sys.executable, "-c", _COUNT_GPUS], stderr=subprocess.DEVNULL)
    return int(output.split()[-1])


@contextlib.contextmanager
def _no_cluster(count: int) -> Iterator[list[dict[str, str]]]:
    yield [{}]


@contextlib.contextmanager
def _tf_configs(count: int) -> Iterator[list[dict[str, str]]]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]}
    yield [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        for index in range(count)
    ]


@contextlib.contextmanager
def _horovod_ranks(count: int) -> Iterator[list[dict[str, str]]]:
    """Does what `horovodrun --gloo` does, but listens on loopback alone."""
    from horovod.runner import gloo_run
    from horovod.runner.common.util import hosts
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    slots = hosts.get_host_assignments(hosts.parse_hosts(f"localhost:{count}"), count)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=False) as server:
        server.init(slots)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shared = gloo_run.create_run_env_vars("127.0.0.1", [loopback], str(server.server_port))
        try:
            yield [shared | gloo_run.create_slot_env_vars(slot) for slot in slots]
        finally:
            server.shutdown()

"""The user's process starts its workers, and keeps connections to them."""

import atexit
import contextlib
import dataclasses
import itertools
import json
import os
import pickle
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

from official import errors, files
from official.command import process
from official.distribute import assembly, launcher, network
from official.distribute.layout import Layout
from official.distribute.ports import protection
from official.errors import RunError, UserError
from official.keras_fit.connection import Connection
from official.keras_fit.settings import FitSettings

_SECONDS_TO_LEAVE = 15  # What the workers get once this process has met an error.
_SECONDS_TO_GREET = 5

_staying: list["WorkerPool"] = []


class WorkerPool:
    """Starts workers: all of them on one machine, or this process's own one in a cluster.

    Attributes:
        connections: To the workers that this process talks to. After `assemble`, in their order.
        members: After `assemble`, what each has said of itself.
        sources: What `assemble` gives this process's workers, from `own_rows.for_workers`.
    """

    def __init__(self, layout: Layout, settings: FitSettings) -> None:
        self.layout = layout
        self.sources: dict[str, Any] = {}
        self._settings = settings
        self._start()

    def _start(self) -> None:
        self.connections: list[Connection] = []
        self.members: list[dict[str, Any]] = []
        self._children: list[Connection] = []
        self._processes: list[int] = []
        self._resources = contextlib.ExitStack()

        folder = Path(self._resources.enter_context(files.temporary_folder()))
        (folder / "path.json").write_text(json.dumps(list(map(str, sys.path))))
        (folder / "layout.pickle").write_bytes(pickle.dumps(self.layout))
        server = socket.create_server(str(folder / "socket"), family=socket.AF_UNIX)
        self._server = self._resources.enter_context(server)
        self._launch = futures.Future[None]()
        of_this_start = folder, self._launch, (self.connections, self._children)
        threading.Thread(target=self._run_launcher, args=of_this_start, daemon=True).start()

    def assemble(self, call: str, settings: FitSettings) -> None:
        """Waits for the workers, and has them form their process group."""
        cluster = self.layout.cluster
        self.members = []
        with self._explaining():
            expected = 1
            while not self._children or len(self._children) < expected:
                self._children.append(Connection(self._accept(self._server)))
                hello = self._children[-1].receive()
                self._processes.append(hello["process"])
                expected = hello["workers"] if self.layout.workers_to_start else 1
            self.connections[:] = self._children

            has_guests = cluster.size > 1 and cluster.index == 0
            with self._listening(settings) if has_guests else contextlib.nullcontext() as server:
                token = secrets.token_hex(16)
                invitation = server and [assembly.own_host(cluster), server.getsockname()[1], token]
                flags = dataclasses.asdict(settings)
                self.tell(call=call, flags=flags, invitation=invitation, **self.sources)
                while server and len(self.connections) < cluster.size:
                    self._admit(self._accept(server), token)
        if cluster.index == 0:
            said = dict(zip(self.connections, self.answers(), strict=True))
            self.connections.sort(key=lambda connection: said[connection]["replicas"])
            self.members = [said[connection] for connection in self.connections]

    def tell(self, **message: Any) -> None:
        for worker in range(len(self.connections)):
            self.tell_one(worker, **message)

    def tell_one(self, worker: int, **message: Any) -> None:
        with self._explaining():
            self.connections[worker].send(**message)

    def answers(self) -> list[dict[str, Any]]:
        return list(map(self.answer_of, range(len(self.connections))))

    def answer_of(self, worker: int) -> dict[str, Any]:
        with self._explaining():
            return self.connections[worker].receive()

    def is_child(self, worker: int) -> bool:
        return self.connections[worker] in self._children

    def wants_values(self) -> bool:
        """Whether the driver should now read all variables, and give them to `note_values`."""
        return False

    def note_values(self, values: Mapping[int, np.ndarray]) -> None:
        """Call it while no batch is loaded and no answer is due."""

    def request_stop(self) -> None:
        for process_id in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process_id, signal.SIGTERM)

    def dismiss(self, timeout: float | None = None) -> None:
        """Closes the connections, at which the workers leave, and waits for that."""
        for connection in {*self.connections, *self._children}:
            connection.close()
        self._resources.close()
        futures.wait([self._launch], timeout)

    def abandon(self, error: BaseException) -> None:
        """Tells the workers why they are sent away, so that the other hosts' scripts can say it."""
        if not isinstance(error, RunError):
            error = RunError(f"The chief's script has ended with {error!r}.")
        for connection in self.connections if self.members else ():
            with contextlib.suppress(OSError):
                connection.send(verb="fail", error=errors.to_json(error))
        self.dismiss(_SECONDS_TO_LEAVE if self._children else 0)

    def suits(self, layout: Layout, settings: FitSettings) -> bool:
        names = ("deterministic", "portable")
        is_alike = all(getattr(settings, name) == getattr(self._settings, name) for name in names)
        return is_alike and layout == self.layout

    def _run_launcher(
        self, folder: Path, launch: futures.Future[None], connections: Iterable[list[Connection]]
    ) -> None:
        settings = self._settings
        command = [sys.executable, str(Path(__file__).with_name("start.py")), str(folder)]
        # Where the cluster is given, the launcher must not make one of its own.
        alone = Layout("off", self.layout.num_gpus)
        layout = self.layout if self.layout.workers_to_start else alone
        environment = process.environment(settings, self.layout)
        ways = protection.ways_to_try(settings.port_protection)
        try:
            launcher.launch(command, layout, settings.peer_timeout, 0, environment, ways)
        except Exception as error:  # The user's thread raises it.
            launch.set_exception(error)
            for connection in list(itertools.chain(*connections)):
                connection.cut()
        else:
            launch.set_result(None)

    def _accept(self, server: socket.socket) -> socket.socket:
        server.settimeout(0.1)
        while not self._launch.done():
            with contextlib.suppress(TimeoutError):
                return server.accept()[0]
        raise ConnectionError

    def _listening(self, settings: FitSettings) -> socket.socket:
        port = settings.heartbeat_port and settings.heartbeat_port + 1
        try:
            return network.listen_as(assembly.own_host(self.layout.cluster), port)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"Cannot listen on port {port}: {error}.", advice="Change heartbeat_port."
            ) from None

    def _admit(self, guest: socket.socket, token: str) -> None:
        guest.settimeout(_SECONDS_TO_GREET)
        with contextlib.suppress(OSError):
            if secrets.compare_digest(guest.recv(len(token)), token.encode()):
                return self.connections.append(Connection(guest))
        guest.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """A broken connection shows only that a worker is gone. The launcher knows why."""
        try:
            yield
        except OSError:
            futures.wait([self._launch], _SECONDS_TO_LEAVE)
            error = self._launch.exception() if self._launch.done() else None
            raise error or RunError("The connection to a worker is cut.") from None


@contextlib.contextmanager
def started(
    layout: Layout, settings: FitSettings, kind: type[WorkerPool] = WorkerPool
) -> Iterator[WorkerPool]:
    """Starts a call's workers at once. They load TensorFlow while this process prepares."""
    if _staying and not _staying[0].suits(layout, settings):
        raise UserError(
            "Under mpirun, all calls of a script share their workers.",
            advice="Give each the same num_gpus, deterministic and portable, or use horovodrun "
            "--gloo.",
        )
    pool = _staying.pop() if _staying else kind(layout, settings)
    try:
        yield pool
    except BaseException as error:
        pool.abandon(error)
        raise
    if must_stay(layout) and pool.connections:
        _staying.append(pool)
    else:
        pool.dismiss(settings.peer_timeout)


def must_stay(layout: Layout) -> bool:
    """MPI lets a rank join once only, so its worker stays for the script's later calls."""
    return layout.cluster.joins_only_once


@atexit.register
def dismiss_those_staying() -> None:
    while _staying:
        _staying.pop().dismiss()

"""A gate before the workers' ports, for where there can be no namespace.

The launcher makes the workers' TCP sockets for them, and keeps a copy of each. It also listens in
their place, and hands a connection over only if its other end is among those copies. A stranger's
is closed unread, and no worker learns of it. Data does not pass through the launcher.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from official.distribute.ports import seccomp
from official.distribute.ports.gate_sockets import GateSockets
from official.distribute.ports.worker_network import (
    PROTECTED_VARIABLE,
    Worker,
    WorkerNetwork,
    as_script,
    start_process,
)

_MILLISECONDS_BETWEEN_LOOKS = 50
_SECONDS_FOR_THE_TRIAL = 60
_TRIAL = """
import socket, sys
try:
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    server.accept()
except OSError as error:
    sys.exit(error.errno)
"""


class Gate(WorkerNetwork):
    """Raises `OSError` where the kernel cannot hand system calls over."""

    def __init__(self) -> None:
        self._sockets = GateSockets()
        self._sources_of_calls: set[int] = set()  # A file for each worker.
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        try:
            self._try_out()
        except BaseException:
            self.close()
            raise

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> Worker:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                filtered = as_script(seccomp, theirs.fileno(), *command)
                marked = {**env, PROTECTED_VARIABLE: "gate"}
                worker = start_process(filtered, marked, [theirs.fileno()])
            complaint, files, *_ = socket.recv_fds(ours, 1024, 1)
        if not files:
            worker.communicate()
            raise OSError(complaint.decode())
        os.set_inheritable(files[0], False)
        with self._lock:
            self._sources_of_calls.add(files[0])
        return worker

    def listen(self) -> socket.socket:
        listener = super().listen()
        with self._lock:
            self._sockets.launchers_ports.add(listener.getsockname()[1])
        return listener

    def admits(self, connection: socket.socket) -> bool:
        with self._lock:
            return self._sockets.is_from_a_worker(connection)

    def close(self) -> None:
        self._is_closed = True
        self._thread.join()
        self._sockets.close()
        for calls in self._sources_of_calls:
            os.close(calls)

    def _try_out(self) -> None:
        with self.start([sys.executable, "-I", "-S", "-c", _TRIAL], os.environ) as trial:
            try:
                if status := trial.wait(_SECONDS_FOR_THE_TRIAL):
                    raise OSError(os.strerror(status))
            except subprocess.TimeoutExpired:
                trial.kill()
                raise TimeoutError("its trial hangs") from None

    def _serve(self) -> None:
        while not self._is_closed:
            poll = select.poll()
            with self._lock:
                for file in (*self._sources_of_calls, *self._sockets.listening_files()):
                    poll.register(file, select.POLLIN)
            events = dict(poll.poll(_MILLISECONDS_BETWEEN_LOOKS))

            with self._lock:
                self._sockets.admit_at(events.keys())
                self._sockets.close_what_is_unused()  # Before a new socket asks for its port.
                for calls in self._sources_of_calls & events.keys():
                    self._take_call(calls, events[calls])

    def _take_call(self, calls: int, event: int) -> None:
        if event & select.POLLIN:
            with contextlib.suppress(OSError):  # A signal has interrupted the call.
                self._sockets.answer(seccomp.Call(calls))
        else:  # The worker has ended, with all that it started.
            self._sources_of_calls.remove(calls)
            os.close(calls)

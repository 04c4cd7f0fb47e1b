"""A network namespace for the workers. It has a loopback of its own, which nobody else can reach.

It has no way out either, so the launcher serves it a proxy for downloads.
"""

import os
import socket
import subprocess
from collections.abc import Mapping, Sequence

from official.distribute.ports import namespace_calls
from official.distribute.ports.proxy import Proxy
from official.distribute.ports.worker_network import (
    PROTECTED_VARIABLE,
    Worker,
    WorkerNetwork,
    as_script,
    start_process,
)

_SOCKETS = 2  # One for the proxy, and one for Horovod's rendezvous.
_NAMESPACES = 2  # That of the network, after that of the user if one is needed.


class Namespace(WorkerNetwork):
    """Raises `OSError` where the kernel allows none, as in Docker."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = as_script(namespace_calls, "make", theirs.fileno(), _SOCKETS)
            made = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True)
            if made.returncode:
                raise OSError(made.stderr.decode().strip())
            _, files, *_ = socket.recv_fds(ours, 1, _SOCKETS + _NAMESPACES)
        for file in files:
            os.set_inheritable(file, False)
        self._unused_sockets = [socket.socket(fileno=file) for file in files[:_SOCKETS]]
        self._namespaces = files[_SOCKETS:]
        self._proxy = Proxy(self.listen())

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> Worker:
        files = ",".join(map(str, self._namespaces))
        inside = self._proxy.environment() | {PROTECTED_VARIABLE: "namespace"}
        inside["NCCL_SOCKET_IFNAME"] = "lo"  # There is no other.
        joining = as_script(namespace_calls, "join", files, *command)
        return start_process(joining, {**env, **inside}, self._namespaces)

    def listen(self) -> socket.socket:
        listener = self._unused_sockets.pop()
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        return listener

    def close(self) -> None:
        self._proxy.close()
        for unused in self._unused_sockets:
            unused.close()
        for namespace in self._namespaces:
            os.close(namespace)

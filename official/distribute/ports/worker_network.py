"""What the launcher asks of the network that its workers share."""

import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType

PROTECTED_VARIABLE = "SAMESTEP_PORT_PROTECTION"  # Tells a worker the way, if there is one.
Worker = subprocess.Popen[bytes]


class WorkerNetwork:
    """This one is the machine's own, which protects nothing. Its subclasses do."""

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> Worker:
        """Starts a worker in this network."""
        return start_process(command, env)

    def listen(self) -> socket.socket:
        """Returns a socket on loopback, at which the launcher can serve the workers."""
        return socket.create_server(("127.0.0.1", 0))

    def admits(self, connection: socket.socket) -> bool:
        """Whether a connection that such a socket has accepted may be served."""
        return True

    def close(self) -> None:
        pass


def start_process(
    command: Sequence[str], env: Mapping[str, str], inherited_files: Sequence[int] = ()
) -> Worker:
    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.PIPE,  # Closes when this process dies; see `launcher.follow_launcher`.
        start_new_session=True,  # Ctrl-C reaches this process alone, which passes it on.
        pass_fds=inherited_files,
    )


def as_script(module: ModuleType, *arguments: object) -> list[str]:
    """The command that runs a module which needs only the standard library, in milliseconds."""
    return [sys.executable, "-I", "-S", str(module.__file__), *map(str, arguments)]

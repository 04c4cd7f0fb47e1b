"""Makes a network namespace, or joins one. Only a process with a single thread may do either.

So this is a script, which needs only the standard library:

    namespace_calls.py make CHANNEL SOCKETS       sends new sockets, and then the namespaces
    namespace_calls.py join FILES COMMAND...      runs COMMAND in the namespaces "FILE,FILE"
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def make(channel: socket.socket, socket_count: int) -> None:
    try:
        _call("unshare", _CLONE_NEWNET)
        kinds = ["net"]
    except PermissionError:  # An ordinary user gains that right inside a user namespace.
        _unshare_as_the_same_user()
        kinds = ["user", "net"]

    # A socket stays in the namespace where it was made, whoever holds it later.
    sockets = [socket.socket() for _ in range(socket_count)]
    fcntl.ioctl(sockets[0], _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    namespaces = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]
    socket.send_fds(channel, [b"."], [*(each.fileno() for each in sockets), *namespaces])


def _unshare_as_the_same_user() -> None:
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def join(namespaces: list[int], command: list[str]) -> None:
    for namespace in namespaces:
        _call("setns", namespace, 0)
        os.close(namespace)
    os.execvp(command[0], command)


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["make", channel, count]:
                make(socket.socket(fileno=int(channel)), int(count))
            case ["join", files, *command]:
                join(list(map(int, files.split(","))), command)
    except OSError as error:
        sys.exit(error.strerror)

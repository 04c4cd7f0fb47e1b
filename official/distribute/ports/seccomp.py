"""Has the kernel hand some of a worker's system calls to the launcher. See `man 2 seccomp_unotify`.

They are those in `Numbers`, but `socket` only for TCP. That takes Linux 5.9, and no privilege.

As a script, `seccomp.py CHANNEL COMMAND...` runs COMMAND in this way. It first sends through the
Unix socket CHANNEL the file from which the launcher reads the calls.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Numbers(NamedTuple):
    """Those of the system calls, which differ by processor."""

    socket: int
    listen: int
    getsockname: int
    accept: int
    accept4: int


_NUMBERS = {"x86_64": Numbers(41, 50, 51, 43, 288), "aarch64": Numbers(198, 201, 204, 202, 242)}
_SECCOMP = {"x86_64": 317, "aarch64": 277}

# From linux/seccomp.h, linux/filter.h and linux/prctl.h.
_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_FLAG_SPEC_ALLOW = 4  # Else older kernels would slow the process with a mitigation.
_FLAG_NEW_LISTENER = 8
_RECEIVE, _SEND, _ID_VALID, _ADD_FILE = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_CONTINUE = 1
_SET_FILE = 1
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NUMBER, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 16, 24  # Offsets in `seccomp_data`.
_SOCKET_TYPE_BITS = 0xF  # The others are flags.
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


def numbers() -> Numbers:
    machine = os.uname().machine
    if machine not in _NUMBERS:
        raise OSError(f"The system calls of {machine} are not known")
    return _NUMBERS[machine]


class Call:
    """The next system call from `calls`. Its thread waits until it is answered.

    Every method raises `OSError` if that thread has ended meanwhile.
    """

    def __init__(self, calls: int) -> None:
        self._calls = calls
        notification = fcntl.ioctl(calls, _RECEIVE, bytes(_NOTIFICATION.size))
        self._id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        self.number: int = number
        self.arguments: list[int] = arguments
        self._thread = Path(f"/proc/{thread}")

    def integer(self, place: int) -> int:
        """An argument of C's type int."""
        return ctypes.c_int(self.arguments[place]).value

    def path_of(self, file: int) -> Path:
        """Where /proc shows a file of the caller's process, even after this thread has ended."""
        [process] = re.findall(r"^Tgid:\s*(\d+)", (self._thread / "status").read_text(), re.M)
        return Path(f"/proc/{process}/fd/{file}")

    def add_file(self, file: int, flags: int) -> int:
        """Gives the caller a copy of one of our files, and returns its number there."""
        request = bytearray(struct.pack("QIIII", self._id, 0, file, 0, flags & os.O_CLOEXEC))
        return fcntl.ioctl(self._calls, _ADD_FILE, request)

    def replace_file(self, number: int, file: int) -> None:
        request = struct.pack("QIIII", self._id, _SET_FILE, file, number, os.O_CLOEXEC)
        fcntl.ioctl(self._calls, _ADD_FILE, request)

    def read(self, address: int, size: int) -> bytes:
        with (self._thread / "mem").open("rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, content: bytes) -> None:
        with (self._thread / "mem").open("r+b", buffering=0) as memory:
            # If the call still waits, the thread's number has not become another's.
            fcntl.ioctl(self._calls, _ID_VALID, struct.pack("Q", self._id))
            os.pwrite(memory.fileno(), content, address)

    def answer(self, result: int) -> None:
        self._send(result, 0, 0)

    def fail(self, number: int) -> None:
        self._send(0, -number, 0)

    def leave_to_the_kernel(self) -> None:
        self._send(0, 0, _CONTINUE)

    @contextlib.contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """An error of the block becomes that of the call."""
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):  # The caller may be gone.
                self.fail(error.errno or errno.EIO)

    def _send(self, result: int, error: int, flags: int) -> None:
        fcntl.ioctl(self._calls, _SEND, struct.pack("QqiI", self._id, result, error, flags))


def _filter() -> list[tuple[int, int, int, int]]:
    """A program in BPF. A jump skips so many lines if it is true, and so many if it is false."""
    return [
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_EQUAL, 10, 0, numbers().listen),
        (_JUMP_IF_EQUAL, 9, 0, numbers().getsockname),
        (_JUMP_IF_EQUAL, 8, 0, numbers().accept),
        (_JUMP_IF_EQUAL, 7, 0, numbers().accept4),
        (_JUMP_IF_EQUAL, 0, 7, numbers().socket),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_JUMP_IF_EQUAL, 1, 0, socket.AF_INET),
        (_JUMP_IF_EQUAL, 0, 4, socket.AF_INET6),
        (_LOAD, 0, 0, _SECOND_ARGUMENT),
        (_AND, 0, 0, _SOCKET_TYPE_BITS),
        (_JUMP_IF_EQUAL, 0, 1, socket.SOCK_STREAM),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]


def _install_filter() -> int:
    """It holds for this process and all that it starts. Returns the file of their calls."""
    lines = _filter()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    program = struct.pack("HP", len(lines), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    flags = _FLAG_NEW_LISTENER | _FLAG_SPEC_ALLOW
    calls = int(libc.syscall(_SECCOMP[os.uname().machine], _SET_MODE_FILTER, flags, program))
    if calls < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return calls


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        try:
            socket.send_fds(channel, [b"."], [_install_filter()])
        except OSError as error:
            channel.sendall(str(error).encode())
            sys.exit(1)
    os.execvp(sys.argv[2], sys.argv[2:])

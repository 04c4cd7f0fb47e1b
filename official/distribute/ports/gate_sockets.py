"""The gate's copies of the workers' sockets, and its answers to their system calls."""

import collections
import contextlib
import ctypes
import errno
import os
import socket
import struct
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from official.distribute.ports import seccomp
from official.distribute.ports.seccomp import Call

_Address = tuple[str, int]
_MOST_ADDRESS_BYTES = 128


class _Copy(NamedTuple):
    stream: socket.socket
    original: Path  # Where /proc shows the worker's own, until that closes it.


class _Listener:
    """Listens for a worker, who has a stand-in instead: that is readable if it can accept.

    With the real socket, a stranger would wake the worker for nothing. Gloo then waits for ever.
    """

    def __init__(self, copy: _Copy) -> None:
        self.stream, self.original = copy
        self.stand_in, self._signal = socket.socketpair()
        self.stand_in.setblocking(os.get_blocking(self.stream.fileno()))
        self.stream.setblocking(False)
        self.waiting_calls = collections.deque[Call]()
        self._admitted = collections.deque[socket.socket]()

    def admit(self, connection: socket.socket) -> None:
        if not self._admitted:
            self._signal.send(b".")
        self._admitted.append(connection)
        self._hand_over()

    def accept(self, call: Call) -> None:
        if not (self._admitted or os.get_blocking(self.stand_in.fileno())):
            return call.fail(errno.EAGAIN)
        self.waiting_calls.append(call)
        self._hand_over()

    def close(self) -> None:
        for each in (self.stream, self.stand_in, self._signal, *self._admitted):
            each.close()

    def _hand_over(self) -> None:
        while self.waiting_calls and self._admitted:
            call, connection = self.waiting_calls.popleft(), self._admitted[0]
            flags = call.arguments[3] if call.number == seccomp.numbers().accept4 else 0
            with call.failing_on_error():
                _tell_address(call, "getpeername", connection)
                number = _give(call, connection, flags)
                self._admitted.popleft().close()
                if not self._admitted:
                    self.stand_in.recv(1)
                call.answer(number)


class GateSockets:
    """One thread at a time may use it.

    Attributes:
        launchers_ports: Those at which the launcher itself serves the workers.
    """

    def __init__(self) -> None:
        self.launchers_ports: set[int] = set()
        # Both are by the inode of what the worker has.
        self._copies: dict[int, _Copy] = {}
        self._listeners: dict[int, _Listener] = {}

    def answer(self, call: Call) -> None:
        numbers = seccomp.numbers()
        with call.failing_on_error():
            if call.number == numbers.socket:
                return self._make_socket(call)
            file = call.path_of(call.integer(0))
            listener = self._listeners.get(_inode(file))
            if listener is None and call.number == numbers.listen:
                self._listen(call, file)
            elif listener is None:
                call.leave_to_the_kernel()
            elif call.number == numbers.listen:
                call.answer(0)
            elif call.number == numbers.getsockname:
                _tell_address(call, "getsockname", listener.stream)
                call.answer(0)
            else:
                listener.accept(call)

    def listening_files(self) -> list[int]:
        return [listener.stream.fileno() for listener in self._listeners.values()]

    def admit_at(self, ready_files: Container[int]) -> None:
        """Accepts one connection at each of these `listening_files`."""
        for listener in self._listeners.values():
            if listener.stream.fileno() in ready_files:
                with contextlib.suppress(OSError):
                    connection, _ = listener.stream.accept()
                    if self.is_from_a_worker(connection):
                        listener.admit(connection)
                    else:
                        connection.close()

    def is_from_a_worker(self, connection: socket.socket) -> bool:
        """No two open sockets have the same pair of addresses, and our copy keeps one open."""
        ends = _ends(connection)
        for inode, copy in self._copies.items():
            if ends and _ends(copy.stream) == ends[::-1]:
                self._copies.pop(inode).stream.close()
                return True
        return False

    def close_what_is_unused(self) -> None:
        """A copy would hold a socket open after the worker has closed it."""
        for inode, listener in list(self._listeners.items()):
            if _inode(listener.original) != inode:
                self._listeners.pop(inode).close()

        listening = [listener.stream.getsockname()[1] for listener in self._listeners.values()]
        ports = self.launchers_ports.union(listening)
        for inode, copy in list(self._copies.items()):
            is_needed = _inode(copy.original) == inode
            if ends := _ends(copy.stream):  # It may yet be admitted, even if it has been closed.
                _, (_, peer_port) = ends
                is_needed = peer_port in ports
            if not is_needed:
                self._copies.pop(inode).stream.close()

    def close(self) -> None:
        for listener in self._listeners.values():
            listener.close()
        for copy in self._copies.values():
            copy.stream.close()

    def _make_socket(self, call: Call) -> None:
        family, flags, protocol = map(call.integer, range(3))
        made = socket.socket(family, socket.SOCK_STREAM, protocol)
        number = _give(call, made, flags)
        self._copies[os.fstat(made.fileno()).st_ino] = _Copy(made, call.path_of(number))
        call.answer(number)

    def _listen(self, call: Call, file: Path) -> None:
        copy = self._copies.get(_inode(file))
        if copy is None:
            is_tcp = os.getxattr(file, "system.sockprotoname").startswith(b"TCP")
            return call.fail(errno.EPERM) if is_tcp else call.leave_to_the_kernel()
        copy.stream.listen(socket.SOMAXCONN)
        listener = _Listener(_Copy(self._copies.pop(_inode(file)).stream, file))
        self._listeners[os.fstat(listener.stand_in.fileno()).st_ino] = listener
        call.replace_file(call.integer(0), listener.stand_in.fileno())
        call.answer(0)


def _give(call: Call, stream: socket.socket, flags: int) -> int:
    """Returns its number in the caller. `flags` are those of `socket` or `accept4`."""
    stream.setblocking(not flags & socket.SOCK_NONBLOCK)
    return call.add_file(stream.fileno(), flags)


def _tell_address(call: Call, function: str, stream: socket.socket) -> None:
    """Fills the call's second and third argument with what that function of C's library gives."""
    _, address_at, size_at, *_ = call.arguments
    if not address_at:
        return
    address = ctypes.create_string_buffer(_MOST_ADDRESS_BYTES)
    size = ctypes.c_uint32(_MOST_ADDRESS_BYTES)
    getattr(ctypes.CDLL(None), function)(stream.fileno(), address, ctypes.byref(size))
    [room] = struct.unpack("I", call.read(size_at, 4))
    call.write(address_at, address.raw[: min(room, size.value)])
    call.write(size_at, bytes(size))


def _ends(stream: socket.socket) -> tuple[_Address, _Address] | None:
    """Its own address and its peer's, if it has one. IPv4 is written alike in both families."""
    try:
        own, peer = stream.getsockname(), stream.getpeername()
    except OSError:
        return None
    return (own[0].removeprefix("::ffff:"), own[1]), (peer[0].removeprefix("::ffff:"), peer[1])


def _inode(path: Path) -> int:
    """It is 0 for a file that has been closed."""
    try:
        return path.stat().st_ino
    except OSError:
        return 0

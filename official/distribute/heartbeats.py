"""The connections that carry heartbeats. One thread serves them all, however many workers come."""

import contextlib
import json
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]
_SECONDS_BETWEEN_LOOKS = 0.02
_MOST_BYTES = 1 << 20  # Of one message.


class _Connection:
    """Carries one JSON object a line. It never blocks, so a frozen peer holds up no other."""

    def __init__(self, stream: socket.socket, peer: int | None) -> None:
        stream.setblocking(False)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.stream = stream
        self.peer = peer  # None until it has shown the token.
        self.heard_at = time.monotonic()
        self._unsent = b""
        self._unfinished = b""
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        with self._sending, contextlib.suppress(OSError):  # `receive` reports a broken connection.
            self._unsent += json.dumps(message).encode() + b"\n"
            self._unsent = self._unsent[self.stream.send(self._unsent) :]

    def receive(self) -> list[Message]:
        """Returns the whole messages that have come. Call it only when there is more to read."""
        content = self.stream.recv(1 << 16)
        *lines, self._unfinished = (self._unfinished + content).split(b"\n")
        if not content or len(self._unfinished) > _MOST_BYTES:
            raise ConnectionError
        if lines:
            self.heard_at = time.monotonic()
        return [dict(json.loads(line)) for line in lines]


class Peers:
    """The chief's connections to all other workers, or another worker's one to the chief.

    Args:
        token: What a worker must show the chief.
        timeout: After this many seconds of silence, a peer is given up.
    """

    def __init__(self, token: str, timeout: float) -> None:
        self._token = token
        self._timeout = timeout
        self._selector = selectors.DefaultSelector()
        self._connections: set[_Connection] = set()

    @contextlib.contextmanager
    def accepting(self, server: socket.socket) -> Iterator[None]:
        """The workers connect during the block. They may be more than the kernel would queue."""
        has_ended = threading.Event()

        def accept() -> None:
            while not has_ended.is_set():
                self._accept(server)

        server.settimeout(_SECONDS_BETWEEN_LOOKS)
        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
        self._selector.register(server, selectors.EVENT_READ)  # For the last of them.

    def add_chief(self, stream: socket.socket, own_index: int) -> None:
        self._add(stream, peer=0).send({"token": self._token, "index": own_index})

    def send(self, **message: Any) -> None:
        """Sends to every peer. Any thread may call it."""
        for connection in list(self._connections):
            if connection.peer is not None:
                connection.send(message)

    def listen(self, seconds: float) -> Iterator[tuple[int, Message | OSError]]:
        """Yields a peer with each message, or with the error by which it is lost.

        That is a `TimeoutError` if it has fallen silent.
        """
        started = time.monotonic()
        while (left := started + seconds - time.monotonic()) > 0:
            for key, _ in self._selector.select(left):
                if key.data:
                    yield from self._read(key.data)
                else:
                    assert isinstance(key.fileobj, socket.socket)
                    self._accept(key.fileobj)
        for connection in list(self._connections):
            if connection.heard_at < started - self._timeout:
                yield from self._drop(connection, TimeoutError())

    def _read(self, connection: _Connection) -> Iterator[tuple[int, Message | OSError]]:
        try:
            messages = connection.receive()
        except (OSError, ValueError, TypeError, RecursionError):
            yield from self._drop(connection, ConnectionError())
            return
        for message in messages:
            if connection.peer is not None:
                yield connection.peer, message
            elif message.get("token") == self._token:
                connection.peer = message["index"]
            else:
                yield from self._drop(connection, ConnectionError())
                return

    def _accept(self, server: socket.socket) -> None:
        with contextlib.suppress(TimeoutError, ConnectionError):
            self._add(server.accept()[0], peer=None)

    def _add(self, stream: socket.socket, peer: int | None) -> _Connection:
        connection = _Connection(stream, peer)
        self._selector.register(stream, selectors.EVENT_READ, connection)
        self._connections.add(connection)
        return connection

    def _drop(self, connection: _Connection, error: OSError) -> Iterator[tuple[int, OSError]]:
        if connection.peer is not None:  # It is still open, so it can be told why the job ends.
            yield connection.peer, error
        self._connections.remove(connection)
        self._selector.unregister(connection.stream)
        connection.stream.close()

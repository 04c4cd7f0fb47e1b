"""An HTTP proxy on loopback that makes a server seem far away, and unreliable."""

import asyncio
import collections
import contextlib
import random
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

_FAULTS = ("503", "reset", "lost answer", "cut body")
_UNAVAILABLE = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n"


class Request(NamedTuple):
    method: str
    target: str  # The path, with any query.
    answered_bytes: int = 0


class Proxy:
    """Its attributes may be changed while it runs.

    Attributes:
        seconds: What each request is delayed by.
        faults_every: Among so many requests, each of four kinds of fault hits one. 0 is none.
        is_down: Whether all connections are reset.
        stalls: Says which requests reach the server only by half, until `resume` is set.
        has_stalled: Is set then.
        requests: Those that were answered in full.
        faults: How often each kind has hit.
    """

    def __init__(self, server_port: int) -> None:
        self.seconds = 0.0
        self.faults_every = 0
        self.is_down = False
        self.stalls: Callable[[Request], bool] = lambda _: False
        self.has_stalled = threading.Event()
        self.resume = threading.Event()
        self.requests: list[Request] = []
        self.faults = collections.Counter[str]()
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self.listener.getsockname()[1]
        self._server_port = server_port
        self._to_come: list[str | None] = []
        self._random = random.Random(0)

    async def serve(self, until: threading.Event) -> None:
        server = await asyncio.start_server(self._relay, sock=self.listener, backlog=1024)
        await asyncio.to_thread(until.wait)
        server.close()

    async def _relay(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        from_server, server = await asyncio.open_connection("127.0.0.1", self._server_port)
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                while await self._relay_one(from_client, client, from_server, server):
                    pass
                without_farewell = struct.pack("ii", 1, 0)
                end = client.get_extra_info("socket")
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, without_farewell)
        finally:
            client.transport.abort()
            server.transport.abort()

    async def _relay_one(
        self,
        from_client: asyncio.StreamReader,
        client: asyncio.StreamWriter,
        from_server: asyncio.StreamReader,
        server: asyncio.StreamWriter,
    ) -> bool:
        """Returns False if the connection is to be reset."""
        head, body = await _read_message(from_client)
        method, target = head.decode().split(" ", 2)[:2]
        await asyncio.sleep(self.seconds)
        fault = self._draw_fault()
        if self.is_down or fault == "reset":
            return False
        if fault == "503":
            client.write(_UNAVAILABLE)
            return True

        server.write(head + body[: len(body) // 2])
        if self.stalls(Request(method, target)):
            self.has_stalled.set()
            while not self.resume.is_set():
                await asyncio.sleep(0.05)
            if from_client.at_eof() or from_client.exception():  # The client has died meanwhile.
                return False
        server.write(body[len(body) // 2 :])

        head, body = await _read_message(from_server, has_body=method != "HEAD")
        if fault == "cut body":
            client.write(head + body[: len(body) // 2] if body else head[:-2])
            await asyncio.sleep(0.01)
        if fault:
            return False
        self.requests.append(Request(method, target, len(body)))
        client.write(head + body)
        await client.drain()
        return True

    def _draw_fault(self) -> str | None:
        if not self._to_come and self.faults_every:
            self._to_come = [*_FAULTS, *[None] * (self.faults_every - len(_FAULTS))]
            self._random.shuffle(self._to_come)
        if fault := self._to_come.pop() if self._to_come else None:
            self.faults[fault] += 1
        return fault


@contextlib.contextmanager
def running(server_port: int) -> Iterator[Proxy]:
    proxy, stop = Proxy(server_port), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[proxy.serve(stop)], daemon=True)
    thread.start()
    try:
        yield proxy
    finally:
        stop.set()
        thread.join(10)


async def _read_message(stream: asyncio.StreamReader, has_body: bool = True) -> tuple[bytes, bytes]:
    """Returns the head and the body of a request or an answer, as they were sent."""
    head = await stream.readuntil(b"\r\n\r\n")
    if has_body and (length := re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)):
        return head, await stream.readexactly(int(length[1]))
    body = b""
    has_more_chunks = has_body and b"transfer-encoding: chunked" in head.lower()
    while has_more_chunks:
        line = await stream.readuntil(b"\r\n")
        size = int(line, 16)
        body += line + await stream.readexactly(size + 2)
        has_more_chunks = size > 0
    return head, body

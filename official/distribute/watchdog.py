"""Bounds every wait for a peer, and tells a slow worker from a dead, frozen or stuck one.

A time limit on the collectives cannot do that: it also fires on a peer that is only slow. So each
worker sends the chief a heartbeat that carries its progress, over a connection of its own, and the
chief ends the job when a worker falls silent or when nobody advances.
"""

import contextlib
import json
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from official import errors
from official.distribute import exits
from official.errors import RunError

BEAT_SECONDS = 0.2
PATIENCE = 10  # Work that cannot show its progress may take this many time-outs.


class _Line:
    """A connection that carries one JSON object a line."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._lock = threading.Lock()

    def send(self, **message: Any) -> None:
        with self._lock, contextlib.suppress(OSError):  # `receive` reports a broken line.
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any]:
        line = self._reader.readline(1 << 20)
        if not line.endswith(b"\n"):
            raise ConnectionError
        return dict(json.loads(line))


class Watchdog:
    """One worker's part in the watch. Until `serve` or `join` is called it only keeps flags."""

    def __init__(self, timeout: float = 300) -> None:
        self.timeout = timeout
        self.stop_requested = False  # Set it on one worker, and it spreads to all.
        self._ticks = 0
        self._patient_until = 0.0
        self._is_waiting = False
        self._names: Sequence[str] = ()
        self._lines: dict[int, _Line] = {}
        self._beats: dict[int, dict[str, Any]] = {}
        self._done = False
        self._all_done = threading.Event()
        self._ending = threading.Lock()

    def tick(self) -> None:
        """Notes that this worker has advanced."""
        self._ticks += 1

    @contextlib.contextmanager
    def patient(self, forever: bool = False) -> Iterator[None]:
        """Marks work that is slow and cannot tick, such as compiling or saving."""
        seconds = float("inf") if forever else PATIENCE * self.timeout
        before, self._patient_until = self._patient_until, self._after(seconds)
        try:
            yield
        finally:
            self._patient_until = before
            self.tick()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a collective: if the job stalls now, the fault lies with another worker."""
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False
            self.tick()

    @contextlib.contextmanager
    def deadline(self, explain: Callable[[], RunError]) -> Iterator[None]:
        """Ends the process if the block outlasts the time-out."""
        timer = threading.Timer(self.timeout, lambda: exits.abandon(explain()))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def stopping_gracefully(self) -> Iterator[None]:
        """Turns SIGTERM, SIGHUP and Ctrl-C into a request to stop. A second Ctrl-C interrupts."""

        def request_stop(number: int, _: FrameType | None) -> None:
            self.stop_requested = True
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = exits.stop_signals() if is_main else []
        handlers = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def serve(self, server: socket.socket, token: str, names: Sequence[str]) -> None:
        """Starts the chief's side. `names` say how messages call each worker."""
        self._names = names
        _in_background(self._accept, server, token)
        _in_background(self._judge)

    def join(self, connection: socket.socket, token: str, names: Sequence[str], index: int) -> None:
        """Starts the side of any other worker."""
        self._names = names
        chief = self._lines[0] = _Line(connection, self.timeout)
        chief.send(token=token, index=index)
        _in_background(self._listen, 0, chief)
        _in_background(self._beat)

    def watch_self(self) -> None:
        """For an elastic job: a stuck worker ends itself, and the rest go on."""

        def watch() -> None:
            ticks = None
            while ticks != (ticks := self._state()["ticks"]) or self._is_waiting:
                time.sleep(self.timeout)
            exits.abandon(
                RunError(f"This worker has been stuck for {self.timeout:g} s, and leaves.")
            )

        _in_background(watch)

    def finish(self) -> None:
        """Waits until no worker needs this one any more."""
        self._done = self._is_waiting = True
        if self._names:
            self._all_done.wait()

    def abort(self, error: RunError) -> NoReturn:
        """Ends this worker and, with the same message, all others."""
        self._ending.acquire()
        for line in list(self._lines.values()):
            line.send(error=errors.to_json(error))
        exits.abandon(error)

    def _state(self) -> dict[str, Any]:
        if self._after(0) < self._patient_until:
            self.tick()
        return {"ticks": self._ticks, "waiting": self._is_waiting, "done": self._done}

    def _accept(self, server: socket.socket, token: str) -> None:
        def greet(line: _Line) -> None:
            try:
                hello = line.receive()
            except (OSError, ValueError, TypeError):
                return
            if hello.get("token") == token:
                self._lines[hello["index"]] = line
                self._listen(hello["index"], line)

        while True:
            _in_background(greet, _Line(server.accept()[0], self.timeout))

    def _listen(self, peer: int, line: _Line) -> None:
        try:
            while not self._all_done.is_set():
                message = line.receive()
                if "error" in message:
                    self.abort(errors.from_json(message["error"]))
                if message.get("stop"):
                    self.stop_requested = True
                if message.get("all_done"):
                    return self._all_done.set()
                self._beats[peer] = message
        except TimeoutError:
            fault = f"has been silent for {self.timeout:g} s: it is frozen, or the link is cut"
        except OSError:
            fault = "has died"
        if not (self._done and self._beats.get(peer, {}).get("done")):
            self.abort(RunError(f"{self._names[peer]} {fault}."))
        if peer == 0:
            self._all_done.set()

    def _beat(self) -> None:
        while not self._all_done.wait(BEAT_SECONDS):
            self._lines[0].send(**self._state(), stop=self.stop_requested)

    def _judge(self) -> None:
        ticks, stalls_at = None, 0.0
        while True:
            beats = [self._state()] + [self._beats.get(i, {}) for i in range(1, len(self._names))]
            all_done = all(beat.get("done") for beat in beats)
            for line in list(self._lines.values()):
                line.send(stop=self.stop_requested, all_done=all_done, done=self._done)
            if all_done:
                return self._all_done.set()
            if ticks != (ticks := [beat.get("ticks") for beat in beats]):
                # A little later than silence is noticed, which says more about the cause.
                stalls_at = self._after(self.timeout + 5 * BEAT_SECONDS)
            if self._after(0) > stalls_at:
                stuck = [n for n, b in zip(self._names, beats, strict=True) if not b.get("waiting")]
                who = f"{' and '.join(stuck)} is stuck" if stuck else "The training step is stuck"
                self.abort(
                    RunError(
                        f"{who}: nothing has advanced for {self.timeout:g} s.",
                        advice="If it is only slow, raise --peer_timeout.",
                    )
                )
            time.sleep(BEAT_SECONDS)

    @staticmethod
    def _after(seconds: float) -> float:
        return time.monotonic() + seconds


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()

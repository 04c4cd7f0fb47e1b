"""Bounds every wait for a peer, and tells a slow worker from a dead, frozen or stuck one.

A time limit on the collectives cannot do that: it also fires on a peer that is only slow. So each
worker sends the chief a heartbeat that carries its progress, over a connection of its own, and the
chief ends the job when a worker falls silent or when nobody advances.
"""

import contextlib
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from official import errors
from official.distribute import exits
from official.distribute.heartbeats import Message, Peers
from official.errors import RunError

_BEAT_SECONDS = 0.2
_BEATS_A_SECOND = 500  # The most that the chief is to hear. In a large cluster, each worker slows.
PATIENCE = 10  # Work that cannot show its progress may take this many time-outs.


class Watchdog:
    """One worker's part in the watch. Until `serve` or `join` is called it only keeps flags."""

    def __init__(self, timeout: float = 300) -> None:
        self.timeout = timeout
        self.stop_requested = False  # Set it on one worker, and it spreads to all.
        self._ticks = 0
        self._patient_until = 0.0
        self._is_waiting = False
        self._names: Sequence[str] = ()
        self._peers: Peers | None = None
        self._beats: dict[int, Message] = {}  # The last from each peer.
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
        self._peers = Peers(token, self.timeout)
        self._peers.accept_from(server)
        _in_background(self._judge, self._peers)

    def join(self, connection: socket.socket, token: str, names: Sequence[str], index: int) -> None:
        """Starts the side of any other worker."""
        self._names = names
        self._peers = Peers(token, self.timeout)
        self._peers.add_chief(connection, index)
        _in_background(self._beat, self._peers)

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
        if self._peers:
            self._peers.send(error=errors.to_json(error))
        exits.abandon(error)

    def _state(self) -> Message:
        if self._after(0) < self._patient_until:
            self.tick()
        return {"ticks": self._ticks, "waiting": self._is_waiting, "done": self._done}

    @property
    def _beat_seconds(self) -> float:
        for_the_chief = min(len(self._names) / _BEATS_A_SECOND, self.timeout / 10)
        return max(_BEAT_SECONDS, for_the_chief)

    def _listen(self, peers: Peers) -> None:
        """Hears the peers for the time of one beat."""
        for peer, message in peers.listen(self._beat_seconds):
            if isinstance(message, OSError):
                self._lose(peer, message)
                continue
            if "error" in message:
                self.abort(errors.from_json(message["error"]))
            if message.get("stop"):
                self.stop_requested = True
            if message.get("all_done"):
                return self._all_done.set()
            self._beats[peer] = message

    def _lose(self, peer: int, error: OSError) -> None:
        fault = "has died"
        if isinstance(error, TimeoutError):
            fault = f"has been silent for {self.timeout:g} s: it is frozen, or the link is cut"
        if not (self._done and self._beats.get(peer, {}).get("done")):
            self.abort(RunError(f"{self._names[peer]} {fault}."))
        if peer == 0:
            self._all_done.set()

    def _beat(self, peers: Peers) -> None:
        while not self._all_done.is_set():
            peers.send(**self._state(), stop=self.stop_requested)
            self._listen(peers)

    def _judge(self, peers: Peers) -> None:
        ticks, stalls_at = None, 0.0
        while True:
            beats = [self._state()] + [self._beats.get(i, {}) for i in range(1, len(self._names))]
            all_done = all(beat.get("done") for beat in beats)
            peers.send(stop=self.stop_requested, all_done=all_done, done=self._done)
            if all_done:
                return self._all_done.set()
            if ticks != (ticks := [beat.get("ticks") for beat in beats]):
                # A little later than silence is noticed, which says more about the cause.
                stalls_at = self._after(self.timeout + 5 * self._beat_seconds)
            if self._after(0) > stalls_at:
                stuck = [n for n, b in zip(self._names, beats, strict=True) if not b.get("waiting")]
                who = f"{' and '.join(stuck)} is stuck" if stuck else "The training step is stuck"
                self.abort(
                    RunError(
                        f"{who}: nothing has advanced for {self.timeout:g} s.",
                        advice="If it is only slow, raise --peer_timeout.",
                    )
                )
            self._listen(peers)

    @staticmethod
    def _after(seconds: float) -> float:
        return time.monotonic() + seconds


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()

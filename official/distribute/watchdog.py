"""Bounds every wait for a peer, and tells a slow worker from a dead, frozen or stuck one.

A time limit on the collectives cannot do that: it also fires on a peer that is only slow. So each
worker sends the chief a heartbeat that carries its progress, over a connection of its own, and the
chief ends the job when a worker falls silent or when nobody advances.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from official import errors
from official.distribute import exits
from official.distribute.heartbeats import Message, Peers
from official.distribute.last_save import LastSave
from official.errors import RunError, Stopped

_BEAT_SECONDS = 0.2
_BEATS_A_SECOND = 500  # The most that the chief is to hear. In a large cluster, each worker slows.
PATIENCE = 10  # Work that cannot show its progress may take this many time-outs.


class Watchdog:
    """One worker's part in the watch. Until `serve` or `join` is called it only keeps flags.

    Args:
        timeout: As --peer_timeout.
        slow_start: For this many seconds from now, no worker is taken to be absent or stuck.
    """

    def __init__(self, timeout: float = 300, slow_start: float = 0) -> None:
        self.timeout = timeout
        self.seconds_to_join = max(timeout, slow_start)
        self.last_save: LastSave | None = None  # The chief's, for when another worker is lost.
        self.save_for_chief: LastSave | None = None  # One other worker's, for when the chief is.
        self.stop_requested = False  # Set it on one worker, and it spreads to all.
        self._ticks = 0
        self._patient_until = 0.0
        self._starting_until = self._after(slow_start)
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
        """Ends the process if the block outlasts the time to join."""
        timer = threading.Timer(self.seconds_to_join, lambda: exits.abandon(explain()))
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

    def serve(self, peers: Peers, names: Sequence[str]) -> None:
        """Starts the chief's side. `names` say how messages call each worker."""
        self._peers, self._names = peers, names
        _in_background(self._judge, peers)

    def join(self, chief: Peers, names: Sequence[str]) -> None:
        """Starts the side of any other worker."""
        self._peers, self._names = chief, names
        _in_background(self._beat, chief)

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

    def watch_devices(self) -> None:
        """For the only worker: its GPUs wait for each other in NCCL, which has no time-out."""

        def watch() -> None:
            ticks, seconds = None, 0
            while not self._done:
                time.sleep(1)  # These are counted, so that a pause by Ctrl-Z is not.
                has_advanced = ticks != (ticks := self._state()["ticks"])
                seconds = seconds + 1 if self._is_waiting and not has_advanced else 0
                if seconds >= self.timeout:
                    exits.abandon(self._stall("The training step"))

        _in_background(watch)

    def finish(self) -> None:
        """Waits until no worker needs this one any more."""
        self._done = self._is_waiting = True
        if self._names:
            self._all_done.wait()

    def abort(self, error: RunError) -> NoReturn:
        """Ends this worker and, with the same message, all others."""
        self._end(error, last_save=None)

    def _end(self, error: RunError, last_save: LastSave | None) -> NoReturn:
        self._ending.acquire()
        if self._peers:
            self._peers.send(error=errors.to_json(error))
        if last_save and not isinstance(error, Stopped):  # That is a second Ctrl-C.
            last_save.offer(error, self.timeout, seconds_to_write=PATIENCE * self.timeout)
        exits.abandon(error)

    def _stall(self, who: str) -> RunError:
        return RunError(
            f"{who} is stuck: nothing has advanced for {self.timeout:g} s.",
            advice="If it is only slow, raise --peer_timeout.",
        )

    def _state(self) -> Message:
        if self._after(0) < max(self._patient_until, self._starting_until):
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
                self._end(errors.from_json(message["error"]), self.last_save)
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
            last_save = self.last_save if peer else self.save_for_chief
            self._end(RunError(f"{self._names[peer]} {fault}."), last_save)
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
                self._end(self._stall(" and ".join(stuck) or "The training step"), self.last_save)
            self._listen(peers)

    @staticmethod
    def _after(seconds: float) -> float:
        return time.monotonic() + seconds


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()

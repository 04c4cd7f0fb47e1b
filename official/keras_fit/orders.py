"""A worker's side of the link to the conductor. Each order has a `verb`, and most get an answer.

begin    The model, the flags, and the `Treatment` for each purpose.
batch    This worker's rows of the next global batch. They go to the devices at once.
train, test, predict   Computes that batch. The answer has the sums, and any outputs.
read     The chief answers with the values of some variables.
assign   Gives some variables values.
end      The call's result, for the scripts of the other workers.
fail     The conductor has met an error.
"""

import queue
import threading
from typing import Any

from official.datasets import pipeline
from official.datasets.source import Batch, Rows
from official.distribute.team import Team
from official.errors import RunError, error_for
from official.keras_fit.link import Link
from official.training.feed import to_device

Order = dict[str, Any]


class Orders:
    """Reads on a thread of its own, so that the next batch arrives while a step runs."""

    def __init__(self, conductor: Link, team: Team) -> None:
        self._conductor = conductor
        self._team = team
        self._queue = queue.SimpleQueue[Order | Exception]()
        threading.Thread(target=self._read, daemon=True).start()

    def next(self) -> Order:
        with self._team.watchdog.patient():  # A callback may take long.
            order = self._queue.get()
        if isinstance(order, OSError):
            raise _conductor_is_gone()
        if isinstance(order, Exception):
            raise order
        if order["verb"] == "fail":
            raise error_for(order["status"], order["message"])
        return order

    def answer(self, **content: Any) -> None:
        watchdog = self._team.watchdog
        try:
            with watchdog.patient():  # A large answer waits until the conductor reads it.
                self._conductor.send(stop_requested=watchdog.stop_requested, **content)
        except OSError:
            while True:  # Its last order may say why.
                self.next()

    def _read(self) -> None:
        try:
            verb = None
            while verb not in ("end", "fail"):
                order = self._conductor.receive()
                verb = order["verb"]
                if verb == "batch":
                    order["shares"] = list(map(_place, order["shares"], self._team.devices))
                self._queue.put(order)
        except Exception as error:  # The loop's thread raises it.
            self._queue.put(error)


def _place(pieces: list[Rows], device: str) -> list[Batch]:
    return [to_device(pipeline.to_tensors(rows), device) for rows in pieces]


def _conductor_is_gone() -> RunError:
    return RunError("The chief's script has ended, or the link to it is cut.")

"""A worker's side of its connection to the driver. Each command has a `verb`.

begin    The flags.
program  A split step, with the captures that this worker has no copies of yet.
batch    This worker's rows of the next global batch. They go to the devices at once. For a source
         of single examples it has only their span, and the worker reads them.
compute  Runs a program on that batch. The answer has its outputs.
python   The results of Python inside the step, for which the chief has asked.
read     The chief answers with the values of some variables.
assign   Gives some variables values.
end      For the scripts of the other workers, it has the call's result and the trained values.
fail     The driver has met an error.
"""

import queue
import threading
from typing import Any

import numpy as np
import tensorflow as tf

from official import errors
from official.distribute.process_group import ProcessGroup
from official.engine.feed import to_device
from official.errors import RunError
from official.keras_fit.connection import Connection
from official.keras_fit.own_rows import OwnRows
from official.keras_fit.python_ops import Arrays, PythonCalls
from official.keras_fit.sources import Span

Command = dict[str, Any]


class Commands:
    """Reads on a thread of its own, so that the next batch arrives while a step runs."""

    def __init__(self, driver: Connection, process_group: ProcessGroup, own_rows: OwnRows) -> None:
        self.python = PythonCalls(
            len(process_group.devices), self._ask if process_group.is_chief else None
        )
        self.has_ended = False
        self._driver = driver
        self._own_rows = own_rows
        self._process_group = process_group
        self._queue = queue.SimpleQueue[Command | Exception]()
        threading.Thread(target=self._read, daemon=True).start()

    def next(self) -> Command:
        with self._process_group.watchdog.patient():  # A callback may take long.
            command = self._queue.get()
        if isinstance(command, OSError):
            raise RunError("The chief's script has ended, or the connection to it is cut.")
        if isinstance(command, Exception):
            raise command
        if command["verb"] == "fail":
            raise errors.from_json(command["error"])
        return command

    def answer(self, **content: Any) -> None:
        watchdog = self._process_group.watchdog
        try:
            with watchdog.patient():  # A large answer waits until the driver reads it.
                self._driver.send(stop_requested=watchdog.stop_requested, **content)
        except OSError:
            self.raise_last()

    def raise_last(self) -> None:
        """Once the driver is gone, its last command may say why."""
        while True:
            self.next()

    def _ask(self, token: str, arguments: Arrays) -> None:
        self._driver.send(token=token, arguments=arguments)

    def _read(self) -> None:
        try:
            verb = None
            while verb not in ("end", "fail"):
                command = self._driver.receive()
                verb = command["verb"]
                if verb == "python":
                    self.python.deliver(command["token"], command["results"])
                    continue
                if verb == "program":
                    self._own_rows.note_program(command)
                if verb == "batch" and "span" in command:
                    command |= self._own_rows.read(command["key"], Span(*command["span"]))
                if verb == "batch":
                    command["local_batches"] = list(
                        map(_place, command["local_batches"], self._process_group.devices)
                    )
                self._queue.put(command)
        except Exception as error:  # The loop's thread raises it.
            self._queue.put(error)
        self.has_ended = True
        self.python.close()


def _place(shards: list[list[np.ndarray]], device: str) -> list[list[tf.Tensor]]:
    with tf.device("CPU:0"):
        tensors = [
            {str(n): tf.constant(a, tf.as_dtype(a.dtype)) for n, a in enumerate(fields)}
            for fields in shards
        ]
    return [list(to_device(fields, device).values()) for fields in tensors]

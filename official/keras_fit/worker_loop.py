"""A worker's loop: it runs the driver's programs, on the driver's batches and at its pace."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets import hashing
from official.distribute.process_group import ProcessGroup
from official.engine import advice, host_weights
from official.errors import UserError
from official.internals import graph_hooks
from official.keras_fit import captures
from official.keras_fit.commands import Command, Commands
from official.keras_fit.connection import Connection
from official.keras_fit.settings import FitSettings
from official.keras_fit.timing import StepWatch
from official.splitting.execution import DistributedRun, Sharding
from official.splitting.program import Program

# Other errors may come from a peer that is lost, which the watchdog will name.
_FAULTS_OF_THE_STEP = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)


class WorkerLoop:
    """Obeys `commands` until their end.

    Args:
        settings: The flags.
        commands: From the driver.
        process_group: The workers, and this one's replicas.
        script: The connection to this host's script, unless that is the driver.
    """

    def __init__(
        self,
        settings: FitSettings,
        commands: Commands,
        process_group: ProcessGroup,
        script: Connection | None,
    ) -> None:
        self._settings = settings
        self._commands = commands
        self._process_group = process_group
        self._script = script
        self._watch = StepWatch(settings, process_group)
        self._copies: dict[int, list[Any]] = {}  # Of each capture, one for each replica.
        self._programs: dict[int, Command] = {}
        self._runs: dict[int, DistributedRun] = {}
        self._functions: set[str] = set()
        self._batch: Command = {}
        self._step = 0

    def run(self) -> None:
        with self._watch.watching():
            while (command := self._commands.next())["verb"] != "end":
                match command["verb"]:
                    case "program":
                        self._add_program(command)
                    case "batch":
                        self._batch = command
                    case "compute":
                        self._compute(command["number"])
                    case "read":
                        self._read(command["numbers"], command["compares"])
                    case "assign":
                        self._assign(command["values"])
        if self._script:
            with self._process_group.watchdog.patient():
                self._script.send(**command)
        for name in self._functions:  # Under mpirun, this process serves later calls too.
            graph_hooks.remove_function(name)

    def _add_program(self, command: Command) -> None:
        for number, description in command.pop("new_captures").items():
            self._copies[number] = [
                captures.make_copy(description, d) for d in self._process_group.devices
            ]
        self._programs[command["key"]] = command

    def _trace(self, command: Command) -> DistributedRun:
        program = Program.decode(command["program"])
        definitions = [graph_hooks.FunctionDef.FromString(each) for each in program.functions]
        python, replicas = self._commands.python, range(len(self._process_group.devices))
        if command["calls_python"]:
            definitions = [each for r in replicas for each in python.for_replica(definitions, r)]
        for definition in definitions:
            if definition.signature.name not in self._functions:
                self._functions.add(definition.signature.name)
                graph_hooks.add_function(definition)
        copies = [[self._copies[number][r] for number in command["captures"]] for r in replicas]
        return DistributedRun(
            program,
            Sharding(**command["sharding"]),
            self._process_group,
            fields=[tf.TensorSpec([None, *shape], dtype) for shape, dtype in command["fields"]],
            captured=[[getattr(copy, "handle", copy) for copy in own] for own in copies],
            name_of=python.name_for if command["calls_python"] else lambda _, name: name,
            observers=self._watch.observers,
        )

    def _compute(self, number: int) -> None:
        key, watchdog = self._batch["key"], self._process_group.watchdog
        command = self._programs[key]
        bounds = command["sharding"]["bounds"]
        self._step = number or self._step
        may_take_long = key not in self._runs or command["calls_python"]
        try:
            with (
                self._watch.step(command["purpose"], number, bounds[-1]),
                watchdog.patient() if may_take_long else watchdog.waiting(),
                advice.explaining(self._settings, bounds[1]),
            ):
                if key not in self._runs:
                    self._runs[key] = self._trace(command)
                whole, shards = self._runs[key](self._batch["local_batches"])
        except tf.errors.OpError as error:
            if self._commands.has_ended:  # The step was waiting for the driver's Python.
                self._commands.raise_last()
            if isinstance(error, _FAULTS_OF_THE_STEP):
                hint = " If XLA is the cause, drop enable_xla." * self._settings.enable_xla
                raise UserError(f"The step has failed. {advice.cause_of(error)}{hint}") from None
            raise
        self._commands.answer(
            whole=list(map(np.asarray, whole if self._process_group.is_chief else ())),
            shards=[list(map(np.asarray, pieces)) for pieces in shards],
            seconds=self._watch.seconds,
            row_hashes=self._batch.get("row_hashes"),
        )

    def _read(self, numbers: Sequence[int], compares: bool) -> None:
        def values_on(replica: int) -> dict[int, np.ndarray]:
            return {number: np.asarray(self._copies[number][replica].numpy()) for number in numbers}

        process_group, values, have_drifted = self._process_group, values_on(0), False
        if compares:
            self._watch.pause()
        if compares and process_group.num_replicas > 1:
            own = [values, *map(values_on, range(1, len(process_group.devices)))]
            digests = [hashing.of_arrays(map(np.atleast_1d, each.values())) for each in own]
            everyones = [digest for worker in process_group.gather(digests) for digest in worker]
            # A GPU adds up some things, such as an embedding's rows, in no fixed order.
            if process_group.device_type == "GPU" and not self._settings.deterministic:
                have_drifted = len(set(everyones)) > 1
            else:
                host_weights.check_same_hashes(everyones, self._step)
        self._commands.answer(
            values=values if process_group.is_chief else {}, have_drifted=have_drifted
        )

    def _assign(self, values: Mapping[int, np.ndarray]) -> None:
        for number, value in values.items():
            for copy in self._copies[number]:
                copy.assign(value)

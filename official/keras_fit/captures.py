"""What a traced step takes from around it, described so that a worker can make copies.

A description is one of {"variable": array, "on_host": bool}, {"constant": array} and
{"keys": array, "values": array} for a lookup table.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.errors import UserError
from official.keras_fit import guard
from official.keras_fit.tracing import TracedStep
from official.keras_fit.weights import Weights
from official.splitting.graph import Function, Op, Tensor
from official.splitting.shapes import shape_of

Description = dict[str, Any]


class Captures:
    """Numbers what the steps of one call capture. `unsent` describes what the workers lack."""

    def __init__(self, weights: Weights) -> None:
        self.unsent: dict[int, Description] = {}
        self._weights = weights
        self._numbers: dict[int, int] = {}  # By the id of a tensor.
        self._kept: list[tf.Tensor] = []  # So that no other takes its id.

    def add(self, step: TracedStep, graph: Function) -> list[int]:
        """Returns the number of each of the step's captures, which are the graph's last inputs."""
        inputs = graph.inputs[len(step.specs) :]
        for captured, tensor in zip(step.captured, inputs, strict=True):
            if id(captured) in self._numbers:
                continue
            number = len(self._kept)
            if (variable := step.variables.get(id(captured))) is not None:
                description = self._of_variable(number, variable)
            elif captured.dtype in (tf.resource, tf.variant):
                description = _of_table(captured, _users(graph, tensor))
            else:
                description = {"constant": np.asarray(captured)}
            self.unsent[number] = description
            self._numbers[id(captured)] = number
            self._kept.append(captured)
        return [self._numbers[id(captured)] for captured in step.captured]

    def _of_variable(self, number: int, variable: tf.Variable) -> Description:
        if variable is guard.all_finite():  # Each step's result has it.
            return {"variable": np.array(True), "on_host": False}
        value = self._weights.add(number, variable)
        return {"variable": value, "on_host": variable.dtype in (tf.string, tf.int32)}


def as_inputs(step: TracedStep) -> list[Tensor]:
    """The step's captures, as inputs of its graph."""
    shapes = {handle: shape_of(variable.shape) for handle, variable in step.variables.items()}
    return [
        Tensor(each.dtype, each.shape, shapes.get(id(each), shape_of(each.shape)))
        for each in step.captured
    ]


def _users(graph: Function, tensor: Tensor) -> list[Op]:
    """The ops that take a tensor, in loops and branches too."""
    found = []
    for op in graph.ops:
        if tensor in op.inputs and not op.bodies:
            found.append(op)
        for body in op.bodies.values():
            passed = op.inputs[len(op.inputs) - len(body.inputs) :]
            for outer, inner in zip(passed, body.inputs, strict=True):
                found += _users(body, inner) if outer is tensor else []
    return found


def _of_table(handle: tf.Tensor, users: Sequence[Op]) -> Description:
    for op in users:
        if op.writes or not op.type.startswith("LookupTable") or _is_mutable(handle, op):
            raise UserError(
                f"The step's op {op.node.name} ({op.type}) uses an object of which workers can "
                "have no copy. They can have variables and static lookup tables.",
                advice="Use one of those, or move that part into the dataset.",
            )
    lookups = [op for op in users if op.type == "LookupTableFindV2"]
    dtypes = [(op.inputs[1].dtype, op.outputs[0].dtype) for op in lookups]
    if not dtypes:  # Only its size is read.
        size = int(tf.raw_ops.LookupTableSizeV2(table_handle=handle))
        return {"keys": np.arange(size), "values": np.arange(size)}
    keys, values = tf.raw_ops.LookupTableExportV2(
        table_handle=handle, Tkeys=dtypes[0][0], Tvalues=dtypes[0][1]
    )
    return {"keys": np.asarray(keys), "values": np.asarray(values)}


def _is_mutable(table: tf.Tensor, lookup: Op) -> bool:
    """A callback might change such a table. Only it lets keys be removed, here none."""
    if lookup.type != "LookupTableFindV2":
        return False
    try:
        tf.raw_ops.LookupTableRemoveV2(
            table_handle=table, keys=tf.zeros([0], lookup.inputs[1].dtype)
        )
    except tf.errors.UnimplementedError:
        return False
    return True


def make_copy(description: Description, device: str) -> tf.Variable | tf.Tensor:
    """On a worker. A table is returned as its handle."""
    if "keys" in description:
        with tf.device("CPU:0"):
            keys, values = (
                tf.constant(description[k], tf.as_dtype(description[k].dtype))
                for k in ("keys", "values")
            )
            table = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)
            tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        return table
    if "constant" in description:
        with tf.device(device):
            return tf.identity(description["constant"])
    with tf.device("CPU:0" if description["on_host"] else device):
        return tf.Variable(description["variable"], trainable=False)

"""Tells whether two traced graphs compute the same, whatever their ops and layers are called."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets import hashing

# These differ from one process to the next, as do all that start with an underscore.
_INCIDENTAL_ATTRIBUTES = {"seed", "seed2", "token", "shared_name", "config_proto"}
# An array of floats may have been adapted to shuffled data, and so have been rounded otherwise.
_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class GraphDigest:
    """It is stored as JSON.

    Attributes:
        structure: A hash of the ops, their connections and their constants other than float arrays.
        arrays: For each of those, a weighted sum of its values and how far that may be off.
    """

    structure: str
    arrays: list[tuple[float, float]]

    def matches(self, other: "GraphDigest") -> bool:
        if self.structure != other.structure or len(self.arrays) != len(other.arrays):
            return False
        pairs = zip(self.arrays, other.arrays, strict=True)
        return all(abs(ours - theirs) <= slack for (ours, slack), (theirs, _) in pairs)


def of_parts(
    graph: tf.Graph, parts: Sequence[str | None], variables: Mapping[str, tf.Variable]
) -> dict[str, GraphDigest]:
    """Returns a digest for each part of a function's graph.

    Args:
        graph: That of a concrete function.
        parts: The part of each op, in their order. None leaves it out.
        variables: A variable is known by its name here, as it is in a checkpoint.
    """
    definition = graph.as_graph_def()
    functions = {function.signature.name: function for function in definition.library.function}
    names = {id(variable.handle): name for name, variable in variables.items()}
    captured = {inner.op.name: outer for outer, inner in graph.captures}
    handles = {op: names.get(id(t)) for op, t in captured.items() if t.dtype == tf.resource}
    part_of = {node.name: part for node, part in zip(definition.node, parts, strict=True)}

    digests = {}
    for part in dict.fromkeys(filter(None, parts)):
        nodes = [node for node in definition.node if part_of[node.name] == part]
        # Of another part's ops only that part is known, so that a change stays in its own.
        numbers = part_of | {node.name: number for number, node in enumerate(nodes)} | handles
        reader = _Reader(functions)
        for node in nodes:
            reader.add_node(node, numbers)
            outer = captured.get(node.name)
            if outer is not None and outer.dtype not in (tf.resource, tf.variant):
                reader.add_constant(outer.numpy())
        digests[part] = reader.digest()
    return digests


class _Reader:
    def __init__(self, functions: Mapping[str, Any]) -> None:
        self._functions = functions
        self._structure: list[Any] = []
        self._arrays: list[tuple[float, float]] = []

    def digest(self) -> GraphDigest:
        return GraphDigest(f"{hashing.of_bytes(repr(self._structure).encode()):016x}", self._arrays)

    def add(self, *items: Any) -> None:
        self._structure.append(items)

    def add_node(self, node: Any, numbers: Mapping[str, Any]) -> None:
        """`numbers` stand for the names of the ops. Control inputs are in no fixed order."""
        inputs = [name.partition(":") for name in node.input if not name.startswith("^")]
        self.add(node.op, [(numbers.get(op), output) for op, _, output in inputs])
        for name, attribute in sorted(node.attr.items()):
            if name.startswith("_") or name in _INCIDENTAL_ATTRIBUTES:
                continue
            if attribute.HasField("tensor") and attribute.tensor.string_val:
                is_message = "assert" in node.name.lower()  # It may name a layer.
                self.add([] if is_message else list(attribute.tensor.string_val))
            elif attribute.HasField("tensor"):
                self.add_constant(tf.make_ndarray(attribute.tensor))
            elif attribute.HasField("func") or attribute.list.func:
                for function in attribute.list.func or [attribute.func]:
                    self._add_function(self._functions[function.name])
            else:
                self.add(name, attribute.SerializeToString(deterministic=True))

    def add_constant(self, value: Any) -> None:
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            self.add(array.tolist())
            return
        if array.dtype.kind != "f" or not array.ndim:
            self.add(array.shape, hashing.of_bytes(array.tobytes()))
            return
        values = np.nan_to_num(array.ravel().astype(np.float64), posinf=1e30, neginf=-1e30)
        # Under even or evenly rising weights, all symmetric arrays with one sum would look alike.
        weighted_sum = values @ np.random.RandomState(0).uniform(-1, 1, len(values))
        self.add(array.shape)
        self._arrays.append(
            (float(weighted_sum), _TOLERANCE * float(np.linalg.norm(np.abs(values) + 1)))
        )

    def _add_function(self, function: Any) -> None:
        arguments = [argument.name for argument in function.signature.input_arg]
        names = [*arguments, *(node.name for node in function.node_def)]
        numbers = {name: number for number, name in enumerate(names)}
        for node in function.node_def:
            self.add_node(node, numbers)

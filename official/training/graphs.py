"""Graphs that are cheap to call."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import tensorflow as tf

from official import internals

T = TypeVar("T")


class Traced(Generic[T]):
    """A concrete function that takes nests of tensors, and trusts that they fit.

    A `tf.function` checks each tensor against its signature in Python, on every call. With a
    gradient for each variable, that is several milliseconds in which no device has work.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self.graph: tf.Graph = function.graph

    def __call__(self, *nests: Any) -> T:
        return internals.call_unchecked(self._function, tf.nest.flatten(nests))


def trace(function: Callable[..., T], *specs: Any) -> Traced[T]:
    """Returns `function` as a graph, for tensors that fit `specs` and are nested as those are."""

    def flat(*tensors: tf.Tensor) -> T:
        return function(*tf.nest.pack_sequence_as(specs, tensors))

    flat.__name__ = function.__name__  # For profiles.
    flat_specs = tf.nest.flatten(specs)
    return Traced(tf.function(flat, autograph=False).get_concrete_function(*flat_specs))


def conform(values: Mapping[str, Any], specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Tensor]:
    """Returns just the fields of `specs`, as tensors. A traced graph does not check its inputs."""
    return {name: tf.convert_to_tensor(values[name], spec.dtype) for name, spec in specs.items()}

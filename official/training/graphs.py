"""Graphs that are cheap to call."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from official import internals

T = TypeVar("T")


def trace(function: Callable[..., T], *specs: Any) -> Callable[..., T]:
    """Returns `function` as a graph, for tensors that fit `specs` and are nested as those are.

    A `tf.function` checks each tensor against its signature in Python, on every call. With a
    gradient for each variable, that is several milliseconds in which no device has work.
    """

    def flat(*tensors: tf.Tensor) -> T:
        return function(*tf.nest.pack_sequence_as(specs, tensors))

    flat.__name__ = function.__name__  # For profiles.
    graph = tf.function(flat, autograph=False).get_concrete_function(*tf.nest.flatten(specs))
    return lambda *nests: internals.call_unchecked(graph, tf.nest.flatten(nests))


def conform(values: Mapping[str, Any], specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Tensor]:
    """Returns just the fields of `specs`, as tensors. A traced graph does not check its inputs."""
    return {name: tf.convert_to_tensor(values[name], spec.dtype) for name, spec in specs.items()}

"""Graphs that are cheap to call, and that are traced once for all replicas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import keras
import tensorflow as tf

from official import internals

T = TypeVar("T")


class Traced(Generic[T]):
    """A concrete function that takes nests of tensors, and trusts that they fit.

    A `tf.function` checks each tensor against its signature in Python, on every call. With many
    replicas, that is a millisecond or more in which no device has work.
    """

    def __init__(self, function: Any, captured: Sequence[tf.Tensor]) -> None:
        self._function = function
        self._captured = captured  # Mostly the handles of variables.
        self._options = _quick_optimization()
        self.graph: tf.Graph = function.graph

    def __call__(self, *nests: Any) -> T:
        with internals.calling_with(self._options):
            return internals.call_unchecked(self._function, tf.nest.flatten(nests), self._captured)

    def for_replica(
        self, replica: int, strategy: tf.distribute.Strategy, variables: Sequence[keras.Variable]
    ) -> "Traced[T]":
        """Returns the same graph, on a local replica's copies of the variables.

        `variables` must hold those that the graph only writes. It knows those that it reads.
        """
        mirrored = [variable.value for variable in variables]
        mirrored += map(strategy.extended.value_container, self.graph.variables)
        own_handles: dict[int, tf.Tensor] = {}
        for copies in map(strategy.experimental_local_results, mirrored):
            if len(copies) > 1:
                own_handles |= {id(copy.handle): copies[replica].handle for copy in copies}
        captured = [own_handles.get(id(tensor), tensor) for tensor in self._captured]
        return Traced(self._function, captured)


class TracedOnce(Generic[T]):
    """A function that is traced at its first call, and that each replica runs on its own variables.

    `Strategy.run` would trace a model again for each replica. The function must hold no collective.
    """

    def __init__(
        self,
        function: Callable[..., T],
        strategy: tf.distribute.Strategy,
        variables: Sequence[keras.Variable],
    ) -> None:
        self._function = function
        self._strategy = strategy
        self._variables = variables
        self._traced: Traced[T] | None = None

    def __call__(self, replica: int, *nests: Any) -> T:
        """Call it in a graph, with the local replica's device as the current one."""
        if self._traced is None:
            specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, nests)
            self._traced = trace(self._function, *specs)
        return self._traced.for_replica(replica, self._strategy, self._variables)(*nests)


def trace(function: Callable[..., T], *specs: Any) -> Traced[T]:
    """Returns `function` as a graph, for tensors that fit `specs` and are nested as those are."""

    def flat(*tensors: tf.Tensor) -> T:
        return function(*tf.nest.pack_sequence_as(specs, tensors))

    flat.__name__ = function.__name__  # For profiles.
    concrete = tf.function(flat, autograph=False).get_concrete_function(*tf.nest.flatten(specs))
    return Traced(concrete, concrete.captured_inputs)


def _quick_optimization() -> Any:
    """Leaves out the passes of Grappler that take long on a large graph, and gain nothing here."""
    grappler = {
        "memory_optimization": "NO_MEM_OPT",  # It needs sizes, and the number of examples varies.
        "disable_tfg_optimizer": True,  # It tidies control flow, which is already lowered by then.
    }
    if not tf.config.get_visible_devices("GPU"):
        # Only a GPU gets another memory layout, and needs a second round to tidy up after that.
        grappler |= {"layout_optimizer": "OFF", "meta_optimizer_iterations": "ONE"}
    return internals.call_options(**grappler)


def placed(device: str, nest: T) -> T:
    """In a graph: `nest` on `device`. A loop over a tensor from elsewhere would run on both."""
    with tf.device(device):
        return tf.nest.map_structure(tf.identity, nest)


def conform(values: Mapping[str, Any], specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Tensor]:
    """Returns just the fields of `specs`, as tensors. A traced graph does not check its inputs."""
    return {name: tf.convert_to_tensor(values[name], spec.dtype) for name, spec in specs.items()}

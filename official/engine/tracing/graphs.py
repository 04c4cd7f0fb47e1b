"""Graphs that are cheap to call, and that are traced once for all replicas."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf

from official.internals import graph_hooks, tf_hooks

T = TypeVar("T")


class Traced(Generic[T]):
    """A concrete function that takes nests of tensors, and trusts that they fit.

    A `tf.function` checks each tensor against its signature in Python, on every call. With many
    replicas, that is a millisecond or more in which no device has work.
    """

    def __init__(self, function: Any, captured: Sequence[tf.Tensor]) -> None:
        self._function = function
        self._captured = captured  # Mostly the handles of variables.
        self._options = quick_optimization()
        self.graph: tf.Graph = function.graph

    def __call__(self, *nests: Any) -> T:
        with tf_hooks.calling_with(self._options):
            return tf_hooks.call_unchecked(self._function, tf.nest.flatten(nests), self._captured)

    def for_replica(self, replica: int, strategy: tf.distribute.Strategy) -> "Traced[T]":
        """Returns the same graph, on a local replica's copies of the variables."""

        def own(tensor: tf.Tensor) -> tf.Tensor:
            mirrored = strategy.extended.value_container(tensor)
            if mirrored is tensor:  # It is no variable's handle, or all replicas share that one.
                return tensor
            return strategy.experimental_local_results(mirrored)[replica].handle

        return Traced(self._function, [own(tensor) for tensor in self._captured])

    def with_new_collectives(self) -> "Traced[T]":
        """TensorFlow holds a collective to its first shape, unless it gets a new instance key."""
        return Traced(self._function, self._function.captured_inputs)

    @functools.cached_property
    def suits_any_replica(self) -> bool:
        """False if it holds the id of a replica, as `tf.random.Generator` does, or a collective."""
        return not any(
            "replica_id_in_sync_group" in node.name or node.op.startswith("Collective")
            for node in graph_hooks.all_nodes(self.graph)
        )


class TracedOnce(Generic[T]):
    """A function that is traced at its first call, and that each replica runs on its own variables.

    `Strategy.run` would trace a model again for each replica.

    Args:
        function: From nests of tensors to a nest of tensors.
        strategy: That of the variables.
        inline: Makes it part of the caller's graph, so that each result can be used as soon as it
            is ready. Otherwise each replica's copy is optimized apart, and all of them in parallel.
    """

    def __init__(
        self, function: Callable[..., T], strategy: tf.distribute.Strategy, inline: bool
    ) -> None:
        self._function = function
        self._strategy = strategy
        self._inline = inline
        self._traced: Traced[T] | None = None

    def __call__(self, replica: int, *nests: Any) -> T:
        """Call it in a graph, with the local replica's device as the current one."""
        if self._traced is None or not self._traced.suits_any_replica:
            specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, nests)
            self._traced = trace(self._function, *specs, inline=self._inline)
        return self._traced.for_replica(replica, self._strategy)(*nests)


def trace(function: Callable[..., T], *specs: Any, inline: bool = True) -> Traced[T]:
    """Returns `function` as a graph, for tensors that fit `specs` and are nested as those are."""

    def flat(*tensors: tf.Tensor) -> T:
        results = function(*tf.nest.pack_sequence_as(specs, tensors))
        if not inline:
            tf_hooks.record_variable_shapes(tf.compat.v1.get_default_graph())
        return results

    flat.__name__ = function.__name__  # For profiles.
    attributes = None if inline else {"_noinline": True}
    graph_function = tf.function(flat, autograph=False, experimental_attributes=attributes)
    concrete = graph_function.get_concrete_function(*tf.nest.flatten(specs))
    return Traced(concrete, concrete.captured_inputs)


def quick_optimization() -> Any:
    """Leaves out the passes of Grappler that take long on a large graph, and gain nothing here."""
    grappler = {
        "memory_optimization": "NO_MEM_OPT",  # It needs sizes, and the number of examples varies.
        "disable_tfg_optimizer": True,  # It tidies control flow, which is already lowered by then.
    }
    if not tf.config.get_visible_devices("GPU"):
        # Only a GPU gets another memory layout, and needs a second round to tidy up after that.
        grappler |= {"layout_optimizer": "OFF", "meta_optimizer_iterations": "ONE"}
        # A CPU's step is no slower without these. A GPU's has not been measured, so it keeps them.
        idle = ("arithmetic_optimization", "function_optimization", "loop_optimization")
        grappler |= dict.fromkeys([*idle, "implementation_selector"], "OFF")
    return tf_hooks.call_options(**grappler)


def placed(device: str, nest: T) -> T:
    """Copies `nest` to `device`, in a graph. Else a `while_loop` over it spans both devices."""
    with tf.device(device):
        return tf.nest.map_structure(tf.identity, nest)

"""Random numbers that have no state of Keras's: those of our keyed layers, and of `tf.random`."""

import tensorflow as tf

from official.seeded_random import SeededRandom


class Draws(SeededRandom):
    """Seeds for one trace of a step.

    Args:
        state: int64 [2], the run's seed and a count. It is stored in checkpoints.
    """

    def __init__(self, state: tf.Variable) -> None:
        super().__init__(state.read_value())
        self._state = state

    def example_keys(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        """As `official.datasets.order.example_keys` gives a task."""
        return tf.random.stateless_uniform([batch_size, 2], self._key, 0, 2**32, tf.int64)

    def end_step(self, has_used_keys: bool) -> None:
        if self.count or has_used_keys:
            self._state.assign_add([0, 1])

    def current_key(self) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is self._graph:
            return self._key
        self._state.assign_add([0, 1])  # A loop or a function may run many times.
        return self._state.read_value()

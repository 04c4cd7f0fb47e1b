"""Random numbers that have no state of Keras's: those of our keyed layers, and of `tf.random`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from official.internals import tf_hooks


class Draws:
    """Seeds for one trace of a step.

    Args:
        state: int64 [2], the run's seed and a count. It is stored in checkpoints.
    """

    def __init__(self, state: tf.Variable) -> None:
        self._state = state
        self._graph = tf.compat.v1.get_default_graph()
        self._of_step = state.read_value()
        self._count = 0

    def example_keys(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        """As `official.datasets.order.example_keys` gives a task."""
        shape = [batch_size, 2]
        return tf.random.stateless_uniform(shape, self._of_step, 0, 2**32, tf.int64)

    def end_step(self, has_used_keys: bool) -> None:
        if self._count or has_used_keys:
            self._state.assign_add([0, 1])

    @contextlib.contextmanager
    def replacing_tf_random(self) -> Iterator[None]:
        """Its ops keep their state in kernels, so a resumed run would draw other numbers."""
        replacements: dict[str, Callable[..., tf.Tensor]] = {
            "random_uniform": self._uniform,
            "random_uniform_int": self._uniform_integers,
            "random_standard_normal": self._normal,
            "truncated_normal": self._truncated_normal,
            "random_shuffle": self._shuffle,
            "multinomial": self._multinomial,
        }
        with tf_hooks.replacing_random_ops(
            {name: functools.partial(_in_graphs, each) for name, each in replacements.items()}
        ):
            yield

    def _seed(self, seed: int = 0, seed2: int = 0, **_: Any) -> tf.Tensor:
        """`seed` says whether the op was given one, and `seed2` is that. Such ops draw alike."""
        self._count += 1
        stream = tf.constant([(seed2 + 1 if seed else -self._count) << 32, 0], tf.int64)
        if tf.compat.v1.get_default_graph() is self._graph:
            return self._of_step + stream
        self._state.assign_add([0, 1])  # A loop or a function may run many times.
        return self._state.read_value() + stream

    def _uniform(self, shape: Any, dtype: tf.DType, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self._seed(**seeds), dtype=dtype)

    def _uniform_integers(self, shape: Any, minval: Any, maxval: Any, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self._seed(**seeds), minval, maxval, minval.dtype)

    def _normal(self, shape: Any, dtype: tf.DType, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self._seed(**seeds), dtype=dtype)

    def _truncated_normal(self, shape: Any, dtype: tf.DType, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_truncated_normal(shape, self._seed(**seeds), dtype=dtype)

    def _shuffle(self, value: Any, **seeds: Any) -> tf.Tensor:
        ranks = tf.random.stateless_uniform(tf.shape(value)[:1], self._seed(**seeds))
        return tf.gather(value, tf.argsort(ranks))

    def _multinomial(
        self, logits: Any, count: Any, output_dtype: tf.DType = tf.int64, **seeds: Any
    ) -> tf.Tensor:
        return tf.random.stateless_categorical(logits, count, self._seed(**seeds), output_dtype)


def _in_graphs(
    replacement: Callable[..., Any], stock: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """First weights, and data on other threads, are drawn eagerly meanwhile."""
    return (replacement if tf.inside_function() else stock)(*given, **named)

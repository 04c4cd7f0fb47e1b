"""Gives the ops of `tf.random` seeds of ours, in a graph.

They keep their state in kernels, so their numbers go to whoever asks first, and no checkpoint holds
that state. Here each becomes its stateless twin.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from official.errors import UserError
from official.internals import tf_hooks

_OF_A_GENERATOR = ("RngReadAndSkip", "RngSkip", "StatefulStandardNormal", "StatefulUniform")


class SeededRandom:
    """For one trace of the current graph.

    Args:
        key: int64 [2], from which each op's seed follows.

    Attributes:
        count: How many ops have drawn.
    """

    def __init__(self, key: tf.Tensor) -> None:
        self.count = 0
        self._key = key
        self._graph = tf.compat.v1.get_default_graph()

    @contextlib.contextmanager
    def replacing_tf_random(self) -> Iterator[None]:
        replacements: dict[str, Callable[..., tf.Tensor]] = {
            "random_uniform": self._uniform,
            "random_uniform_int": self._uniform_integers,
            "random_standard_normal": self._normal,
            "truncated_normal": self._truncated_normal,
            "random_gamma": self._gamma,
            "random_shuffle": self._shuffle,
            "multinomial": self._multinomial,
        }
        with tf_hooks.replacing_random_ops(
            {name: functools.partial(_in_graphs, each) for name, each in replacements.items()}
        ):
            yield

    def current_key(self) -> tf.Tensor:
        """The key for the op that is being made."""
        if not tf_hooks.is_traced_into(self._graph):  # Each turn of a loop would draw alike.
            raise out_of_reach("tf.random")
        return self._key

    def _seed(self, seed: int = 0, seed2: int = 0, **_: Any) -> tf.Tensor:
        """`seed` says whether the op was given one, and `seed2` is that. Such ops draw alike."""
        self.count += 1
        stream = tf.constant([(seed2 + 1 if seed else -self.count) << 32, 0], tf.int64)
        return self.current_key() + stream

    def _uniform(self, shape: Any, dtype: tf.DType, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self._seed(**seeds), dtype=dtype)

    def _uniform_integers(self, shape: Any, minval: Any, maxval: Any, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_uniform(shape, self._seed(**seeds), minval, maxval, minval.dtype)

    def _normal(self, shape: Any, dtype: tf.DType, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_normal(shape, self._seed(**seeds), dtype=dtype)

    def _truncated_normal(self, shape: Any, dtype: tf.DType, **seeds: Any) -> tf.Tensor:
        return tf.random.stateless_truncated_normal(shape, self._seed(**seeds), dtype=dtype)

    def _gamma(self, shape: tf.Tensor, alpha: tf.Tensor, **seeds: Any) -> tf.Tensor:
        whole_shape = tf.concat([shape, tf.shape(alpha, shape.dtype)], axis=0)
        return tf.random.stateless_gamma(whole_shape, self._seed(**seeds), alpha, dtype=alpha.dtype)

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


def out_of_reach(who: str) -> UserError:
    return UserError(
        f"{who} draws inside a loop or a tf.function, so each layout would get other numbers.",
        advice="Draw outside, and pass the numbers in.",
    )


def keeps_its_own_state(node: Any) -> bool:
    """Whether a `NodeDef` draws from a state in its kernel. cuDNN's RNNs have one, and no use."""
    return "seed2" in node.attr and not node.op.startswith("Cudnn")


def refuse_other_draws(nodes: Iterable[Any], who: str) -> None:
    """For a task's graph, which was traced under `replacing_tf_random`."""
    for node in nodes:
        if keeps_its_own_state(node) or node.op.startswith(_OF_A_GENERATOR):
            raise UserError(
                f"{who} draws with the op {node.op}, so each layout would get other numbers.",
                advice="Use a stateless op, such as those of tf.random.stateless_*, with the "
                "example's key as its seed.",
            )

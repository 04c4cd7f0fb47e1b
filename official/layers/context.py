"""What a layer may know about the micro-batch that is passing through it in training."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Iterator

import keras
import tensorflow as tf

__all__ = ["Context", "current", "using"]


@dataclasses.dataclass
class Context:
    """Made by the training step for each forward pass."""

    keys: tf.Tensor  # [examples, 2]: see `official.datasets.order.example_keys`.
    group_size: int | None = None  # Examples that batch norm takes together; None is all here.
    max_examples: int | None = None  # The most that this micro-batch can hold.
    sync: bool = False  # Batch norm takes the whole global batch instead.
    # With `sync`: 0 if the rows only stand in for an empty local batch.
    weight: tf.Tensor | float = 1.0
    draws: int = 0  # Counts random draws, so that no two are alike.
    # For each moving average, by the id of its variable: that and its momentum, and what it gets.
    averages: dict[int, tuple[keras.Variable, float]] = dataclasses.field(default_factory=dict)
    totals: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)

    def add_to_average(
        self, variable: keras.Variable, momentum: float, value: tf.Tensor, weight: tf.Tensor
    ) -> None:
        """Moves `variable`, once a step, towards the weighted mean of all values given for it."""
        values = tf.concat([[1.0], tf.reshape(value, [math.prod(variable.shape)])], 0)
        total = tf.math.multiply_no_nan(values, weight)  # A value of no weight may be NaN.
        key = id(variable)
        self.averages[key] = (variable, momentum)
        self.totals[key] = self.totals[key] + total if key in self.totals else total


_current: contextvars.ContextVar[Context] = contextvars.ContextVar("context")


@contextlib.contextmanager
def using(context: Context) -> Iterator[Context]:
    """Makes `context` the current one. A loop of your own wraps its forward pass in this."""
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


def current() -> Context:
    """Returns the context of the forward pass that is being traced."""
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError(
            "This layer was called with training=True outside a training step. In a loop of your "
            "own, wrap the call in `official.layers.context.using(Context(keys))`."
        ) from None

"""What a layer may know about the micro-batch that is passing through it in training."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import keras
import tensorflow as tf


@dataclasses.dataclass
class Context:
    """Made by the training step for each forward pass."""

    keys: tf.Tensor  # [examples, 2]: see `official.datasets.order.example_keys`.
    group_size: int | None = None  # Examples that batch norm takes together; None is all here.
    max_examples: int | None = None  # The most that this micro-batch can hold.
    sync: bool = False  # Batch norm takes the whole global batch instead.
    draws: int = 0  # Counts random draws, so that no two are alike.
    averages: list[tuple[keras.Variable, float, tf.Tensor]] = dataclasses.field(
        default_factory=list
    )

    def add_to_average(self, variable: keras.Variable, momentum: float, total: tf.Tensor) -> None:
        """Moves `variable`, once a step, towards the global sum of `total` over the examples."""
        self.averages.append((variable, momentum, total))


_current: contextvars.ContextVar[Context] = contextvars.ContextVar("context")


@contextlib.contextmanager
def using(context: Context) -> Iterator[Context]:
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


def current() -> Context:
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError(
            "This layer was called with training=True outside a training step. In a loop of your "
            "own, wrap the call in `official.layers.context.using(Context(keys))`."
        ) from None

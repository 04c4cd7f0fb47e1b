"""Has the user's Adam or SGD take the ops of `official.engine.fused_updates`, where they apply."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from official import internals
from official.engine import fused_updates


@contextlib.contextmanager
def fusing() -> Iterator[None]:
    """Meanwhile, dense float32 gradients take those ops. Sparse ones have formulas of their own."""
    with (
        internals.replaced(keras.optimizers.Adam, update_step=_adam),
        internals.replaced(keras.optimizers.SGD, update_step=_sgd),
    ):
        yield


def _adam(
    stock: Callable[..., None], adam: Any, gradient: Any, variable: Any, learning_rate: Any
) -> None:
    are_numbers = all(type(each) is float for each in (adam.beta_1, adam.beta_2, adam.epsilon))
    if adam.amsgrad or not (are_numbers and _is_dense(gradient, variable)):
        return stock(adam, gradient, variable, learning_rate)
    rate, powers = tf.cast(learning_rate, tf.float32), fused_updates.beta_powers(adam)
    fused_updates.apply_adam(adam, gradient, variable, rate, powers)


def _sgd(
    stock: Callable[..., None], sgd: Any, gradient: Any, variable: Any, learning_rate: Any
) -> None:
    if not (type(sgd.momentum) is float and sgd.momentum and _is_dense(gradient, variable)):
        return stock(sgd, gradient, variable, learning_rate)
    fused_updates.apply_momentum(sgd, gradient, variable, tf.cast(learning_rate, tf.float32))


def _is_dense(gradient: Any, variable: Any) -> bool:
    is_plain = isinstance(gradient, tf.Tensor) and isinstance(variable, tf.Variable)
    return is_plain and gradient.dtype == variable.dtype == tf.float32

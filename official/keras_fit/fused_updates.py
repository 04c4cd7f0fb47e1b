"""Keras's Adam and SGD as one op a variable, which passes over it once and not ten times."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from official import internals
from official.internals import keras_hooks, tf_hooks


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
    step = tf.cast(adam.iterations + 1, tf.float32)
    first_moment, second_moment = keras_hooks.adam_slots(adam, variable)
    tf.raw_ops.ResourceApplyAdam(
        var=tf_hooks.used_handle(variable),
        m=tf_hooks.used_handle(first_moment),
        v=tf_hooks.used_handle(second_moment),
        beta1_power=adam.beta_1**step,
        beta2_power=adam.beta_2**step,
        lr=tf.cast(learning_rate, tf.float32),
        beta1=adam.beta_1,
        beta2=adam.beta_2,
        epsilon=adam.epsilon,
        grad=gradient,
    )


def _sgd(
    stock: Callable[..., None], sgd: Any, gradient: Any, variable: Any, learning_rate: Any
) -> None:
    if not (type(sgd.momentum) is float and sgd.momentum and _is_dense(gradient, variable)):
        return stock(sgd, gradient, variable, learning_rate)
    tf.raw_ops.ResourceApplyKerasMomentum(
        var=tf_hooks.used_handle(variable),
        accum=tf_hooks.used_handle(keras_hooks.momentum_slot(sgd, variable)),
        lr=tf.cast(learning_rate, tf.float32),
        grad=gradient,
        momentum=sgd.momentum,
        use_nesterov=sgd.nesterov,
    )


def _is_dense(gradient: Any, variable: Any) -> bool:
    is_plain = isinstance(gradient, tf.Tensor) and isinstance(variable, tf.Variable)
    return is_plain and gradient.dtype == variable.dtype == tf.float32

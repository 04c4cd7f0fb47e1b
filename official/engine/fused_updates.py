"""Keras's Adam and momentum as one op a variable, which passes over it once and not ten times."""

import keras
import tensorflow as tf

from official.internals import keras_hooks
from official.internals.tf_hooks import used_handle


def beta_powers(adam: keras.optimizers.Adam) -> tuple[tf.Tensor, tf.Tensor]:
    """Those of the coming step, which are the same for all variables."""
    step = tf.cast(adam.iterations + 1, tf.float32)
    return adam.beta_1**step, adam.beta_2**step


def apply_adam(
    adam: keras.optimizers.Adam,
    gradient: tf.Tensor,
    variable: tf.Variable,
    rate: tf.Tensor,
    powers: tuple[tf.Tensor, tf.Tensor],
) -> None:
    first_moment, second_moment = keras_hooks.adam_slots(adam, variable)
    tf.raw_ops.ResourceApplyAdam(
        var=used_handle(variable),
        m=used_handle(first_moment),
        v=used_handle(second_moment),
        beta1_power=powers[0],
        beta2_power=powers[1],
        lr=rate,
        beta1=adam.beta_1,
        beta2=adam.beta_2,
        epsilon=adam.epsilon,
        grad=gradient,
    )


def apply_momentum(
    sgd: keras.optimizers.SGD, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor
) -> None:
    tf.raw_ops.ResourceApplyKerasMomentum(
        var=used_handle(variable),
        accum=used_handle(keras_hooks.momentum_slot(sgd, variable)),
        lr=rate,
        grad=gradient,
        momentum=sgd.momentum,
        use_nesterov=sgd.nesterov,
    )

"""Muon (Jordan et al. 2024) for convolutions. Keras's own takes only matrices.

It steps along the momentum with all singular values set to about 1. Directions that gradients
seldom take then learn as fast as the common ones.
"""

import keras
import tensorflow as tf

from official.internals import keras_hooks

# SGD's momentum of 0.9 applies a penalty ten times over. A kernel's decoupled decay is as strong.
DECAY_FACTOR = 10

_MOMENTUM = 0.7
_STEP = 0.15  # At a rate of 1. With it, one rate suits both Muon and the other variables' SGD.
_NEWTON_SCHULZ_STEPS = 3
_QUINTIC = (3.4445, -4.775, 2.0315)  # It raises small singular values quickly, if inexactly.


def updates(variable: keras.Variable | tf.Variable) -> bool:
    """Whether it is a convolution's kernel: [height, width, channels, filters]."""
    return len(variable.shape) == 4


def apply(
    sgd: keras.optimizers.SGD, gradient: tf.Tensor, kernel: tf.Variable, rate: tf.Tensor
) -> None:
    """Takes a step, with Nesterov's momentum in the slot that `sgd` has for the kernel."""
    slot = keras_hooks.momentum_slot(sgd, kernel)
    momentum = _MOMENTUM * slot + gradient
    slot.assign(momentum)
    matrix = tf.reshape(gradient + _MOMENTUM * momentum, [-1, kernel.shape[-1]])
    direction = tf.reshape(orthogonalized(matrix), kernel.shape)
    kernel.assign_sub(rate * _STEP * direction)


def orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """Keeps the singular vectors of a matrix, and moves its singular values towards 1."""
    # In float64, so that hosts that add in different orders still agree.
    norm = tf.sqrt(2 * tf.nn.l2_loss(tf.cast(matrix, tf.float64)))
    x = matrix / (tf.cast(norm, tf.float32) + 1e-7)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_a=True)
        x = linear * x + x @ (cubic * gram + quintic * (gram @ gram))
    return x

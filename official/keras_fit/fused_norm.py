"""Keras's batch norm as one op. Its own takes a dozen, each a pass over the feature maps."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from official import internals
from official.layers import device_side

_Norm = keras.layers.BatchNormalization


def fusing() -> contextlib.AbstractContextManager[None]:
    """Meanwhile, layers that are traced in training take the op."""
    return internals.replaced(_Norm, call=_call)


def _call(
    stock: Callable[..., tf.Tensor],
    layer: Any,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: Any = None,
) -> tf.Tensor:
    is_plain = type(layer) is _Norm and not getattr(layer, "renorm", False) and mask is None
    if not (is_plain and training and layer.trainable and _suits_the_op(layer, inputs)):
        return stock(layer, inputs, training=training, mask=mask)

    rank, channels = inputs.shape.rank, inputs.shape[-1]
    images = inputs if rank == 4 else tf.reshape(inputs, [-1, 1, 1, channels])
    outputs, mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=images,
        scale=layer.gamma.value if layer.scale else tf.ones([channels]),
        offset=layer.beta.value if layer.center else tf.zeros([channels]),
        mean=tf.zeros([0]),
        variance=tf.zeros([0]),
        epsilon=layer.epsilon,
    )
    sizes = (device_side.size(inputs, axis, tf.float32) for axis in range(rank - 1))
    count = functools.reduce(tf.multiply, sizes)
    variance = unbiased_variance * ((count - 1) / count)  # Keras averages the biased one.
    for average, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        average.assign(average * layer.momentum + value * (1 - layer.momentum))
    return outputs if rank == 4 else tf.reshape(outputs, tf.shape(inputs))


def _suits_the_op(layer: Any, inputs: tf.Tensor) -> bool:
    """A single row might have one value for each channel, and so no unbiased variance."""
    return (
        tf.is_symbolic_tensor(inputs)
        and layer.axis in (-1, inputs.shape.rank - 1)
        and layer.variable_dtype == "float32"
        and inputs.dtype == layer.compute_dtype
        and inputs.shape[0] not in (0, 1)
    )

"""Gradients of sums and means that do not make a GPU wait for the host.

Unless the whole shape is known at tracing, which the number of examples never is, TensorFlow's own
gradients compute shapes on the GPU. Each shape is copied back, after all queued work is done.
These give the same values, from the axes that are known at tracing.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from official.internals import tf_hooks
from official.layers import device_side


def lean_gradients() -> contextlib.AbstractContextManager[None]:
    """Gradients that are taken in this context use these."""
    return tf_hooks.replacing_gradients({"Sum": _sum_gradient, "Mean": _mean_gradient})


def _sum_gradient(stock: Callable[..., Any], op: Any, gradient: tf.Tensor) -> Any:
    axes = _known_axes(op)
    if axes is None:
        return stock(op, gradient)
    return _spread(gradient, op, axes), None


def _mean_gradient(stock: Callable[..., Any], op: Any, gradient: tf.Tensor) -> Any:
    axes = _known_axes(op)
    if axes is None:
        return stock(op, gradient)
    inputs = op.inputs[0]
    count = tf.ones([], tf.float64)
    for axis in axes:
        count *= device_side.size(inputs, axis, tf.float64)
    return _spread(gradient / tf.cast(count, gradient.dtype), op, axes), None


def _known_axes(op: Any) -> list[int] | None:
    rank = op.inputs[0].shape.rank
    axes = tf.get_static_value(op.inputs[1])
    if not rank or axes is None:
        return None
    return np.unique(axes % rank).tolist()


def _spread(gradient: tf.Tensor, op: Any, axes: list[int]) -> tf.Tensor:
    """Repeats the gradient of a reduction's result along the reduced axes."""
    inputs = op.inputs[0]
    if not op.get_attr("keep_dims"):
        for axis in axes:
            gradient = tf.expand_dims(gradient, axis)
    return tf.broadcast_to(gradient, tf.shape(inputs))

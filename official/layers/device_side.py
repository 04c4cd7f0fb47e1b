"""Turns sizes into tensors on a GPU, without a copy from the host.

Shapes are int32, which TensorFlow keeps in the host's memory. `tf.range(size)` or
`tf.cast(size, ...)` then needs a copy, and each copy waits for the GPU to finish its queue.
`tf.ones` takes its shape from the host, and fills on the GPU.
"""

import tensorflow as tf

__all__ = ["arange", "size"]


def arange(stop: int | tf.Tensor) -> tf.Tensor:
    """Returns int64 [0, 1, ..., stop - 1].

    Args:
        stop: A number, or an int32 scalar such as one of `tf.shape`'s.
    """
    return tf.cumsum(tf.ones([stop], tf.int64), exclusive=True)


def size(tensor: tf.Tensor, axis: int, dtype: tf.DType) -> tf.Tensor:
    """Returns the size of an axis, as a scalar.

    Args:
        tensor: Any.
        axis: One of its axes.
        dtype: That of the result.
    """
    if tensor.shape[axis] is not None:
        return tf.constant(tensor.shape[axis], dtype)
    return tf.reduce_sum(tf.ones([tf.shape(tensor)[axis]], dtype))

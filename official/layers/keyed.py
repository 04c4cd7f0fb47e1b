"""Random numbers that belong to an example, whatever batch, device or padding it comes with.

Each number is a hash of the example's key, the count of draws so far, and its own coordinates.
TensorFlow's stateless generators take one seed for a whole tensor, and would need a loop.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from official.layers import context, device_side

__all__ = ["Dropout", "bits", "integers", "uniform"]


def bits(shape: Sequence[int | tf.Tensor]) -> tf.Tensor:
    """Returns random uint32 words of shape [examples, *shape]. The high bits are the best.

    Args:
        shape: That of one example's numbers.
    """
    current = context.current()
    current.draws += 1
    sizes = [tf.cast(size, tf.int32) for size in shape]
    words = _hash(current.keys, tf.constant(current.draws, tf.uint32), sizes)
    return tf.ensure_shape(words, [current.keys.shape[0], *map(tf.get_static_value, sizes)])


def uniform(shape: Sequence[int | tf.Tensor] = (), low: float = 0, high: float = 1) -> tf.Tensor:
    """Returns floats in [low, high) of shape [examples, *shape].

    Args:
        shape: That of one example's numbers.
        low: The least value.
        high: The bound above.
    """
    fractions = tf.cast(tf.bitwise.right_shift(bits(shape), 8), tf.float32) / 2**24
    return low + fractions * (high - low)


def integers(shape: Sequence[int | tf.Tensor], count: int) -> tf.Tensor:
    """Returns whole numbers in [0, count) of shape [examples, *shape].

    Args:
        shape: That of one example's numbers.
        count: How many values there are to draw from.
    """
    return tf.cast(tf.cast(bits(shape), tf.int64) * count // 2**32, tf.int32)


@keras.saving.register_keras_serializable("official")
class Dropout(keras.layers.Layer):
    """Dropout whose mask depends on the example alone. The first axis must be the examples.

    Args:
        rate: The fraction of the values that is dropped in training.
    """

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = rate

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or self.rate == 0:
            return inputs
        keep = bits(keras.ops.shape(inputs)[1:]) >= round(self.rate * 2**32)
        return inputs * (tf.cast(keep, inputs.dtype) * (1 / (1 - self.rate)))

    def as_stock(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.Dropout(self.rate)(inputs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate}


# It has some 150 ops. Were it inlined, a transformer's dropouts would be a third of its graph.
@tf.function(autograph=False, reduce_retracing=True, experimental_attributes={"_noinline": True})
def _hash(keys: tf.Tensor, draw: tf.Tensor, sizes: list[tf.Tensor]) -> tf.Tensor:
    keys = tf.cast(keys, tf.uint32)
    first, second = keys[:, 0], keys[:, 1]  # `tf.unstack` has no GPU kernel for them.
    rows = _mix(_mix(first + draw) + second)
    if not sizes:
        return rows
    columns = _mix(_mix(_mix(second + draw) + first)[:, None] ^ _positions(sizes[-1]))
    for size in sizes[:-1]:
        rows = _mix(rows[..., None] ^ _positions(size))
        columns = columns[:, None]
    # Rows and columns are well mixed already, so the full-sized tensor needs only a light stir.
    words = (rows[..., None] + columns) * 0x7FEB352D
    return _xor_shift(words, 15) * 0x846CA68B


def _positions(size: tf.Tensor) -> tf.Tensor:
    return tf.cast(device_side.arange(size), tf.uint32) * 0x9E3779B9


def _xor_shift(words: tf.Tensor, places: int) -> tf.Tensor:
    return words ^ tf.bitwise.right_shift(words, places)


def _mix(words: tf.Tensor) -> tf.Tensor:
    """Chris Wellons's lowbias32, a bijection on 32-bit words."""
    words = _xor_shift(words, 16) * 0x7FEB352D
    words = _xor_shift(words, 15) * 0x846CA68B
    return _xor_shift(words, 16)

"""Sums that do not depend on the order of their terms: integers, and floats in fixed point."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

SCALE = 2.0**40  # Fixed point has this many steps from 0 to 1.
_LARGEST = 2.0**62


def split(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the whole parts of floats, and their fractions in fixed point, both as int64."""
    values = tf.cast(values, tf.float64)
    whole = tf.floor(values)
    return tf.cast(whole, tf.int64), tf.cast((values - whole) * SCALE, tf.int64)


def join(whole: tf.Tensor, fractions: tf.Tensor) -> tf.Tensor:
    return tf.cast(whole, tf.float64) + tf.cast(fractions, tf.float64) / SCALE


class Ledger:
    """Packs named figures into one int64 vector. Adding such vectors is exact in any order."""

    def __init__(self) -> None:
        self._integers: dict[str, Sequence[int]] = {}
        self._floats: dict[str, Sequence[int]] = {}

    def pack(self, figures: Mapping[str, tf.Tensor]) -> tf.Tensor:
        floats = {name: value for name, value in figures.items() if value.dtype.is_floating}
        integers = {name: value for name, value in figures.items() if name not in floats}
        self._floats = {name: tuple(value.shape) for name, value in floats.items()}
        self._integers = {name: tuple(value.shape) for name, value in integers.items()}
        values = tf.concat([_flat(value, tf.float64) for value in floats.values()], 0)
        # A value that does not fit is counted beside its place, and comes out as NaN.
        fits = tf.abs(values) < _LARGEST / 2**16
        parts = [*split(tf.where(fits, values, 0)), ~fits, *integers.values()]
        return tf.concat([_flat(part, tf.int64) for part in parts], 0)

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        count = sum(math.prod(shape) for shape in self._floats.values())
        whole, fractions, misfits, integers = np.split(vector, [count, 2 * count, 3 * count])
        floats = np.where(misfits, np.nan, whole + fractions / SCALE)
        return _unflatten(floats, self._floats) | _unflatten(integers, self._integers)


def gradient_fits(squared_norm: tf.Tensor, num_terms: int) -> tf.Tensor:
    """Whether `num_terms` gradients of this size can be added in fixed point. NaN cannot."""
    return squared_norm < (_LARGEST / SCALE / num_terms) ** 2


def _flat(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.reshape(tf.cast(value, dtype), [-1])


def _unflatten(vector: np.ndarray, shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    arrays, start = {}, 0
    for name, shape in shapes.items():
        arrays[name] = vector[start : (start := start + math.prod(shape))].reshape(shape)
    return arrays

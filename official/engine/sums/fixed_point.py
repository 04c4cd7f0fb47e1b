"""Sums that do not depend on the order of their terms.

Adding floats rounds, so (a + b) + c is not a + (b + c). Every layout groups the micro-batches in
another way, and each all-reduce has an order of its own. Adding integers is exact in any order. So
each micro-batch's result is rounded once to fixed point, a whole number of steps of 2**-40, and
only such integers are added. The total is then the same on one device and on a thousand.

Losses, metrics and moving averages always take this way. Gradients are too large for it: 64 bits
would double the bytes that are sent. `official.engine.sums.tree` fixes their order instead.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Tensors = list[tf.Tensor]

SCALE = 2.0**40  # Fixed point has this many steps from 0 to 1.
_MOST_TERMS = 2**16
_HIGH_UNIT = 2.0**46  # That many terms below it can be added.
_MOST_HIGH_UNITS = 2**29  # So floats fit up to 2**75.
_MISFIT = 2**46  # In place of the high part, it outweighs any sum of true ones.


class SumPacker:
    """Packs a nest of small tensors into one int64 vector. Such vectors add up exactly.

    The vector has the floats in fixed point, and then the integers. `unpack` goes by the nest that
    was packed last.
    """

    def __init__(self) -> None:
        self._specs: Any = None

    def pack(self, nest: Any) -> tf.Tensor:
        self._specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, nest)
        tensors = tf.nest.flatten(nest)
        floats = tf.concat([_flat(t, tf.float64) for t in tensors if t.dtype.is_floating], axis=0)
        integers = [_flat(t, tf.int64) for t in tensors if not t.dtype.is_floating]
        return tf.concat([to_fixed_point(floats), *integers], axis=0)

    def unpack(self, vector: tf.Tensor) -> Any:
        """Returns the nest, as float64 and int64 tensors. A float that did not fit is NaN."""
        specs = tf.nest.flatten(self._specs)
        float_sizes = [math.prod(spec.shape) for spec in specs if spec.dtype.is_floating]
        integer_sizes = [math.prod(spec.shape) for spec in specs if not spec.dtype.is_floating]
        fixed, *integers = _cut(vector, [3 * sum(float_sizes), *integer_sizes])
        floats = _cut(from_fixed_point(fixed), float_sizes)
        tensors = [
            tf.reshape((floats if spec.dtype.is_floating else integers).pop(0), spec.shape)
            for spec in specs
        ]
        return tf.nest.pack_sequence_as(self._specs, tensors)


def to_fixed_point(floats: tf.Tensor) -> tf.Tensor:
    """From [n] to int64 [3n]: the whole parts, the fractions, and the multiples of 2**46."""
    floats = tf.cast(floats, tf.float64)
    fits = tf.abs(floats) < _HIGH_UNIT * _MOST_HIGH_UNITS
    floats = tf.where(fits, floats, 0)
    high = tf.cast(floats / _HIGH_UNIT, tf.int64)
    whole, fractions = split(floats - tf.cast(high, tf.float64) * _HIGH_UNIT)
    return tf.concat([whole, fractions, high + tf.cast(~fits, tf.int64) * _MISFIT], axis=0)


def from_fixed_point(vector: tf.Tensor) -> tf.Tensor:
    """From a sum of those vectors to float64 [n], with NaN where any term did not fit."""
    sections = tf.reshape(vector, [3, -1])
    whole, fractions, high = sections[0], sections[1], sections[2]
    totals = tf.cast(high, tf.float64) * _HIGH_UNIT + join(whole, fractions)
    fits = high < _MOST_HIGH_UNITS * _MOST_TERMS
    return tf.where(fits, totals, tf.constant(np.nan, tf.float64))


def total_over_replicas(parts: Mapping[str, tf.Tensor], num_replicas: int) -> dict[str, tf.Tensor]:
    """Adds up tensors of [examples, ...] over the whole global batch, to a float32 scalar each."""
    if not parts:
        return {}
    per_example = [
        tf.reduce_sum(tf.cast(part, tf.float64), axis=tf.range(1, tf.rank(part)))
        for part in parts.values()
    ]
    fixed = tf.stack(split(tf.stack(per_example)))  # [whole or fraction, parts, examples]
    sums = all_reduce(tf.reduce_sum(fixed, axis=2), num_replicas)
    totals = tf.cast(join(whole=sums[0], fractions=sums[1]), tf.float32)
    return dict(zip(parts, tf.unstack(totals), strict=True))


def all_reduce(tensor: tf.Tensor, num_replicas: int) -> tf.Tensor:
    if num_replicas == 1:
        return tensor
    return tf.distribute.get_replica_context().all_reduce("SUM", tensor)


def all_reduce_together(vectors: Tensors, num_replicas: int) -> Tensors:
    """Sums vectors of one type in one message."""
    if num_replicas == 1:
        return vectors
    message = all_reduce(tf.concat(vectors, axis=0), num_replicas)
    return _cut(message, [vector.shape[0] for vector in vectors])


def split(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the whole parts of floats, and their fractions in fixed point, both as int64."""
    values = tf.cast(values, tf.float64)
    whole = tf.floor(values)
    return tf.cast(whole, tf.int64), tf.cast((values - whole) * SCALE, tf.int64)


def join(whole: tf.Tensor, fractions: tf.Tensor) -> tf.Tensor:
    return tf.cast(whole, tf.float64) + tf.cast(fractions, tf.float64) / SCALE


def _cut(vector: tf.Tensor, sizes: Sequence[int]) -> Tensors:
    """As `tf.split`, which like `tf.unstack` has no GPU kernel for int64."""
    bounds = itertools.accumulate(sizes, initial=0)
    return [vector[start:stop] for start, stop in itertools.pairwise(bounds)]


def _flat(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.reshape(tf.cast(tensor, dtype), [-1])

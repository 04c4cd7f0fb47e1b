"""Sums that do not depend on the order of their terms.

Adding floats rounds, so (a + b) + c is not a + (b + c). Every layout groups the micro-batches in
another way, and each all-reduce has an order of its own. Adding integers is exact in any order. So
each micro-batch's result is rounded once to fixed point, a whole number of steps of 2**-40, and
only such integers are added. The total is then the same on one device and on a thousand.

Losses and metrics always take this way, in a `Ledger`. Gradients take it under --deterministic
only, because 64 bits double the bytes that are sent.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets.order import Plan
from official.training.settings import Settings

Tensors = list[tf.Tensor]

SCALE = 2.0**40  # Fixed point has this many steps from 0 to 1.
# A gradient that is too large for that is summed again in these units, one after the other.
LARGER_UNITS = (2.0**20, 2.0**40)
_LARGEST = 2.0**62  # A total stays well inside int64.
_MOST_LEDGER_TERMS = 2**16
_HIGH_UNIT = 2.0**46  # That many terms below it can be added.
_MOST_HIGH_UNITS = 2**29  # So a ledger takes floats up to 2**75.
_MISFIT = 2**46  # In place of the high part, it outweighs any sum of true ones.


@dataclasses.dataclass(frozen=True)
class FixedPointSumming:
    """Adds the gradients of `num_terms` micro-batches as int64, which is exact in any order."""

    num_terms: int
    dtype = tf.int64
    sent_dtype = tf.int64

    def encode(
        self, gradients: Tensors, loss_scale: tf.Tensor, unit: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """Returns one micro-batch's terms, and whether they are NaN or too large to be added."""
        divisor = loss_scale * unit
        squared_norm = _squared_norm(gradients) / divisor**2
        overflows = ~gradient_fits(squared_norm, self.num_terms)
        factor = SCALE / divisor
        terms = [tf.cast(gradient * factor, tf.int64) for gradient in gradients]
        return terms, overflows

    def is_finite(self, totals: Tensors) -> tf.Tensor:
        return tf.constant(True)  # `encode` has checked each term.

    def decode(self, totals: Tensors, loss_scale: tf.Tensor, unit: tf.Tensor) -> Tensors:
        factor = unit / SCALE
        return [tf.cast(total, tf.float32) * factor for total in totals]


@dataclasses.dataclass(frozen=True)
class FloatSumming:
    """Adds gradients as floats. With three or more terms, the rounding depends on the layout."""

    sent_dtype: tf.DType
    scales_loss: bool
    deterministic: bool
    dtype = tf.float32

    def encode(
        self, gradients: Tensors, loss_scale: tf.Tensor, unit: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        return gradients, tf.constant(False)

    def is_finite(self, totals: Tensors) -> tf.Tensor:
        return tf.math.is_finite(_squared_norm(totals))

    def decode(self, totals: Tensors, loss_scale: tf.Tensor, unit: tf.Tensor) -> Tensors:
        if self.deterministic:
            # -0 + 0 is 0, which has other bits than -0. A layout with an idle replica adds such a
            # zero, so all layouts must. It is computed, since TensorFlow would drop a constant.
            zero = loss_scale - loss_scale
            totals = [total + zero for total in totals]
        if self.scales_loss:
            totals = [total * (1 / loss_scale) for total in totals]
        return totals


def choose(settings: Settings, plan: Plan) -> FixedPointSumming | FloatSumming:
    """Fixed point if the bits must not depend on the layout, and floats would make them."""
    # With at most two micro-batches floats are exact enough, because a + b is b + a.
    if settings.deterministic and plan.num_micro_batches > 2:
        return FixedPointSumming(plan.num_micro_batches)
    return FloatSumming(
        sent_dtype=tf.float16 if settings.fp16_compression else tf.float32,
        scales_loss=settings.dtype == "fp16",
        deterministic=settings.deterministic,
    )


class Ledger:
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
        fixed_point, *integers = _cut(vector, [3 * sum(float_sizes), *integer_sizes])
        floats = _cut(from_fixed_point(fixed_point), float_sizes)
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
    fits = high < _MOST_HIGH_UNITS * _MOST_LEDGER_TERMS
    return tf.where(fits, totals, tf.constant(np.nan, tf.float64))


def total_over_replicas(parts: Mapping[str, tf.Tensor], num_replicas: int) -> dict[str, tf.Tensor]:
    """Adds up tensors of [examples, ...] over the whole global batch, to a float32 scalar each."""
    if not parts:
        return {}
    per_example = [
        tf.reduce_sum(tf.cast(part, tf.float64), axis=tf.range(1, tf.rank(part)))
        for part in parts.values()
    ]
    fixed_point = tf.stack(split(tf.stack(per_example)))  # [whole or fraction, parts, examples]
    sums = all_reduce(tf.reduce_sum(fixed_point, axis=2), num_replicas)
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


def gradient_fits(squared_norm: tf.Tensor, num_terms: int) -> tf.Tensor:
    """Whether `num_terms` gradients of this size can be added in fixed point. NaN cannot."""
    return squared_norm < (_LARGEST / SCALE / num_terms) ** 2


def _squared_norm(tensors: Tensors) -> tf.Tensor:
    return 2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in tensors])


def _cut(vector: tf.Tensor, sizes: Sequence[int]) -> Tensors:
    """As `tf.split`, which like `tf.unstack` has no GPU kernel for int64."""
    bounds = itertools.accumulate(sizes, initial=0)
    return [vector[start:stop] for start, stop in itertools.pairwise(bounds)]


def _flat(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.reshape(tf.cast(tensor, dtype), [-1])

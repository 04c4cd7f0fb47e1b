"""Moving averages, such as batch norm's, which move once a step by the global batch's mean."""

import functools
import math

import keras
import numpy as np
import tensorflow as tf

from official.engine.sums import fixed_point
from official.engine.sums.buffers import with_shape
from official.layers.context import Context

_WARM_UP = 10


def rate_at(step: tf.Tensor, momentum: float) -> tf.Tensor:
    """How far a moving average goes towards its newest value. The first `step` is 1.

    Early on, the average spans only the last tenth of the steps so far. At a fixed momentum, a
    short run would end with averages that still hold their initial values and its first steps.
    """
    if momentum == 1:  # It is meant to stand still.
        return tf.zeros([])
    return tf.maximum(1 - momentum, _WARM_UP / (_WARM_UP + tf.cast(step, tf.float32) - 1))


class MovingAverages:
    """Those that the layers of a model feed through `Context.add_to_average`.

    Their sums are one vector, so that a model with hundreds of them needs few kernels. It has a
    stretch for each variable: the weight of the forward passes, then their weighted values.
    """

    def __init__(self) -> None:
        self._variables_and_momenta: list[tuple[keras.Variable, float]] = []

    @property
    def sizes(self) -> list[int]:
        return [math.prod(variable.shape) for variable, _ in self._variables_and_momenta]

    def pack(self, context: Context) -> tf.Tensor:
        """Returns what a forward pass adds to the sums, in fixed point."""
        self._variables_and_momenta = list(context.averages.values())
        if not context.totals:
            return tf.zeros([0], tf.int64)
        return fixed_point.to_fixed_point(tf.concat(list(context.totals.values()), axis=0))

    def update(self, packed: tf.Tensor, step: tf.Tensor) -> None:
        """Takes the sum of those vectors over the global batch. The first `step` is 1."""
        if not self._variables_and_momenta:
            return
        totals = fixed_point.from_fixed_point(packed)
        sizes = np.array(self.sizes)
        starts = np.cumsum(sizes + 1) - (sizes + 1)
        value_indices = np.delete(np.arange(np.sum(sizes + 1)), starts)
        weight_indices = np.repeat(starts, sizes)  # That of each value's variable.
        flat_means = tf.gather(totals, value_indices) / tf.gather(totals, weight_indices)
        means = tf.split(tf.cast(flat_means, tf.float32), self.sizes)
        rate_for = functools.cache(functools.partial(rate_at, step))
        for (variable, momentum), mean in zip(self._variables_and_momenta, means, strict=True):
            average, target = variable.value, with_shape(mean, variable.shape)
            if momentum:
                average.assign_sub((average - target) * rate_for(momentum))
            else:  # A stock layer has done its own arithmetic, and may be counting.
                target = target if average.dtype.is_floating else tf.round(target)
                average.assign(tf.cast(target, average.dtype))

"""Moving averages, such as batch norm's, which move once a step by the global batch's mean."""

import math

import keras
import numpy as np
import tensorflow as tf

from official.engine.sums import fixed_point
from official.engine.sums.buffers import with_shape
from official.layers.context import Context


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

    def update(self, packed: tf.Tensor) -> None:
        """Takes the sum of those vectors over the global batch."""
        if not self._variables_and_momenta:
            return
        totals = fixed_point.from_fixed_point(packed)
        sizes = np.array(self.sizes)
        starts = np.cumsum(sizes + 1) - (sizes + 1)
        value_indices = np.delete(np.arange(np.sum(sizes + 1)), starts)
        weight_indices = np.repeat(starts, sizes)  # That of each value's variable.
        flat_means = tf.gather(totals, value_indices) / tf.gather(totals, weight_indices)
        means = tf.split(tf.cast(flat_means, tf.float32), self.sizes)
        for (variable, momentum), mean in zip(self._variables_and_momenta, means, strict=True):
            _move(variable.value, with_shape(mean, variable.shape), momentum)


def _move(variable: tf.Variable, target: tf.Tensor, momentum: float) -> None:
    if momentum:
        variable.assign_sub((variable - target) * (1 - momentum))
    else:  # A stock layer has done its own arithmetic, and may be counting.
        target = target if variable.dtype.is_floating else tf.round(target)
        variable.assign(tf.cast(target, variable.dtype))

"""Moving averages, such as batch norm's, which move once a step by the global batch's mean."""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from official.layers.context import Context


class MovingAverages:
    """Those that the layers of a model feed through `Context.add_to_average`."""

    def __init__(self) -> None:
        self._variables_and_momenta: list[tuple[keras.Variable, float]] = []

    def collect(self, context: Context) -> list[tf.Tensor]:
        """Returns a vector for each variable: a forward pass's weight, then its weighted values."""
        self._variables_and_momenta = list(context.averages.values())
        return list(context.totals.values())

    @staticmethod
    def means(totals: Sequence[np.ndarray]) -> np.ndarray:
        """Turns the global sums of those vectors into one flat vector of means."""
        means = [total[1:] / total[0] for total in totals]
        return np.concatenate(means) if means else np.zeros(0)

    def update(self, means: tf.Tensor) -> None:
        start = 0
        for variable, momentum in self._variables_and_momenta:
            stop = start + math.prod(variable.shape)
            mean = tf.reshape(means[start:stop], variable.shape)
            variable.value.assign_sub((variable.value - mean) * (1 - momentum))
            start = stop

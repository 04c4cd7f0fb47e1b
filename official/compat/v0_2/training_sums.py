"""`official.training.sums` is now part of `official.training.summing`."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from official.training import summing
from official.training.summing import SCALE, join, split

__all__ = ["SCALE", "Ledger", "gradient_fits", "join", "split"]


def gradient_fits(squared_norm: tf.Tensor, num_terms: int) -> tf.Tensor:
    """Whether `num_terms` gradients of this size can be added in fixed point. NaN cannot."""
    return squared_norm < (2.0**62 / SCALE / num_terms) ** 2


class Ledger(summing.Ledger):
    def pack(self, figures: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return super().pack(dict(figures))

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return tf.nest.map_structure(np.asarray, super().unpack(tf.constant(vector)))

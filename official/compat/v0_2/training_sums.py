"""`official.training.sums` is now part of `official.training.summing`."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from official.training import summing
from official.training.summing import SCALE, gradient_fits, join, split

__all__ = ["SCALE", "Ledger", "gradient_fits", "join", "split"]


class Ledger(summing.Ledger):
    def pack(self, figures: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return super().pack(dict(figures))

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return tf.nest.map_structure(np.asarray, super().unpack(tf.constant(vector)))

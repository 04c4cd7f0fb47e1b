"""What has left `official.detr.model` for `official.detr.grids`."""

import tensorflow as tf

from official.detr import grids

__all__ = ["cells", "inside", "pick"]

cells = grids.unpadded_sizes
inside = grids.valid_cells


def pick(features: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return grids.gather_cells(grid=features, indices=places)

"""Runs the network over an image of any size in overlapping tiles, with bounded memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from . import model


@dataclasses.dataclass(frozen=True)
class Tiler:
    """`logits_of` takes one [height, width, channels] window of any size."""

    logits_of: Callable[[tf.Tensor], tf.Tensor]
    depth: int
    tile_size: int

    def map(self, fn: Callable[[tf.Tensor, tf.Tensor], Any], image: tf.Tensor, spec: Any) -> Any:
        """Stacks `fn(logits, corner)` over the tiles, row by row. `spec` describes its result."""
        sides, reach = tf.shape(image)[:2], model.reach(self.depth)
        tile, grid = self._cut(sides)

        def on_tile(index: tf.Tensor) -> Any:
            corner = tf.stack([index // grid[1], index % grid[1]]) * tile
            start, stop = tf.maximum(corner - reach, 0), corner + tile + reach
            logits = self.logits_of(window(image, start, stop - start))
            return fn(window(logits, corner - start, tile), corner)

        indices = tf.range(tf.reduce_prod(grid))
        return tf.map_fn(on_tile, indices, parallel_iterations=1, fn_output_signature=spec)

    def labels(self, image: tf.Tensor) -> tf.Tensor:
        """The likeliest class of each pixel, as uint8."""
        sides = tf.shape(image)[:2]
        tile, grid = self._cut(sides)

        def label(logits: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            labels = tf.cast(tf.argmax(logits, -1, tf.int32), tf.uint8)
            return tf.pad(labels, tf.stack([[0, 0], tile - tf.shape(labels)], 1))

        tiles = self.map(label, image, tf.TensorSpec([None, None], tf.uint8))
        rows = tf.transpose(tf.reshape(tiles, tf.concat([grid, tile], 0)), [0, 2, 1, 3])
        return window(tf.reshape(rows, grid * tile), [0, 0], sides)

    def _cut(self, sides: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The sides of a tile, on the grid of the poolings, and how many there are each way."""
        cell = 2**self.depth
        tile = tf.minimum(sides, -(-self.tile_size // cell) * cell)
        return tile, -(-sides // tile)


def window(array: tf.Tensor, corner: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
    """A part of [height, width, ...], cut short where it passes the edge."""
    return array[corner[0] : corner[0] + sides[0], corner[1] : corner[1] + sides[1]]

"""Runs the network over an image of any size in tiles, with bounded memory.

Each tile is computed with a margin of `model.reach` pixels around it, which is then cut off. So
its logits are those that the whole image would give. Corners are (y, x), and sides are
(height, width).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from official.arithmetic import ceil_div, round_up

from . import model, resizing


class _Grid(NamedTuple):
    """How an image is cut. The tiles of the last row and column may be smaller than the others."""

    tile_sides: tf.Tensor
    rows: tf.Tensor
    columns: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Tiler:
    """Applies a U-Net to one image, a tile at a time.

    Args:
        logits_of: Turns [height, width, channels] of any size into [height, width, classes].
        depth: The U-Net's depth, which decides the margin.
        tile_size: A tile's side without the margin. It is rounded up to a multiple of 2**depth.
        margin: The network's reach, if it is not the plain one's.
        image_size: If set, the network sees the whole image at once, with this shorter side. Only
            its enlarged logits are tiled.
    """

    logits_of: Callable[[tf.Tensor], tf.Tensor]
    depth: int
    tile_size: int
    margin: int | None = None
    image_size: int | None = None

    def map(self, fn: Callable[[tf.Tensor, tf.Tensor], Any], image: tf.Tensor, spec: Any) -> Any:
        """Calls a function on the logits of each tile.

        Args:
            fn: Takes a tile's logits [height, width, classes], and its top left corner in the
                image. It returns a tensor or a structure of tensors.
            image: [height, width, channels].
            spec: Describes what `fn` returns, as `fn_output_signature` does for `tf.map_fn`.

        Returns:
            The results of `fn`, stacked along a new first axis, row after row.
        """
        grid = self._grid(image)
        if self.image_size:
            small_logits = self.logits_of(resizing.resize_image(image, self.image_size))
            logits_in = functools.partial(resizing.resize_window, small_logits, tf.shape(image)[:2])
        else:
            logits_in = functools.partial(self._logits_in_window, image)

        def on_tile(index: tf.Tensor) -> Any:
            row = index // grid.columns
            column = index % grid.columns
            corner = tf.stack([row, column]) * grid.tile_sides
            return fn(logits_in(corner, grid.tile_sides), corner)

        indices = tf.range(grid.rows * grid.columns)
        return tf.map_fn(on_tile, indices, parallel_iterations=1, fn_output_signature=spec)

    def labels(self, image: tf.Tensor) -> tf.Tensor:
        """Segments an image.

        Args:
            image: [height, width, channels].

        Returns:
            The likeliest class of each pixel, as uint8 [height, width].
        """
        grid = self._grid(image)
        tile_height, tile_width = tf.unstack(grid.tile_sides)

        def label_tile(logits: tf.Tensor, corner: tf.Tensor) -> tf.Tensor:
            labels = likeliest(logits)
            # Tiles can be stacked only if they have one size, so those at the edges are padded.
            missing_height, missing_width = tf.unstack(grid.tile_sides - tf.shape(labels))
            return tf.pad(labels, [[0, missing_height], [0, missing_width]])

        tiles = self.map(label_tile, image, spec=tf.TensorSpec([None, None], tf.uint8))
        tiles = tf.reshape(tiles, [grid.rows, grid.columns, tile_height, tile_width])
        tiles = tf.transpose(tiles, [0, 2, 1, 3])  # [rows, tile_height, columns, tile_width]
        padded = tf.reshape(tiles, [grid.rows * tile_height, grid.columns * tile_width])
        return window(padded, corner=[0, 0], sides=tf.shape(image)[:2])

    def _logits_in_window(self, image: tf.Tensor, corner: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
        margin = self.margin or model.reach(self.depth)
        context_start = tf.maximum(corner - margin, 0)
        context_stop = corner + sides + margin
        context = window(image, corner=context_start, sides=context_stop - context_start)
        return window(self.logits_of(context), corner=corner - context_start, sides=sides)

    def _grid(self, image: tf.Tensor) -> _Grid:
        image_sides = tf.shape(image)[:2]
        # Tiles start at multiples of 2**depth, so that they are pooled as the whole image would be.
        full_side = round_up(self.tile_size, multiple=2**self.depth)
        tile_sides = tf.minimum(image_sides, full_side)
        rows, columns = tf.unstack(ceil_div(image_sides, tile_sides), num=2)
        return _Grid(tile_sides, rows, columns)


def likeliest(logits: tf.Tensor) -> tf.Tensor:
    """From [..., classes] to labels, as uint8 [...]."""
    return tf.cast(tf.argmax(logits, axis=-1, output_type=tf.int32), tf.uint8)


def window(array: tf.Tensor, corner: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
    """Cuts a rectangle out of an image, a mask or logits.

    Args:
        array: [height, width, ...].
        corner: The rectangle's top left corner.
        sides: Its height and width.

    Returns:
        The rectangle, which is smaller than `sides` where it passes the array's edge.
    """
    top = corner[0]
    left = corner[1]
    return array[top : top + sides[0], left : left + sides[1]]

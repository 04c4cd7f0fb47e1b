"""Runs the network over an image of any size in tiles, with bounded memory.

Each tile is computed with a margin of `model.reach` pixels around it, which is then cut off. So
its logits are those that the whole image would give. Corners are (y, x), and sides are
(height, width).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from official.arithmetic import ceil_div, round_up

from . import model, resizing

# From a rectangle's top left corner and its sides, to something of that part of an image.
_OfWindow = Callable[[tf.Tensor, tf.Tensor], Any]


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

    def map(
        self,
        fn: Callable[[tf.Tensor, tf.Tensor], Any],
        image: tf.Tensor,
        spec: Any,
        block_size: int,
    ) -> Any:
        """Calls a function on the logits of each block of an image, put together from its tiles.

        Args:
            fn: Takes a block's logits [height, width, classes], and its top left corner in the
                image. It returns a tensor or a structure of tensors.
            image: [height, width, channels].
            spec: Describes what `fn` returns, as `fn_output_signature` does for `tf.map_fn`.
            block_size: A block's side. It is rounded up as a tile's is.

        Returns:
            The results of `fn`, stacked along a new first axis, row after row.
        """
        logits_in = self._logits_in(image)

        def on_block(corner: tf.Tensor, sides: tf.Tensor) -> Any:
            tiles = _Grid(corner, sides, self._aligned(self.tile_size))
            return fn(tiles.join(logits_in, tf.float32), corner)

        return self._over(image, block_size).map(on_block, spec)

    def labels(self, image: tf.Tensor) -> tf.Tensor:
        """Segments an image.

        Args:
            image: [height, width, channels].

        Returns:
            The likeliest class of each pixel, as uint8 [height, width].
        """
        logits_in = self._logits_in(image)

        def labels_in(corner: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
            return likeliest(logits_in(corner, sides))[..., None]

        return self._over(image, self.tile_size).join(labels_in, tf.uint8)[..., 0]

    def _logits_in(self, image: tf.Tensor) -> _OfWindow:
        if not self.image_size:
            return functools.partial(self._logits_in_window, image)
        small_logits = self.logits_of(resizing.resize_image(image, self.image_size))
        return functools.partial(resizing.resize_window, small_logits, tf.shape(image)[:2])

    def _logits_in_window(self, image: tf.Tensor, corner: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
        margin = self.margin or model.reach(self.depth)
        context_start = tf.maximum(corner - margin, 0)
        context_stop = corner + sides + margin
        context = window(image, corner=context_start, sides=context_stop - context_start)
        return window(self.logits_of(context), corner=corner - context_start, sides=sides)

    def _over(self, image: tf.Tensor, cell_size: int) -> "_Grid":
        return _Grid(tf.constant([0, 0]), tf.shape(image)[:2], self._aligned(cell_size))

    def _aligned(self, side: int) -> int:
        """Tiles start at multiples of 2**depth, so they are pooled as the whole image would be."""
        return round_up(side, multiple=2**self.depth)


class _Grid:
    """A rectangle of an image, cut into cells. Those of the last row and column may be smaller."""

    def __init__(self, corner: tf.Tensor, sides: tf.Tensor, cell_size: int) -> None:
        self._corner = corner
        self._sides = sides
        self._cell_sides = tf.minimum(sides, cell_size)
        self._rows, self._columns = tf.unstack(ceil_div(sides, self._cell_sides), num=2)

    def map(self, fn: _OfWindow, spec: Any) -> Any:
        """Stacks the results for all cells, row after row."""

        def on_cell(index: tf.Tensor) -> Any:
            offset = tf.stack([index // self._columns, index % self._columns]) * self._cell_sides
            return fn(self._corner + offset, tf.minimum(self._cell_sides, self._sides - offset))

        indices = tf.range(self._rows * self._columns)
        return tf.map_fn(on_cell, indices, parallel_iterations=1, fn_output_signature=spec)

    def join(self, values_in: _OfWindow, dtype: tf.DType) -> tf.Tensor:
        """Puts each cell's [height, width, channels] together into those of the rectangle."""
        height, width = tf.unstack(self._cell_sides, num=2)

        def padded_values_in(corner: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
            """Cells can be stacked only if they have one size."""
            missing_height, missing_width = tf.unstack(self._cell_sides - sides, num=2)
            paddings = [[0, missing_height], [0, missing_width], [0, 0]]
            return tf.pad(values_in(corner, sides), paddings)

        cells = self.map(padded_values_in, tf.TensorSpec([None, None, None], dtype))
        cells = tf.reshape(cells, [self._rows, self._columns, height, -1])
        cells = tf.transpose(cells, [0, 2, 1, 3])  # [rows, height, columns, width * channels]
        padded = tf.reshape(cells, [self._rows * height, self._columns * width, -1])
        return window(padded, corner=[0, 0], sides=self._sides)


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

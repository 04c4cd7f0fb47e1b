"""Pillow's resizing, bit for bit, in TensorFlow's ops.

Pretrained models were scored on images that Pillow resized, and `tf.image.resize` rounds
differently enough to move their probabilities by 1e-3. Being ops, this also goes into a SavedModel.

Resizing one axis is a product with a matrix of integer weights, which is zero but for a band along
its diagonal. The band is cut into small dense blocks, so that one batched product does the work.
Integer sums are exact, so the result is the same on every processor and with any threads.

The width is always resized first. Recent versions of Pillow start with the height if that shrinks
much more than the width, and then round some pixels the other way.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import tensorflow as tf

from official.datasets.windows import Window

__all__ = ["resize", "resize_window"]

Method = Literal["bilinear", "bicubic"]
_RADIUS = {"bilinear": 1, "bicubic": 2}  # Of each filter, in pixels.
_BITS = 22  # Of Pillow's fixed-point weights.
_BLOCK = 8  # New rows in a block. More would multiply more zeros, and fewer would copy more rows.


class _Band(NamedTuple):
    """How the new rows of one axis are made from the old ones."""

    first: tf.Tensor  # int32 []: the first old row that is needed.
    count: tf.Tensor  # int32 []: how many are needed, from that one on.
    rows: tf.Tensor  # int32 [blocks, taps]: the old rows of each block, counted from `first`.
    weights: tf.Tensor  # float64 [blocks, _BLOCK, taps]


def resize(images: tf.Tensor, size: tf.Tensor, method: Method) -> tf.Tensor:
    """Resizes uint8 [..., height, width, channels], with antialiasing.

    Args:
        images: One image, or a batch. float32 is resized too, and is not rounded.
        size: The new height and width.
        method: "bilinear" or "bicubic".
    """
    images = tf.convert_to_tensor(images)
    size = tf.cast(size, tf.int32)
    old_size = tf.shape(images)[-3:-1]
    return resize_window(lambda _: images, old_size, size, Window.whole(size), method)


def resize_window(
    crop: Callable[[Window], tf.Tensor],
    old_size: tf.Tensor,
    new_size: tf.Tensor,
    window: Window,
    method: Method,
) -> tf.Tensor:
    """Computes only a window of what `resize` returns, from only the pixels that it depends on.

    Args:
        crop: Returns a window of the old image, as uint8 [..., height, width, channels].
        old_size: int32 [2], the height and width of the whole image.
        new_size: int32 [2], the same after resizing.
        window: The part of the resized image to return.
        method: "bilinear" or "bicubic".
    """
    height, width = tf.unstack(window.size, num=2)
    down = _band(old_size[0], new_size[0], window.corner[0], height, method)
    across = _band(old_size[1], new_size[1], window.corner[1], width, method)
    corner = tf.stack([down.first, across.first])
    pixels = crop(Window(corner, size=tf.stack([down.count, across.count])))
    batch_shape = tf.shape(pixels)[:-3]
    channels = tf.shape(pixels)[-1]

    # The width comes first, and is rounded to bytes. Each transposition is that of a matrix,
    # which is quicker than one of three axes.
    matrix = _transposed(pixels, columns=across.count * channels)  # [old width, C, N, old height]
    matrix = _resize_rows(matrix, across, width)
    matrix = _transposed(matrix, columns=down.count)  # [old height, width, C, N]
    matrix = _resize_rows(matrix, down, height)
    matrix = tf.transpose(tf.reshape(matrix, [height * width * channels, -1]))  # [N, the rest]

    resized = tf.reshape(matrix, tf.concat([batch_shape, [height, width, channels]], axis=0))
    return tf.ensure_shape(resized, [*pixels.shape[:-3], None, None, pixels.shape[-1]])


def _transposed(values: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.reshape(values, [-1, columns]))


def _resize_rows(values: tf.Tensor, band: _Band, count: tf.Tensor) -> tf.Tensor:
    """From values that start with the axis of the old rows, to [count, the rest]."""
    old_rows = tf.reshape(values, [band.count, -1])
    taps = tf.gather(old_rows, band.rows)  # [blocks, taps, the rest]
    if values.dtype.is_floating:
        blocks = tf.matmul(tf.cast(band.weights, values.dtype), taps)  # [blocks, _BLOCK, the rest]
    else:
        weights = band.weights * 2**_BITS
        fixed_point = tf.cast(weights + tf.sign(weights) / 2, tf.int32)
        sums = tf.matmul(fixed_point, tf.cast(taps, tf.int32)) + 2 ** (_BITS - 1)
        blocks = tf.saturate_cast(tf.bitwise.right_shift(sums, _BITS), tf.uint8)
    return tf.reshape(blocks, [tf.shape(blocks)[0] * _BLOCK, -1])[:count]


def _band(
    old: tf.Tensor, new: tf.Tensor, start: tf.Tensor, count: tf.Tensor, method: Method
) -> _Band:
    """The weights of `count` new rows from `start` on, where `old` rows become `new` ones."""
    old = tf.cast(old, tf.float64)
    scale = old / tf.cast(new, tf.float64)
    stretch = tf.maximum(scale, 1)  # Shrinking widens the filter, which is the antialiasing.
    radius = stretch * _RADIUS[method]

    # The last row is repeated to fill its block.
    padded_count = (count + _BLOCK - 1) // _BLOCK * _BLOCK
    new_rows = start + tf.minimum(tf.range(padded_count), count - 1)
    centres = (tf.cast(new_rows, tf.float64) + 0.5) * scale
    centres = tf.reshape(centres, [-1, _BLOCK])
    starts = tf.maximum(tf.floor(centres[:, :1] - radius + 0.5), 0)  # [blocks, 1]
    stops = tf.minimum(tf.floor(centres[:, -1:] + radius + 0.5), old)
    rows = starts + tf.range(tf.reduce_max(stops - starts))  # [blocks, taps]

    distances = tf.abs(rows[:, None] - centres[..., None] + 0.5) / stretch
    weights = _filter(distances, method) * tf.cast(rows < stops, tf.float64)[:, None]

    first = starts[0, 0]
    stop = stops[-1, 0]
    return _Band(
        first=tf.cast(first, tf.int32),
        count=tf.cast(stop - first, tf.int32),
        rows=tf.cast(tf.minimum(rows, stop - 1) - first, tf.int32),
        weights=weights / tf.reduce_sum(weights, axis=-1, keepdims=True),
    )


def _filter(distances: tf.Tensor, method: Method) -> tf.Tensor:
    """The triangle, or Keys's cubic with a = -0.5. Both are zero from their radius on."""
    x = tf.minimum(distances, _RADIUS[method])
    if method == "bilinear":
        return 1 - x
    near = (1.5 * x - 2.5) * x * x + 1
    far = (((x - 5) * x + 8) * x - 4) * -0.5
    return tf.where(x < 1, near, far)

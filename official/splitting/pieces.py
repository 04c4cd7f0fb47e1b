"""The small computations that are put in between a graph's own ops, or in the place of one.

Each takes `shard` first: int32 [3], with the shard's first row, its number of rows, and that of
the batch. Keyword arguments are Python's values, and fixed when the graph is split.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from official.splitting import importing
from official.splitting.graph import Function, Tensor
from official.splitting.placements import Sharded

Snippet = functools.partial[Any]

_PHILOX = 1  # The algorithm of TensorFlow's stateless random ops.
_DRAWS_A_COUNT = 4


def instantiate(snippet: Snippet, inputs: Sequence[Tensor]) -> Function:
    """Returns new ops that compute `snippet(*inputs)`."""
    dtypes = tuple(tensor.dtype for tensor in inputs)
    return _traced(snippet.func, tuple(snippet.keywords.items()), dtypes).copy_on(inputs)


@functools.lru_cache(maxsize=1024)
def _traced(function: Callable[..., Any], options: Any, dtypes: Sequence[tf.DType]) -> Function:
    def call(*inputs: tf.Tensor) -> Any:
        return function(*inputs, **dict(options))

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    graph = tf.function(call, autograph=False).get_concrete_function(*specs).graph
    inputs = [Tensor(dtype, tf.TensorShape(None)) for dtype in dtypes]
    return importing.read(graph, inputs)


def fraction(shard: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The shard's part of the batch."""
    return tf.cast(tf.cast(shard[1], tf.float64) / tf.cast(shard[2], tf.float64), dtype)


# Shapes


def local_shape(shard: tf.Tensor, shape: tf.Tensor, *, axis: int) -> tf.Tensor:
    return _rescaled(shape, axis, shard[2], shard[1])


def _global_shape(shard: tf.Tensor, shape: tf.Tensor, axis: int) -> tf.Tensor:
    return _rescaled(shape, axis, shard[1], shard[2])


def _rescaled(shape: tf.Tensor, axis: int, old_rows: tf.Tensor, new_rows: tf.Tensor) -> tf.Tensor:
    """A size of -1 stays as it is. So does a scalar -1, which is a list's unknown shape."""
    sizes = tf.cast(shape, tf.int32)
    # This stays in int32 arithmetic, which needs no copy to or from a GPU.
    distance = tf.abs(tf.range(tf.size(sizes)) - axis)
    is_cut = tf.reshape(1 - tf.minimum(distance, 1), tf.shape(sizes))
    change = tf.maximum(sizes // old_rows * new_rows, -1) - sizes
    return tf.cast(sizes + is_cut * change, shape.dtype)


def shapes(
    shard: tf.Tensor, *pieces: tf.Tensor, axes: Sequence[int | None], dtype: tf.DType
) -> list[tf.Tensor]:
    """Those of the whole tensors, which are cut along these axes."""
    return [
        tf.shape(piece, dtype)
        if axis is None
        else _global_shape(shard, tf.shape(piece, dtype), axis)
        for piece, axis in zip(pieces, axes, strict=True)
    ]


def size(shard: tf.Tensor, piece: tf.Tensor, *, axis: int | None, dtype: tf.DType) -> tf.Tensor:
    return tf.reduce_prod(shapes(shard, piece, axes=[axis], dtype=dtype)[0])


def element_shape(shard: tf.Tensor, tensors: tf.Tensor, *, axis: int, dtype: tf.DType) -> tf.Tensor:
    local = tf.raw_ops.TensorListElementShape(input_handle=tensors, shape_type=dtype)
    return _global_shape(shard, local, axis)


# From one placement to another


def cut_out(shard: tf.Tensor, whole: tf.Tensor, *, cut: Sharded) -> tf.Tensor:
    by_row = _by_row(whole, cut, rows=shard[2])
    piece = by_row[:, shard[0] : shard[0] + shard[1]]
    return tf.reshape(piece, local_shape(shard, tf.shape(whole), axis=cut.axis))


def pad_with_zeros(shard: tf.Tensor, piece: tf.Tensor, *, cut: Sharded) -> tf.Tensor:
    """Turns a cut tensor into parts. So gathering is an all-reduce, as all strategies have."""
    first, rows, batch = tf.unstack(shard, 3)
    if not piece.dtype.is_floating:
        piece = tf.cast(piece, tf.int64)
    padded = tf.pad(_by_row(piece, cut, rows), [[0, 0], [first, batch - first - rows], [0, 0]])
    return tf.reshape(padded, _global_shape(shard, tf.shape(piece), cut.axis))


def _by_row(tensor: tf.Tensor, cut: Sharded, rows: tf.Tensor) -> tf.Tensor:
    """[all that comes before the rows, rows, all that comes after]"""
    shape = tf.shape(tensor)
    before = tf.reduce_prod(shape[: cut.axis]) * cut.blocks
    after = shape[cut.axis] // (rows * cut.blocks) * tf.reduce_prod(shape[cut.axis + 1 :])
    return tf.reshape(tensor, [before, rows, after])


def on_first_shard(shard: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
    """Turns a whole tensor into parts."""
    return tf.where(shard[0] == 0, whole, tf.zeros_like(whole))


# In the place of an op


def unchanged(shard: tf.Tensor, piece: tf.Tensor) -> tf.Tensor:
    return piece


def squeeze(shard: tf.Tensor, piece: tf.Tensor, *, axes: Sequence[int]) -> tf.Tensor:
    """The axes must be named, since a shard may have a single row."""
    return tf.squeeze(piece, axes) if axes else piece


def part_of_mean(shard: tf.Tensor, piece: tf.Tensor, axes: tf.Tensor, *, keeps: bool) -> tf.Tensor:
    return tf.reduce_mean(piece, axes, keeps) * fraction(shard, piece.dtype)


def checked_reshape(
    shard: tf.Tensor, piece: tf.Tensor, shape: tf.Tensor, *, before: Sharded, after: Sharded
) -> tf.Tensor:
    """For sizes that vary. It asserts that the rows end up where they did in the example batch."""
    reshaped = tf.reshape(piece, local_shape(shard, shape, axis=after.axis))
    old, new = tf.shape(piece), tf.shape(reshaped)
    blocks_before = tf.reduce_prod(old[: before.axis]) * before.blocks
    blocks_after = tf.reduce_prod(new[: after.axis]) * after.blocks
    fits = (blocks_before == blocks_after) & (new[after.axis] % (after.blocks * shard[1]) == 0)
    message = "A reshape mixes the examples of this batch, though it did not mix earlier ones."
    tf.raw_ops.Assert(condition=fits, data=[message])
    return reshaped


def draw(
    shard: tf.Tensor,
    shape: tf.Tensor,
    key: tf.Tensor,
    counter: tf.Tensor,
    algorithm: tf.Tensor,
    *,
    op_type: str,
    dtype: tf.DType,
) -> tf.Tensor:
    """Skips to the shard's rows, and so draws the numbers that one device would give them."""
    first, rows, _ = tf.unstack(shard, 3)
    local = local_shape(shard, tf.cast(shape, tf.int32), axis=0)
    count = tf.reduce_prod(local)
    each = count // rows  # The values of a row. Those of all earlier rows may exceed int32.
    counts = tf.cast(each, tf.int64) * tf.cast(first, tf.int64) // _DRAWS_A_COUNT
    unwanted = each % _DRAWS_A_COUNT * first % _DRAWS_A_COUNT
    low, high = tf.unstack(tf.cast(counter, tf.int64)[:2], 2)
    ahead = low + counts
    carry = tf.cast((low < 0) & (ahead >= 0), tf.int64)
    drawn = getattr(tf.raw_ops, op_type)(
        shape=[unwanted + count],
        key=key,
        counter=tf.cast(tf.stack([ahead, high + carry]), tf.uint64),
        alg=_PHILOX,
        dtype=dtype,
    )
    return tf.reshape(drawn[unwanted:], local)

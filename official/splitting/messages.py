"""Packs the parts that are all-reduced together into a few vectors, and unpacks their sums."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from official.splitting import pieces, shapes
from official.splitting.graph import Op, Shape, Tensor, new_node
from official.splitting.placements import PARTIAL

# Of a vector, unless one tensor is larger. The first travel while the next are computed.
_MOST_VALUES = 1 << 22


class Packed(NamedTuple):
    packing: list[Op]  # On each shard.
    part: Tensor
    total: Tensor
    unpacking: list[Op]


def pack(reductions: Sequence[Op], compresses: bool) -> Iterator[Packed]:
    """Replaces all-reduce ops. With `compresses`, the weights' gradients travel as float16."""
    by_dtype: dict[tf.DType, list[list[Op]]] = {}
    for op in reductions:
        buckets = by_dtype.setdefault(_sent_dtype(op.inputs[0], compresses), [[]])
        if (
            buckets[-1]
            and sum(shapes.size(each.inputs[0].shape) for each in buckets[-1]) > _MOST_VALUES
        ):
            buckets.append([])
        buckets[-1].append(op)
    for dtype, buckets in by_dtype.items():
        yield from (_pack(bucket, dtype) for bucket in buckets)


def _sent_dtype(parts: Tensor, compresses: bool) -> tf.DType:
    if not parts.dtype.is_floating:
        return tf.int64
    is_kernel = len(parts.shape or ()) > 1 and parts.op and "gradient_tape/" in parts.op.node.name
    if compresses and is_kernel:
        return tf.float16
    return tf.float64 if parts.dtype == tf.float64 else tf.float32


def _pack(reductions: Sequence[Op], dtype: tf.DType) -> Packed:
    parts = [op.inputs[0] for op in reductions]
    totals = [op.outputs[0] for op in reductions]
    fixed = tuple(tuple(t.static) if t.static.is_fully_defined() else None for t in totals)

    packing = pieces.instantiate(functools.partial(_join, dtype=dtype, fixed=fixed), parts)
    part, *varying_shapes = packing.outputs
    length = None if None in fixed else sum(map(shapes.size, fixed))
    part.static, part.placement = tf.TensorShape([length]), PARTIAL
    for op in packing.ops:
        op.on_shards = op.type != "Const"

    total = Tensor(dtype, part.static)
    snippet = functools.partial(_part, dtypes=tuple(t.dtype for t in totals), fixed=fixed)
    unpacking = pieces.instantiate(snippet, [total, *varying_shapes])
    for result, expected in zip(unpacking.outputs, totals, strict=True):
        node = new_node("Identity", T={"type": expected.dtype.as_datatype_enum})
        unpacking.ops.append(Op(node, [result], [expected]))
    return Packed(packing.ops, part, total, unpacking.ops)


def _join(*parts: tf.Tensor, dtype: tf.DType, fixed: Sequence[Shape | None]) -> list[tf.Tensor]:
    """Returns the vector, and then those shapes that are not fixed."""
    vector = tf.concat([tf.cast(tf.reshape(part, [-1]), dtype) for part in parts], axis=0)
    pairs = zip(parts, fixed, strict=True)
    return [vector, *(tf.shape(part) for part, shape in pairs if shape is None)]


def _part(
    vector: tf.Tensor,
    *varying: tf.Tensor,
    dtypes: Sequence[tf.DType],
    fixed: Sequence[Shape | None],
) -> list[tf.Tensor]:
    given = iter(varying)
    each = [next(given) if shape is None else shape for shape in fixed]
    lengths = [tf.reduce_prod(s) if tf.is_tensor(s) else shapes.size(s) for s in each]
    flat = tf.split(vector, tf.stack(lengths), num=len(lengths))
    return [
        tf.cast(tf.reshape(values, tf.cast(shape, tf.int32)), dtype)
        for values, shape, dtype in zip(flat, each, dtypes, strict=True)
    ]

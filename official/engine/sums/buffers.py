"""Fuses the gradients of many small variables into a few flat buffers, for fewer messages."""

import math
from collections.abc import Sequence

import tensorflow as tf

_ALONE = 1 << 20  # A gradient with this many values is worth a message, and not worth a copy.
_FULL = 1 << 22


class Buffers:
    """A fixed way to pack tensors of `shapes`. With `fuse` off, each stays as it is."""

    def __init__(self, shapes: Sequence[Sequence[int]], fuse: bool) -> None:
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        self._members: list[list[int]] = []
        filling: list[int] = []
        for index, size in enumerate(self._sizes):
            if not fuse or size >= _ALONE:
                self._members.append([index])
                continue
            if not filling or sum(self._sizes[i] for i in filling) >= _FULL:
                filling = []
                self._members.append(filling)
            filling.append(index)

    def specs(self, dtype: tf.DType) -> list[tf.TensorSpec]:
        """Those of the buffers that `fuse` returns."""
        shapes = (
            [sum(self._sizes[i] for i in members)] if len(members) > 1 else self._shapes[members[0]]
            for members in self._members
        )
        return [tf.TensorSpec(shape, dtype) for shape in shapes]

    def fuse(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tf.concat([with_shape(tensors[i], [self._sizes[i]]) for i in members], 0)
            if len(members) > 1
            else tensors[members[0]]
            for members in self._members
        ]

    def split(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors = {}
        for members, buffer in zip(self._members, buffers, strict=True):
            sizes = [self._sizes[i] for i in members]
            parts = tf.split(buffer, sizes) if len(members) > 1 else [buffer]
            for index, part in zip(members, parts, strict=True):
                tensors[index] = with_shape(part, self._shapes[index])
        return [tensors[index] for index in range(len(self._shapes))]


def with_shape(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Most variables are vectors. An idle op for each, on each replica, slows the start."""
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)

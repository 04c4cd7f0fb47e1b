"""DETR's backbone: a ResNet with frozen batch norm, whose features do not depend on padding."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from official.resnet import model as resnet

from . import grids


def build(depths: Sequence[int], bottleneck: bool, stem_width: int) -> keras.Model:
    """Builds the backbone.

    Args:
        depths: The number of residual blocks in each stage.
        bottleneck: Whether the blocks are ResNet-50's bottlenecks, or ResNet-18's basic blocks.
        stem_width: The channels of the first convolution.

    Returns:
        A model from `[pixels, sizes]`, as `Detr` takes them, to a list with the features of each
        stage. The first has a stride of 4, and each other has twice that of the one before.
    """
    pixels = keras.Input([None, None, 3])
    sizes = keras.Input([2], dtype="int32")

    def zero_the_padding(grid: keras.KerasTensor, stride: int) -> keras.KerasTensor:
        return _ZeroPadding(stride)(grid, sizes)

    stages = resnet.imagenet_stages(
        resnet.normalize(pixels),
        depths,
        bottleneck=bottleneck,
        width=stem_width,
        # ResNet starts the last norm of each block with a scale of zero. Here the norms are frozen,
        # so such a block would never learn.
        last_scale=0.25,
        clean=zero_the_padding,
    )
    backbone = keras.Model([pixels, sizes], stages, name="backbone")
    for layer in backbone.layers:
        if isinstance(layer, resnet.ConvNorm):
            layer.norm.trainable = False
    return backbone


class _ZeroPadding(layers.Layer):
    """Sets the batch's padding to zero, which is what a convolution sees past a lone image's edge.

    Unlike Keras's `ZeroPadding2D`, it adds no cells.
    """

    def __init__(self, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.stride = stride

    def call(self, grid: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
        return grid * grids.valid_cells(grid, sizes, self.stride)

    def compute_output_shape(self, grid_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return grid_shape

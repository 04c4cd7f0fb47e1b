"""The U-Net of Ronneberger et al. 2015, with padded convolutions and a norm at each pixel.

Nothing in it looks further than `reach` pixels, so tiles that overlap by that much join without
seams, and a crop is treated as the same part of a whole image would be. `build_on_resnet` makes a
second network, for pretrained encoders.

Checkpoints are keyed by the layers' names, and model.weights.h5 by their class names. Renaming
either makes existing weights unreadable.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from official.arithmetic import round_up
from official.layers import Conv2D, convolve, stock
from official.resnet import model as resnet
from official.resnet.settings import IMAGENET_SIZES

_NORM_EPSILON = 1e-5
_DECODER_FILTERS = (128, 64, 48, 24)  # Behind a ResNet, at the strides 16, 8, 4 and 2.


def build(channels: int, classes: int, depth: int = 4, base_filters: int = 64) -> keras.Model:
    """Builds the network.

    Args:
        channels: The number of channels of an image.
        classes: The number of classes.
        depth: How often the encoder halves the image.
        base_filters: The filters at full resolution. They double at each level below.

    Returns:
        A model from normalized images [images, height, width, channels], whose sides are
        multiples of 2**depth, to float32 logits [images, height, width, classes].
    """
    filters = [base_filters * 2**level for level in range(depth + 1)]
    images = keras.Input([None, None, channels])

    x = images
    skips = []
    for level in range(depth):
        # A centred kernel sums to zero (see `ConvNorm`), so it is blind to absolute brightness.
        # The kernel that sees the image is therefore not centred.
        sees_image = level == 0
        x = _double_convolution(x, filters[level], name=f"down{level}", centre_first=not sees_image)
        skips.append(x)
        x = layers.MaxPooling2D()(x)

    x = _double_convolution(x, filters[depth], name="bottom")

    for level in reversed(range(depth)):
        x = _up_convolution(x, filters[level], name=f"up{level}")
        x = layers.Concatenate()([skips[level], x])
        x = _double_convolution(x, filters[level], name=f"up{level}")

    logits = Conv2D(classes, kernel_size=1, name="head", dtype="float32")(x)
    return keras.Model(images, logits, name="unet")


def build_on_resnet(channels: int, classes: int, size: int) -> keras.Model:
    """Builds a network whose encoder is an ImageNet ResNet.

    The encoder's batch norm is frozen. The decoder's takes statistics in training alone, so tiles
    join as those of the plain network do.

    Args:
        channels: The number of channels of an image.
        classes: The number of classes.
        size: The ResNet's number of layers.

    Returns:
        A model like that of `build`, for sides that are multiples of 32.
    """
    images = keras.Input([None, None, channels])
    stages = resnet.imagenet_stages(images, *IMAGENET_SIZES[size])
    encoder = keras.Model(images, stages)
    for layer in encoder.layers:
        if isinstance(layer, resnet.ConvNorm):
            layer.norm.trainable = False
    *skips, bottom = [encoder.get_layer("stem").output, *stages]

    x = resnet.ConvNorm(_DECODER_FILTERS[0], size=3, name="decoder.bottom")(bottom)
    for level, (skip, filters) in enumerate(zip(reversed(skips), _DECODER_FILTERS, strict=True)):
        enlarged = _DepthToSpace()(layers.Concatenate()([x] * 4))  # Each pixel becomes four.
        x = layers.Concatenate()([skip, enlarged])
        x = resnet.ConvNorm(filters, size=3, name=f"decoder.{level}.conv1")(x)
        x = resnet.ConvNorm(filters, size=3, name=f"decoder.{level}.conv2")(x)

    # The decoder ends at half the resolution, where each pixel gives the logits of four.
    head = Conv2D(4 * classes, 1, kernel_initializer="zeros", name="head", dtype="float32")
    return keras.Model(images, _DepthToSpace(dtype="float32")(head(x)), name="unet")


def is_in_encoder(path: str) -> bool:
    """Whether a layer's name, or a variable's path, belongs to the encoder of either network."""
    return path.startswith(("down", "bottom", "stem", "layer"))


def resnet_reach(size: int) -> int:
    """As `reach`, for `build_on_resnet`."""
    depths, bottleneck = IMAGENET_SIZES[size]
    convolutions_per_block = 1 if bottleneck else 2  # Those of 3x3, which reach one cell each.
    stem = 3 + 2  # Its 7x7 convolution, and its pooling.
    stages = sum(4 * 2**stage * convolutions_per_block * n for stage, n in enumerate(depths))
    decoder = 32 + sum(3 * stride for stride in (16, 8, 4, 2)) + 1
    return round_up(stem + stages + decoder, 32)


def reach(depth: int) -> int:
    """Bounds how far an input pixel affects the output.

    Args:
        depth: As for `build`.

    Returns:
        A distance in pixels. It is a multiple of 2**depth, which is the side of one cell of the
        lowest level.
    """
    # The two 3x3 convolutions of a level reach two of its pixels. Pixels halve from each level to
    # the one above, so all levels above the bottom together reach less than the bottom does.
    encoder = bottom = decoder = 2  # In cells.
    pooling = 1
    return (encoder + bottom + decoder + pooling) * 2**depth


def _double_convolution(
    x: keras.KerasTensor, filters: int, name: str, centre_first: bool = True
) -> keras.KerasTensor:
    x = ConvNorm(filters, centred=centre_first, name=f"{name}.conv1")(x)
    return ConvNorm(filters, centred=True, name=f"{name}.conv2")(x)


def _up_convolution(x: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
    """A transposed 2x2 convolution of stride 2, which doubles the height and the width."""
    # "widen" gives each pixel the channels of four, which are then laid out as a 2x2 block.
    x = Conv2D(4 * filters, kernel_size=1, use_bias=False, name=f"{name}.widen")(x)
    return _DepthToSpace()(x)


# Layers are registered under this package's name, so that a copy's layers do not replace them.
@keras.saving.register_keras_serializable(__package__)
class _DepthToSpace(layers.Layer):
    """Doubles the height and the width, and leaves a quarter of the channels."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.depth_to_space(inputs, block_size=2)

    def as_stock(self, x: keras.KerasTensor) -> keras.KerasTensor:
        channels = x.shape[-1]
        layer = layers.Conv2DTranspose(channels // 4, 2, 2, use_bias=False, trainable=False)
        return stock.apply(layer, [np.eye(channels)], x)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int | None, ...]:
        num_images, _, _, channels = input_shape
        return (num_images, None, None, channels // 4)


@keras.saving.register_keras_serializable(__package__)
class ConvNorm(layers.Layer):
    """A 3x3 convolution, a norm at each pixel (Karras et al. 2018), and ReLU.

    Args:
        filters: The number of output channels.
        centred: Whether each filter is shifted to sum to zero (Qiao et al. 2019). That keeps the
            mean of a channel from drifting, which other norms do by averaging over the batch or
            the image.
    """

    def __init__(self, filters: int, centred: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.centred = centred

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        input_channels = input_shape[-1]
        self.kernel = self.add_weight(
            shape=[3, 3, input_channels, self.filters], initializer="he_normal", name="kernel"
        )
        # The bias starts random. At zero, the norm would blow up the noise of a flat region.
        self.bias = self.add_weight(
            shape=[self.filters],
            initializer=keras.initializers.RandomNormal(stddev=0.3),
            name="bias",
        )

    def _effective_kernel(self) -> tf.Tensor:
        if self.centred:
            return self.kernel - tf.reduce_mean(self.kernel, axis=[0, 1, 2])
        return self.kernel

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = convolve(inputs, self._effective_kernel(), bias=self.bias)

        # The norm is computed in float32, because the squares would overflow float16.
        x = tf.cast(x, tf.float32)
        mean_square = tf.reduce_mean(tf.square(x), axis=-1, keepdims=True)
        x = x * tf.math.rsqrt(mean_square + _NORM_EPSILON)
        return tf.nn.relu(tf.cast(x, inputs.dtype))

    def as_stock(self, x: keras.KerasTensor) -> keras.KerasTensor:
        convolution = layers.Conv2D(self.filters, 3, padding="same", name=f"{self.name}.conv")
        x = stock.apply(convolution, [self._effective_kernel(), self.bias], x)
        x = layers.RMSNormalization(epsilon=_NORM_EPSILON, name=f"{self.name}.norm")(x)
        return layers.ReLU(name=f"{self.name}.relu")(x)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.filters)

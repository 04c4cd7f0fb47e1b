"""The U-Net of Ronneberger et al. 2015, with padded convolutions and a norm at each pixel.

Nothing in it looks further than `reach` pixels, so tiles that overlap by that much join without
seams, and a crop is treated as the same part of a whole image would be.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from official.layers.convolution import Conv2D, convolve


def build(channels: int, classes: int, depth: int = 4, base_filters: int = 64) -> keras.Model:
    """Returns a model from images, whose sides are multiples of 2**depth, to logits."""
    x = images = keras.Input([None, None, channels])
    skips = []
    for level in range(depth):
        skips.append(_two_convolutions(x, base_filters << level, f"down{level}"))
        x = layers.MaxPooling2D()(skips[-1])
    x = _two_convolutions(x, base_filters << depth, "bottom")
    for level in reversed(range(depth)):
        # A transposed 2x2 convolution: each pixel gives four.
        x = Conv2D(4 * base_filters << level, 1, use_bias=False, name=f"up{level}.widen")(x)
        x = _DepthToSpace()(x)
        x = _two_convolutions(
            layers.Concatenate()([skips[level], x]), base_filters << level, f"up{level}"
        )
    return keras.Model(images, Conv2D(classes, 1, name="head", dtype="float32")(x), name="unet")


def reach(depth: int) -> int:
    """A bound on how far an input pixel affects the output, in whole cells of the lowest level."""
    return 7 * 2**depth


def _two_convolutions(x: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
    x = ConvNorm(filters, centred=name != "down0", name=f"{name}.conv1")(x)  # Brightness matters.
    return ConvNorm(filters, centred=True, name=f"{name}.conv2")(x)


@keras.saving.register_keras_serializable("official")
class _DepthToSpace(layers.Layer):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.depth_to_space(inputs, 2)

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], None, None, input_shape[3] // 4)


@keras.saving.register_keras_serializable("official")
class ConvNorm(layers.Layer):
    """A 3x3 convolution, a norm at each pixel (Karras et al. 2018), and ReLU.

    A `centred` kernel sums to zero (Qiao et al. 2019). That keeps the mean of a channel from
    drifting, which other norms do by averaging over the batch or the image.
    """

    def __init__(self, filters: int, centred: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters, self.centred = filters, centred

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.kernel = self.add_weight(
            [3, 3, input_shape[-1], self.filters], "he_normal", name="kernel"
        )
        # With no bias at the start, the norm would blow up the noise of a flat region.
        self.bias = self.add_weight(
            [self.filters], keras.initializers.RandomNormal(stddev=0.3), name="bias"
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        kernel = (
            self.kernel - tf.reduce_mean(self.kernel, [0, 1, 2]) if self.centred else self.kernel
        )
        x = tf.cast(convolve(inputs, kernel, bias=self.bias), tf.float32)  # Squares overflow fp16.
        x *= tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-5)
        return tf.nn.relu(tf.cast(x, inputs.dtype))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.filters)

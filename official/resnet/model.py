"""ResNets of He et al. 2016. The ImageNet ones are v1.5: a bottleneck's stride is on its 3x3.

Stored weights depend on names here. Checkpoints go by each layer's `name`, and `model.weights.h5`
by the class name `ConvNorm` and its attribute `norm`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras import layers

from official.arithmetic import ceil_div
from official.layers import BatchNorm, convolve, stock

from . import wide
from .settings import IMAGENET_SIZES, WIDE_SIZE

__all__ = ["ConvNorm", "build", "imagenet_stages", "normalize"]

# ImageNet's statistics for red, green and blue between 0 and 1, which published weights expect.
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

Symbol: TypeAlias = keras.KerasTensor  # A symbolic tensor, as in Keras's functional API.


def build(size: int, classes: int) -> keras.Model:
    """Builds a classifier.

    Args:
        size: The number of layers: one of `IMAGENET_SIZES`, 9, or 6n + 2 for a CIFAR network.
        classes: The number of classes.

    Returns:
        A model from RGB pixels [examples, any height, any width, 3], between 0 and 255, to float32
        logits [examples, classes].
    """
    pixels = keras.Input([None, None, 3])
    normalized = normalize(pixels)
    average = layers.GlobalAveragePooling2D(dtype="float32")  # fp16 would bring in XLA.
    if size in IMAGENET_SIZES:
        layout = IMAGENET_SIZES[size]
        stage_outputs = imagenet_stages(normalized, layout.depths, layout.bottleneck)
        pooled = average(stage_outputs[-1])
    elif size == WIDE_SIZE:
        pooled = wide.pooled_features(normalized)
    else:
        pooled = average(_cifar_features(normalized, size))

    # The logits stay float32 under a 16-bit --dtype, so that the loss is accurate.
    initializer = keras.initializers.RandomNormal(stddev=0.01)
    head = layers.Dense(classes, kernel_initializer=initializer, name="head", dtype="float32")
    return keras.Model(pixels, head(pooled), name="resnet")


def normalize(pixels: Symbol) -> Symbol:
    """Standardizes each channel with ImageNet's statistics.

    Args:
        pixels: RGB [examples, height, width, 3], between 0 and 255.

    Returns:
        (pixels / 255 - MEAN) / STD.
    """
    scale = [1 / (255 * std) for std in STD]
    offset = [-mean / std for mean, std in zip(MEAN, STD, strict=True)]
    return layers.Rescaling(scale, offset)(pixels)


def imagenet_stages(
    x: Symbol,
    depths: Sequence[int],
    bottleneck: bool,
    width: int = 64,
    last_scale: float = 0,
    clean: Callable[[Symbol, int], Symbol] = lambda x, stride: x,
) -> list[Symbol]:
    """Builds the backbone of an ImageNet network.

    Args:
        x: Normalized images [examples, height, width, 3].
        depths: The number of blocks in each stage.
        bottleneck: Whether the blocks are 1x1, 3x3, 1x1, or else two 3x3 convolutions.
        width: The filters of the stem and of the first stage's 3x3s. Each stage doubles them.
        last_scale: The initial scale of each block's last batch norm. At 0, a block starts as
            its shortcut alone (Goyal et al. 2017).
        clean: For padded images, a function that zeroes the padding of a feature map, given the
            map and its stride in the image. It is called before each layer that mixes neighbouring
            pixels, so that the padding cannot affect the image's features.

    Returns:
        The output [examples, height / stride, width / stride, channels] of each stage, at the
        strides 4, 8, 16 and 32.
    """
    zero_padding = clean
    x = zero_padding(x, 1)  # At stride 1,
    x = ConvNorm(width, size=7, stride=2, name="stem")(x)
    x = zero_padding(x, 2)  # and at stride 2.
    x = layers.ZeroPadding2D(padding=1)(x)
    x = layers.MaxPooling2D(pool_size=3, strides=2)(x)
    feature_stride = 4

    stage_outputs = []
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block = _ImageNetBlock(
                name=_block_name(stage, index),
                width=width * 2**stage,
                stride=_block_stride(stage, index),
                input_stride=feature_stride,
                last_scale=last_scale,
                zero_padding=zero_padding,
            )
            x = block.bottleneck(x) if bottleneck else block.basic(x)
            feature_stride *= block.stride
        stage_outputs.append(x)
    return stage_outputs


@dataclasses.dataclass(frozen=True)
class _ImageNetBlock:
    """Adds the layers of one residual block to a functional model. It is no layer itself."""

    name: str
    width: int  # The filters of its 3x3 convolutions.
    stride: int
    input_stride: int  # How many pixels of the image one pixel of its input spans.
    last_scale: float  # The initial scale of its last batch norm.
    zero_padding: Callable[[Symbol, int], Symbol]  # Takes a feature map and its stride.

    def basic(self, inputs: Symbol) -> Symbol:
        conv1 = ConvNorm(self.width, size=3, stride=self.stride, name=f"{self.name}.conv1")
        conv2 = self._last_conv(self.width, size=3, name=f"{self.name}.conv2")
        x = self.zero_padding(inputs, self.input_stride)
        x = conv1(x)
        x = self.zero_padding(x, self.input_stride * self.stride)
        residual = conv2(x)
        return self._add_shortcut(inputs, residual)

    def bottleneck(self, inputs: Symbol) -> Symbol:
        conv1 = ConvNorm(self.width, size=1, name=f"{self.name}.conv1")
        conv2 = ConvNorm(self.width, size=3, stride=self.stride, name=f"{self.name}.conv2")
        conv3 = self._last_conv(4 * self.width, size=1, name=f"{self.name}.conv3")
        x = conv1(inputs)
        x = self.zero_padding(x, self.input_stride)
        x = conv2(x)
        residual = conv3(x)
        return self._add_shortcut(inputs, residual)

    def _last_conv(self, filters: int, size: int, name: str) -> "ConvNorm":
        """It has no ReLU, because that comes after the shortcut is added."""
        return ConvNorm(filters, size, relu=False, initial_scale=self.last_scale, name=name)

    def _add_shortcut(self, inputs: Symbol, residual: Symbol) -> Symbol:
        shortcut = inputs
        channels = residual.shape[-1]
        if inputs.shape[-1] != channels:  # Every block with a stride also changes the channels.
            projection = ConvNorm(
                channels, size=1, stride=self.stride, relu=False, name=f"{self.name}.shortcut"
            )
            shortcut = projection(inputs)
        return keras.ops.relu(shortcut + residual)


def _cifar_features(x: Symbol, size: int) -> Symbol:
    """Builds the backbone of a CIFAR network: three stages of 16, 32 and 64 filters."""
    # `size` counts the stem, the head, and two convolutions for each block of the three stages.
    blocks_per_stage = (size - 2) // 6
    x = ConvNorm(16, size=3, name="stem")(x)
    for stage, width in enumerate((16, 32, 64)):
        for index in range(blocks_per_stage):
            name = _block_name(stage, index)
            x = _cifar_block(x, width, stride=_block_stride(stage, index), name=name)
    return x


def _cifar_block(inputs: Symbol, width: int, stride: int, name: str) -> Symbol:
    x = ConvNorm(width, size=3, stride=stride, name=f"{name}.conv1")(inputs)
    residual = ConvNorm(width, size=3, relu=False, name=f"{name}.conv2")(x)
    shortcut = inputs
    if stride == 2:
        # This is the paper's option A, which has no parameters: the shortcut takes every second
        # pixel, and gets zeros for the new channels, half of them before its own and half after.
        shortcut = layers.MaxPooling2D(pool_size=1, strides=2)(shortcut)
        padding = (width - inputs.shape[-1]) // 2
        shortcut = keras.ops.pad(shortcut, [[0, 0], [0, 0], [0, 0], [padding, padding]])
    return keras.ops.relu(shortcut + residual)


def _block_name(stage: int, index: int) -> str:
    """Names a block as torchvision does: "layer1.0" is the first block of the first stage."""
    return f"layer{stage + 1}.{index}"


def _block_stride(stage: int, index: int) -> int:
    """Each stage after the first halves the resolution in its first block."""
    return 2 if stage > 0 and index == 0 else 1


# It is registered under this folder's package, so that it does not clash with the ConvNorm of
# another model or of a copy of this one.
@keras.saving.register_keras_serializable(__package__)
class ConvNorm(layers.Layer):
    """A convolution without a bias, then batch norm, then optionally a ReLU.

    Args:
        filters: The number of output channels.
        size: The side of the kernel, which must be odd.
        stride: The output's height and width are the input's divided by this, rounded up.
        relu: Whether to end with a ReLU.
        initial_scale: The initial value of batch norm's scale, gamma.
    """

    def __init__(
        self,
        filters: int,
        size: int,
        stride: int = 1,
        relu: bool = True,
        initial_scale: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.size = size
        self.stride = stride
        self.relu = relu
        self.norm = BatchNorm(initial_scale=initial_scale, name="norm")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        input_channels = input_shape[-1]
        he_normal = keras.initializers.VarianceScaling(
            scale=2, mode="fan_out", distribution="untruncated_normal"
        )
        self.kernel = self.add_weight(
            shape=(self.size, self.size, input_channels, self.filters),
            initializer=he_normal,
            autocast=False,  # Batch norm is folded into it in float32, whatever the --dtype.
            name="kernel",
        )
        self.norm.build((self.filters,))

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        use_batch_statistics = training and self.trainable and self.norm.trainable
        if use_batch_statistics:
            outputs = convolve(inputs, self.kernel, self.stride)
            outputs = self.norm(outputs, training=True)
            return tf.nn.relu(outputs) if self.relu else outputs

        # With its moving averages, batch norm is a fixed scale and offset for each channel. Folded
        # into the kernel and a bias, they cost no pass over the feature map of their own.
        scale, offset = self.norm.scale_and_offset()
        folded_kernel = self.kernel * scale
        activation = tf.nn.relu if self.relu else None
        return convolve(inputs, folded_kernel, self.stride, bias=offset, activation=activation)

    def as_stock(self, x: Symbol) -> Symbol:
        if self.size > 1:
            x = layers.ZeroPadding2D(self.size // 2, name=f"{self.name}.pad")(x)
        convolution = layers.Conv2D(
            self.filters, self.size, self.stride, use_bias=False, name=f"{self.name}.conv"
        )
        x = stock.apply(convolution, [self.kernel], x)
        x = self.norm.as_stock(x, name=f"{self.name}.norm")
        return layers.ReLU(name=f"{self.name}.relu")(x) if self.relu else x

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        examples, height, width, _ = input_shape
        return (examples, self._output_side(height), self._output_side(width), self.filters)

    def _output_side(self, input_side: int | None) -> int | None:
        return None if input_side is None else ceil_div(input_side, self.stride)

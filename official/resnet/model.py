"""ResNets of He et al. 2016. The ImageNet ones are v1.5: a block's stride is on its 3x3."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras import layers

from official.layers.batch_norm import BatchNorm
from official.layers.convolution import convolve

from .settings import IMAGENET_SIZES

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Symbol: TypeAlias = keras.KerasTensor


def build(size: int, classes: int) -> keras.Model:
    """Returns a model from RGB pixels between 0 and 255, at any size, to logits."""
    pixels = keras.Input([None, None, 3])
    if size in IMAGENET_SIZES:
        features = imagenet_stages(normalize(pixels), *IMAGENET_SIZES[size])[-1]
    else:
        features = _cifar_stages(normalize(pixels), size)
    pooled = layers.GlobalAveragePooling2D()(features)
    start = keras.initializers.RandomNormal(stddev=0.01)
    head = layers.Dense(classes, kernel_initializer=start, name="head", dtype="float32")
    return keras.Model(pixels, head(pooled), name="resnet")


def normalize(pixels: Symbol) -> Symbol:
    scale = [1 / (255 * std) for std in STD]
    return layers.Rescaling(scale, [-mean / std for mean, std in zip(MEAN, STD, strict=True)])(
        pixels
    )


def imagenet_stages(
    x: Symbol,
    depths: Sequence[int],
    bottleneck: bool,
    width: int = 64,
    last_scale: float = 0,
    clean: Callable[[Symbol, int], Symbol] = lambda x, stride: x,
) -> list[Symbol]:
    """Returns the features of each stage, at strides 4, 8, 16 and 32.

    With a `last_scale` of zero, each block starts as the identity (Goyal et al. 2017).
    `clean(x, stride)` is applied wherever neighbouring pixels are about to be mixed, so that a
    caller with padded images can zero the padding.
    """
    x = ConvNorm(width, 7, 2, name="stem")(clean(x, 1))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(clean(x, 2)))
    stages, reach = [], 4
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if stage and not index else 1
            block = _Block(
                f"layer{stage + 1}.{index}", width << stage, stride, reach, last_scale, clean
            )
            x = block.bottleneck(x) if bottleneck else block.basic(x)
            reach *= stride
        stages.append(x)
    return stages


def _cifar_stages(x: Symbol, size: int) -> Symbol:
    x = ConvNorm(16, 3, name="stem")(x)
    for stage in range(3):
        for index in range((size - 2) // 6):
            name, width, stride = (
                f"layer{stage + 1}.{index}",
                16 << stage,
                2 if stage and not index else 1,
            )
            y = ConvNorm(width, 3, stride, name=f"{name}.conv1")(x)
            y = ConvNorm(width, 3, relu=False, name=f"{name}.conv2")(y)
            if stride == 2:  # The paper's option A: a shortcut without parameters.
                x = layers.MaxPooling2D(1, 2)(x)
                x = keras.ops.pad(x, [[0, 0], [0, 0], [0, 0], [width // 4] * 2])
            x = keras.ops.relu(x + y)
    return x


@dataclasses.dataclass(frozen=True)
class _Block:
    """A residual block of the ImageNet models."""

    name: str
    width: int
    stride: int
    reach: int  # The stride of its input in the image.
    last_scale: float
    clean: Callable[[Symbol, int], Symbol]

    def basic(self, x: Symbol) -> Symbol:
        y = ConvNorm(self.width, 3, self.stride, name=f"{self.name}.conv1")(
            self.clean(x, self.reach)
        )
        y = self.clean(y, self.reach * self.stride)
        return self._join(
            x, ConvNorm(self.width, 3, 1, False, self.last_scale, name=f"{self.name}.conv2")(y)
        )

    def bottleneck(self, x: Symbol) -> Symbol:
        y = ConvNorm(self.width, 1, name=f"{self.name}.conv1")(x)
        y = ConvNorm(self.width, 3, self.stride, name=f"{self.name}.conv2")(
            self.clean(y, self.reach)
        )
        return self._join(
            x, ConvNorm(4 * self.width, 1, 1, False, self.last_scale, name=f"{self.name}.conv3")(y)
        )

    def _join(self, x: Symbol, y: Symbol) -> Symbol:
        if x.shape[-1] != y.shape[-1]:
            x = ConvNorm(y.shape[-1], 1, self.stride, relu=False, name=f"{self.name}.shortcut")(x)
        return keras.ops.relu(x + y)


@keras.saving.register_keras_serializable("official")
class ConvNorm(layers.Layer):
    """A convolution, batch norm and ReLU. Fixed statistics are folded into the kernel."""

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
        self.filters, self.size, self.stride, self.relu = filters, size, stride, relu
        self.norm = BatchNorm(initial_scale=initial_scale, name="norm")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        shape = (self.size, self.size, input_shape[-1], self.filters)
        start = keras.initializers.VarianceScaling(2, "fan_out", "untruncated_normal")
        self.kernel = self.add_weight(shape, start, autocast=False, name="kernel")
        self.norm.build((self.filters,))

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        activation = tf.nn.relu if self.relu else None
        if training and self.trainable and self.norm.trainable:
            outputs = self.norm(convolve(inputs, self.kernel, self.stride), training=True)
            return activation(outputs) if activation else outputs
        scale, offset = self.norm.scale_and_offset()
        return convolve(inputs, self.kernel * scale, self.stride, offset, activation)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        sides = [side and -(-side // self.stride) for side in input_shape[1:3]]
        return (input_shape[0], *sides, self.filters)

"""ResNet-9: a wide, shallow network for small images, which reaches a given accuracy soonest.

Its shape is David Page's. Its first layer, its first weights and its head follow Keller Jordan's
airbench (2024).
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from official.layers import BatchNorm, Conv2D, convolve, stock

_STAGES = ((64, 1), (128, 1), (256, 2))  # The filters, and the residual layers, of each.
_FEATURE_SCALE = 1 / 9  # It keeps the head's logits small enough for a high learning rate.
_WHITENING_EPSILON = 5e-3  # Without it, the rounding noise in an image's colours would be blown up.
# At first, a channel that only passes on a plain background is constant. At an offset of zero,
# rounding would decide whether its ReLU lets a huge gradient through.
_FIRST_OFFSET = -0.01


def pooled_features(images: keras.KerasTensor) -> keras.KerasTensor:
    """From normalized images [examples, height, width, 3] to float32 [examples, features]."""
    x = Whitening(name="stem")(images)
    for stage, (width, depth) in enumerate(_STAGES):
        name = f"layer{stage + 1}"
        x = _convolution(x, width, name=f"{name}.0")
        x = layers.MaxPooling2D()(x)  # Before the norm, which then has a quarter of the work.
        x = _norm_and_relu(x, name=f"{name}.0")
        for index in range(1, depth + 1):
            residual = _convolution(x, width, name=f"{name}.{index}")
            x = x + _norm_and_relu(residual, name=f"{name}.{index}")
    pooled = layers.GlobalMaxPooling2D(dtype="float32")(x)
    return layers.Rescaling(_FEATURE_SCALE, dtype="float32")(pooled)


def _convolution(x: keras.KerasTensor, filters: int, name: str) -> keras.KerasTensor:
    return Conv2D(filters, 3, use_bias=False, kernel_initializer=Dirac(), name=f"{name}.conv")(x)


def _norm_and_relu(x: keras.KerasTensor, name: str) -> keras.KerasTensor:
    norm = BatchNorm(momentum=0.6, name=f"{name}.norm")
    normalized = norm(x)
    norm.beta.assign(np.full(norm.beta.shape, _FIRST_OFFSET))
    return keras.ops.relu(normalized)


@keras.saving.register_keras_serializable(__package__)
class Dirac(keras.initializers.VarianceScaling):
    """A kernel whose first filters pass the input on unchanged. The others are random."""

    def __init__(self) -> None:
        super().__init__(scale=1 / 3, distribution="uniform")

    def __call__(self, shape: tuple[int, ...], dtype: Any = None) -> tf.Tensor:
        size, _, channels, filters = shape
        identity = np.zeros(shape, np.float32)
        identity[size // 2, size // 2] = np.eye(channels, filters)
        return tf.where(np.arange(filters) < channels, identity, super().__call__(shape, dtype))

    def get_config(self) -> dict[str, Any]:
        return {}


@keras.saving.register_keras_serializable(__package__)
class Whitening(layers.Layer):
    """Turns each 2x2 patch into 12 uncorrelated values of equal variance, each with both signs.

    The principal components of photographs' patches are near enough to fixed ones: sums and
    differences across, down and between the colours. So no data is needed to build the layer.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm = BatchNorm(epsilon=_WHITENING_EPSILON, name="norm")

        sum_and_difference = np.array([[0, 1, 1], [0, 1, -1]]) / np.sqrt(2)  # Padded to 3 taps.
        colours = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
        components = np.einsum("ay,bx,dc->yxcabd", sum_and_difference, sum_and_difference, colours)
        self._kernel = components.reshape(3, 3, 3, 12).astype(np.float32)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.norm.build(self._kernel.shape[-1:])

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        white = self.norm(convolve(inputs, tf.constant(self._kernel)), training=training)
        return tf.nn.relu(tf.concat([white, -white], axis=-1))

    def as_stock(self, x: keras.KerasTensor) -> keras.KerasTensor:
        filters = self._kernel.shape[-1]
        components = layers.Conv2D(filters, 3, padding="same", use_bias=False, trainable=False)
        white = self.norm.as_stock(stock.apply(components, [self._kernel], x))
        return keras.ops.relu(keras.ops.concatenate([white, -white], axis=-1))

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], 2 * self._kernel.shape[-1])

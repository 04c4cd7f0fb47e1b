"""Two-dimensional convolution that stays fast for a batch of one image, and for tiny images.

For a batch of one, TensorFlow pins the kernel of a 2-D convolution to a memory layout for which
oneDNN has, on AVX2, only its reference code, which is some 150 times slower. 3-D convolutions are
spared, and at a depth of one are the same sums at the same speed. So a CPU takes those.

oneDNN also takes that code for the kernel's gradient if it must pad an input that has fewer rows
than the kernel, as the last stage of a ResNet has at 64 pixels. So such an input is padded first.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from official.compat import keras_names
from official.layers import stock

__all__ = ["Conv2D", "convolve"]

_is_2d = contextvars.ContextVar("is_2d", default=False)

keras_names.register()  # Every model that has layers in such a file imports this module.


@contextlib.contextmanager
def in_2d() -> Iterator[None]:
    """What is traced meanwhile has 2-D convolutions on any machine, as an export must."""
    token = _is_2d.set(True)
    try:
        yield
    finally:
        _is_2d.reset(token)


def convolve(
    inputs: tf.Tensor,
    kernel: tf.Tensor,
    stride: int = 1,
    bias: tf.Tensor | None = None,
    activation: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> tf.Tensor:
    """Convolves, after padding half the kernel on every side.

    Args:
        inputs: [examples, height, width, channels].
        kernel: [size, size, channels, filters], of an odd size.
        stride: The output's sides are the input's divided by this, rounded up.
        bias: [filters]. TensorFlow fuses it with the convolution.
        activation: Applied last. TensorFlow fuses a ReLU too.
    """
    kernel = tf.cast(kernel, inputs.dtype)
    as_3d = not (_is_2d.get() or tf.config.get_visible_devices("GPU"))
    height, size = inputs.shape[1], kernel.shape[0]
    is_tiny = as_3d and height is not None and height < size
    same_is_uneven = stride > 1 and size > 1  # It would pad one side more than the other.
    padding = "SAME"
    if is_tiny or same_is_uneven:
        margins = [[side // 2] * 2 for side in kernel.shape[:2]]
        inputs = tf.pad(inputs, [[0, 0], *margins, [0, 0]])
        padding = "VALID"
    if as_3d:
        volumes, kernel = tf.expand_dims(inputs, 1), tf.expand_dims(kernel, 0)
        outputs = tf.nn.conv3d(volumes, kernel, [1, 1, stride, stride, 1], padding)
    else:
        outputs = tf.nn.conv2d(inputs, kernel, stride, padding)
    if bias is not None:
        outputs = tf.nn.bias_add(outputs, tf.cast(bias, outputs.dtype))
    if activation is not None:
        outputs = activation(outputs)
    return tf.squeeze(outputs, 1) if as_3d else outputs


@keras.saving.register_keras_serializable("official")
class Conv2D(keras.layers.Conv2D):
    """Keras's layer with `padding="same"`, and the same weights, computed by `convolve`.

    Args:
        filters: The number of output channels.
        kernel_size: The side of the kernel.
        **kwargs: As for `keras.layers.Conv2D`.
    """

    def __init__(self, filters: int, kernel_size: int, **kwargs: Any) -> None:
        super().__init__(filters, kernel_size, **{"padding": "same", **kwargs})
        odd = all(side % 2 for side in self.kernel_size)
        plain = self.strides == self.dilation_rate == (1, 1) and self.groups == 1
        self._is_plain = (
            odd and plain and (self.padding, self.data_format) == ("same", "channels_last")
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not self._is_plain:
            return super().call(inputs)
        return convolve(inputs, self.kernel, 1, self.bias, self.activation)

    def as_stock(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        config = self.get_config() | {"kernel_initializer": "zeros"}  # It may be one of ours.
        return stock.apply(keras.layers.Conv2D.from_config(config), self.weights, inputs)

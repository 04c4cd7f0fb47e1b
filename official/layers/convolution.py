"""Two-dimensional convolution that avoids oneDNN's slow cases on a CPU. A GPU takes the plain op.

For a batch of one, TensorFlow pins the kernel of a 2-D convolution to a memory layout for which
oneDNN has, on AVX2, only its reference code, which is some 150 times slower. 3-D convolutions are
spared, and at a depth of one are the same sums at the same speed. So a CPU takes those.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from official.compat import keras_names
from official.layers import stock

__all__ = ["Conv2D", "convolve"]

# oneDNN copies a kernel into a layout of its own at each call. Kernels with this many weights see
# small feature maps, so that copy takes as long as the sums. A matrix product needs none.
_LARGE_KERNEL = 1 << 20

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
    on_cpu = not (_is_2d.get() or tf.config.get_visible_devices("GPU"))
    size, height = kernel.shape[0], inputs.shape[1]

    def finish(outputs: tf.Tensor) -> tf.Tensor:
        if bias is not None:
            outputs = tf.nn.bias_add(outputs, tf.cast(bias, outputs.dtype))
        return outputs if activation is None else activation(outputs)

    if on_cpu and size == 1:  # With a stride, the kernel's gradient would take five times as long.
        inputs, stride = _subsampled(inputs, stride), 1
    if on_cpu and kernel.shape.num_elements() >= _LARGE_KERNEL:
        return _as_matrix_product(inputs, kernel, stride, finish)

    same_is_uneven = stride > 1 and size > 1  # "SAME" would pad one side more than the other.
    # oneDNN takes its reference code for the kernel's gradient if it has to pad so few rows.
    is_tiny = on_cpu and height is not None and height < size
    padding = "SAME"
    if same_is_uneven or is_tiny:
        inputs, padding = _padded(inputs, kernel), "VALID"
    if not on_cpu:
        return finish(tf.nn.conv2d(inputs, kernel, stride, padding))
    volumes, kernel = tf.expand_dims(inputs, 1), tf.expand_dims(kernel, 0)
    outputs = tf.nn.conv3d(volumes, kernel, [1, 1, stride, stride, 1], padding)
    return tf.squeeze(finish(outputs), 1)


def _as_matrix_product(
    inputs: tf.Tensor, kernel: tf.Tensor, stride: int, finish: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Multiplies the kernel with a matrix that has each output pixel's patch as a row (im2col)."""
    rows, columns, channels, filters = kernel.shape
    patches = inputs  # [examples, new height, new width, values of a patch]
    if rows * columns > 1:
        padded, shape = _padded(inputs, kernel), keras.ops.shape(inputs)
        corners = itertools.product(range(rows), range(columns))
        shifted = [tf.slice(padded, [0, top, left, 0], shape) for top, left in corners]
        patches = tf.concat([_subsampled(each, stride) for each in shifted], axis=-1)
    matrix = tf.reshape(patches, [-1, rows * columns * channels])
    outputs = finish(tf.matmul(matrix, tf.reshape(kernel, [-1, filters])))
    return tf.reshape(outputs, [*keras.ops.shape(patches)[:-1], outputs.shape[-1]])


def _subsampled(inputs: tf.Tensor, stride: int) -> tf.Tensor:
    """As `inputs[:, ::stride, ::stride]` for all but NaN. That would copy value by value."""
    return inputs if stride == 1 else tf.nn.max_pool2d(inputs, 1, stride, "VALID")


def _padded(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    margins = [[side // 2] * 2 for side in kernel.shape[:2]]
    return tf.pad(inputs, [[0, 0], *margins, [0, 0]])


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

import numpy as np
import pytest
import tensorflow as tf

from official.layers import convolution
from official.layers.convolution import convolve


@pytest.mark.parametrize("gpus", [[], ["a GPU"]])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
def test_both_paths_are_a_symmetrically_padded_convolution(monkeypatch, gpus, size, stride):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    x, kernel = (tf.random.stateless_normal(s, [0, 0]) for s in ([1, 8, 9, 2], [size, size, 2, 3]))
    margin = [size // 2] * 2
    expected = tf.nn.conv2d(x, kernel, stride, [[0, 0], margin, margin, [0, 0]]) + np.arange(1, 4)
    found = convolve(x, kernel, stride, tf.constant([1.0, 2, 3]), tf.nn.relu)
    np.testing.assert_allclose(found, tf.nn.relu(expected), atol=1e-4)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("sides", [(1, 1), (2, 5), (7, 6)])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_a_cpus_other_ways_have_the_same_gradients(monkeypatch, is_large, sides, size, stride):
    monkeypatch.setattr(convolution, "_LARGE_KERNEL", 0 if is_large else np.inf)
    shapes = [2, *sides, 4], [size, size, 4, 3], [3]
    arguments = [tf.random.stateless_normal(shape, [0, 0]) for shape in shapes]
    margins = [[0, 0], [size // 2] * 2, [size // 2] * 2, [0, 0]]

    def plain(x, kernel, bias):
        return tf.tanh(tf.nn.conv2d(tf.pad(x, margins), kernel, stride, "VALID") + bias)

    @tf.function(input_signature=[tf.TensorSpec(s) for s in ([None] * 3 + [4], *shapes[1:])])
    def of_any_size(x, kernel, bias):
        return convolve(x, kernel, stride, bias, tf.tanh)

    def with_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(arguments)
            outputs = function(*arguments)
        return outputs, *tape.gradient(outputs, arguments)

    for ours in (of_any_size, of_any_size.python_function):
        for found, expected in zip(with_gradients(ours), with_gradients(plain), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_onednn_never_pads_fewer_rows_than_the_kernel_has():
    traced = tf.function(lambda x: convolve(x, tf.ones([3, 3, 4, 4])))
    for rows, padding in ((2, b"VALID"), (3, b"SAME")):
        ops = traced.get_concrete_function(tf.TensorSpec([None, rows, 8, 4])).graph.get_operations()
        assert [op.get_attr("padding") for op in ops if op.type == "Conv3D"] == [padding]

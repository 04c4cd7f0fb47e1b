import numpy as np
import pytest
import tensorflow as tf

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

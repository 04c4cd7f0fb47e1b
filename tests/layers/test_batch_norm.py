import numpy as np
import pytest
import tensorflow as tf

from official.layers import context
from official.layers.batch_norm import BatchNorm


@pytest.mark.parametrize("rows", [9, 7, 4, 2])
def test_each_group_has_its_own_statistics_and_gradient(rows):
    x = tf.random.stateless_normal([rows, 2, 2, 3], [0, rows], 5, 2)
    layer = BatchNorm()
    layer.build(x.shape)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        with context.using(context.Context(None, group_size=3, max_examples=9)) as seen:
            ours = layer(x, training=True) ** 3
        groups = [x[start : start + 3] for start in range(0, rows, 3)]
        moments = [tf.nn.moments(group, [0, 1, 2]) for group in groups]
        normalized = [
            (g - m) / tf.sqrt(v + 1e-5) for g, (m, v) in zip(groups, moments, strict=True)
        ]
        theirs = tf.concat(normalized, 0)
        scale = tf.reduce_sum(3 * theirs**3, [0, 1, 2])
        theirs **= 3
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    np.testing.assert_allclose(tape.gradient(ours, x), tape.gradient(theirs, x), atol=1e-3)
    np.testing.assert_allclose(tape.gradient(ours, layer.gamma.value), scale, atol=1e-2)
    total = seen.totals[id(layer.moving_mean)]
    np.testing.assert_allclose(total[1:] / total[0], tf.reduce_mean(x, [0, 1, 2]), rtol=1e-5)
    assert not layer.moving_mean.numpy().any()  # The step moves it, not the layer.


@pytest.mark.parametrize("shape", [(1, 3), (1, 1, 1, 3)])
def test_a_group_of_one_value_has_no_variance_on_cudnn_either(shape, monkeypatch):
    fused_batch_norm = tf.compat.v1.nn.fused_batch_norm

    def as_cudnn(*args, **kwargs):
        outputs, mean, variance = fused_batch_norm(*args, **kwargs)
        return outputs, mean, variance / 0

    monkeypatch.setattr(tf.compat.v1.nn, "fused_batch_norm", as_cudnn)
    layer = BatchNorm()
    with context.using(context.Context(None, group_size=1, max_examples=1)) as seen:
        layer(tf.ones(shape), training=True)
    assert seen.totals[id(layer.moving_variance)].numpy().tolist() == [1, 0, 0, 0]

"""Whether a layer's loss is a sum or a mean over the examples is read from its graph."""

import numpy as np
import pytest
import tensorflow as tf

from official.engine.tracing.linearity import Linearity

FIGURES = {
    "sum": [
        lambda x: tf.reduce_sum(x**2),
        lambda x: sum([tf.nn.l2_loss(x), 3 * tf.reduce_sum(x[:, 1:])]),
        lambda x: tf.reduce_sum(x) / tf.cast(tf.shape(x)[-1], tf.float32),
        lambda x: tf.reduce_mean(tf.reduce_sum(x, 0)),
        lambda x: tf.reduce_mean(x) * tf.cast(tf.size(x), tf.float32),
    ],
    "mean": [
        lambda x: 1 - tf.reduce_mean(tf.nn.softmax(x)[..., 0]),
        lambda x: tf.reduce_sum(x) / tf.cast(tf.shape(x)[0], tf.float32),
        lambda x: tf.reduce_mean(tf.reshape(x, [-1]) ** 2),
        lambda x: tf.reduce_mean(tf.reduce_max(tf.concat([x, -x], 1), 1)),
    ],
    "coupled": [
        lambda x: tf.reduce_max(x),
        lambda x: tf.reduce_sum(x) + tf.reduce_mean(x),
        lambda x: tf.reduce_sum(x) + 1,
        lambda x: tf.reduce_sum(x) / tf.reduce_sum(x**2),
        lambda x: tf.reduce_sum(x) / tf.cast(tf.shape(x)[0] - 1, tf.float32),
        lambda x: tf.floor(tf.reduce_mean(10 * x)),
    ],
}


@pytest.mark.parametrize(("kind", "figure"), [(k, f) for k in FIGURES for f in FIGURES[k]])
def test_the_kind_in_the_graph_is_the_one_that_numbers_show(kind, figure):
    x = tf.constant(np.random.default_rng(0).random([10, 3], np.float32))
    whole, first, rest = (float(figure(rows)) for rows in (x, x[:4], x[4:]))
    fits = {"sum": first + rest, "mean": 0.4 * first + 0.6 * rest}
    assert next((k for k in fits if abs(fits[k] - whole) < 1e-5), "coupled") == kind

    graph = tf.function(figure, autograph=False).get_concrete_function(tf.TensorSpec([None, 3]))
    assert Linearity().of_figure(graph.outputs[0]) == kind

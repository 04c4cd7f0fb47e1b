"""Which losses and metrics are taken apart, and which get the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, metrics, ops

from official.errors import UserError
from official.keras_fit import examination
from official.keras_fit.batches import Epochs
from official.training.linearity import Linearity
from tests.fitting import programs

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
        lambda x: tf.reduce_mean((x - tf.reduce_mean(x, 0)) ** 2),
        lambda x: tf.reduce_mean(x @ tf.transpose(x)),
        lambda x: tf.reduce_mean(x * tf.roll(x, 1, 0)),
        lambda x: tf.reduce_mean(x * x[::-1]),
        lambda x: tf.reduce_mean(x[1:] * x[:-1]),
        lambda x: tf.reduce_mean(x[:, 0][..., ::2]),
        lambda x: tf.reduce_mean(tf.cumsum(x)),
        lambda x: tf.reduce_mean(tf.nn.softmax(x[:, 0]) ** 2),
        lambda x: tf.reduce_mean(tf.reduce_prod(tf.reshape(x[:, 0], [-1, 2]), 1)),
        lambda x: tf.reduce_mean(x[x > 0.5]),
        lambda x: tf.floor(tf.reduce_mean(10 * x)),
    ],
}


@pytest.mark.parametrize(("kind", "figure"), [(k, f) for k in FIGURES for f in FIGURES[k]])
def test_the_kind_in_the_graph_is_the_one_that_numbers_show(kind, figure):
    x = tf.constant(np.random.default_rng(0).random([10, 3], np.float32))
    whole, first, rest = (float(figure(rows)) for rows in (x, x[:4], x[4:]))
    odd = kind == "coupled" and abs(whole - 0.4 * first - 0.6 * rest) < 1e-6
    if not odd:  # These couple only where a batch is cut at an odd row.
        fits = {"sum": first + rest, "mean": 0.4 * first + 0.6 * rest}
        assert next((k for k in fits if abs(fits[k] - whole) < 1e-5), "coupled") == kind

    graph = tf.function(figure, autograph=False).get_concrete_function(tf.TensorSpec([None, 3]))
    linearity = Linearity([(graph.inputs[0], examination.Kind.ROWS)])
    assert linearity.of_figure(graph.outputs[0]) == kind


def treatment_of(model, x, y, weights=None):
    batch = Epochs((x, y, weights), None, None).first
    examination.build(model, "train", batch.structure, batch.fields)
    return examination.examine(model, "train", batch)[0]


def gathers(loss, metric, shape=(3,), sparse=False):
    model = keras.Sequential([keras.Input(shape), layers.Dense(3, "softmax")])
    model.compile("sgd", loss, weighted_metrics=[metric])
    x = np.random.default_rng(0).random([4, *shape])
    treatment = treatment_of(
        model, x, x.argmax(-1) if sparse else x, np.ones(4)[:, *[None] * (len(shape) - 1)]
    )
    assert not treatment.whole_batch_because
    return treatment.gathers_loss, treatment.gathers_metrics


@pytest.mark.parametrize("shape", [(3,), (2, 2, 3)])
@pytest.mark.parametrize(
    ("loss", "metric"),
    [
        ("mse", "accuracy"),
        ("binary_crossentropy", "binary_accuracy"),
        (losses.CategoricalFocalCrossentropy(label_smoothing=0.1), "mae"),
        (losses.Huber(), "root_mean_squared_error"),
        ("sparse_categorical_crossentropy", "accuracy"),
    ],
)
def test_usual_losses_and_metrics_need_no_gathering(loss, metric, shape):
    assert gathers(loss, metric, shape, sparse="sparse" in str(loss)) == (False, False)


def test_coupled_losses_and_metrics_are_told_apart():
    assert gathers(losses.Dice(), metrics.Precision()) == (True, False)
    assert gathers(losses.Dice(axis=1), programs.WorstError()) == (False, True)


class Adding(layers.Layer):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def call(self, x):
        self.add_loss(self.penalty(x))
        return x


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: Adding(lambda x: ops.mean(x + keras.random.normal(ops.shape(x)))), ""),
        (lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))), ""),
        (lambda: Adding(ops.max), "neither a sum nor a mean"),
        (
            lambda: Adding(lambda x: ops.mean(ops.square(x @ ops.transpose(x)))),
            "mixes the examples",
        ),
        (lambda: layers.Lambda(lambda x: x / ops.max(x)), "mixes the examples"),
        (lambda: layers.BatchNormalization(synchronized=True), "synchronized"),
    ],
)
def test_what_is_coupled_inside_the_model_takes_the_whole_batch_in_one_pass(layer, reason):
    model = keras.Sequential([keras.Input([3]), layers.Dropout(0.3), layers.Dense(3), layer()])
    model.compile("sgd", "mse")
    before = [variable.numpy() for variable in model.variables]
    x = np.random.default_rng(0).normal(size=[16, 3])
    found = treatment_of(model, x, x).whole_batch_because
    assert reason in found and bool(found) == bool(reason)
    np.testing.assert_equal([variable.numpy() for variable in model.variables], before)
    assert len(model.trainable_weights) >= 2


class Shrinking(layers.Dense):
    def call(self, x):
        self.kernel.assign(self.kernel / 2)
        return super().call(x)


class Decorated(layers.Dropout):
    @tf.function
    def call(self, x, training=False):
        return super().call(x, training)


class Looping(layers.Dropout):
    def call(self, x, training=False):
        return ops.map(lambda row: layers.Dropout.call(self, row, training), x)


class Watching(layers.Layer):
    def __init__(self):
        super().__init__()
        self.worst = programs.WorstError()

    def call(self, x):
        self.worst.update_state(x, 0 * x)
        return x


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Shrinking(3), "assigns to a trainable weight"),
        (lambda: Decorated(0.5), "inside a tf.function"),
        (lambda: Looping(0.5), "or a loop"),
        (Watching, "does more than add"),
        (lambda: layers.Lambda(lambda x: x / x.shape[0], (3,)), "batches of any size"),
        (lambda: layers.Dense(3, dtype="float64"), "must be float32"),
    ],
)
def test_what_cannot_be_shared_out_is_refused_and_keras_can_still_train_it(layer, message):
    model = keras.Sequential([keras.Input([3]), layers.Dense(3), layer()])
    model.compile("sgd", "mse")
    x = np.ones([4, 3])
    with pytest.raises(UserError, match=message):
        treatment_of(model, x, x)
    assert np.isfinite(model.train_on_batch(x, x)).all()

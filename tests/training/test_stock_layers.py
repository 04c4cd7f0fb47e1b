"""Keras's own layers in a task."""

import json
import math
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from official import api
from official.api.running import settings_class
from official.errors import UserError
from tests.support import records, run

X = np.random.default_rng(0).normal(size=[40, 3]).astype(np.float32)
ONE_STEP = "--optimizer sgd -lr 0.1 -te 1 -bs 40 --lr_schedule constant"


def train(build, flags, loss="mse", y=X):
    task = api.supervised(build, loss, (X[: len(y)], y), (X[: len(y)], y))
    return run((settings_class(task), task), flags)


def test_batch_norm_and_dropout_train_alike_and_save_on_two_replicas(capsys):
    def build():
        noise = layers.Lambda(lambda x: x + keras.random.normal(ops.shape(x)))
        hidden = [layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(3), noise]
        return keras.Sequential([keras.Input([3]), *hidden])

    one, two = (train(build, f"-bs 40 -te 2 -ng {n} --model_dir run{n}") for n in (1, 2))
    assert (one["weights_sha256"], one["eval"]) == (two["weights_sha256"], two["eval"])
    assert json.loads(Path("run2/config.json").read_text())["settings"]["micro_batch_size"] == 32
    assert "Micro-batches of 32 are part of the recipe" in capsys.readouterr().out
    model = build()
    model.load_weights("run2/model.weights.h5")
    assert model.layers[0].moving_mean.numpy() == pytest.approx((1 - 0.99**2) * X.mean(0), abs=1e-6)


@pytest.mark.slow
def test_a_graph_with_many_variables_has_the_bits_of_one_device(monkeypatch):
    """Swish is among the ops that Grappler would fuse in one layout, and not in another."""

    def build():
        def swish(layer, x):
            return layers.Activation("swish")(layers.BatchNormalization()(layer(x)))

        inputs = keras.Input([3])
        images = layers.Reshape([4, 4, 3])(layers.Dense(48)(inputs))
        x = swish(layers.Conv2D(8, 3, use_bias=False), images)
        x = swish(layers.DepthwiseConv2D(3, padding="same", use_bias=False), x)
        pooled = layers.Conv2D(4, 1, activation="swish")(layers.AveragePooling2D(2)(x))
        x = x * layers.Conv2D(8, 1, activation="sigmoid")(pooled)
        return keras.Model(inputs, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))

    monkeypatch.setattr("official.engine.step._FEW_VARIABLES", 0)
    flags = "--deterministic -bs 6 --micro_batch_size 2 -te 1"
    one, three = (train(build, f"{flags} -ng {n}", y=X[:6]) for n in (1, 3))
    assert one["weights_sha256"] == three["weights_sha256"]


class Penalized(layers.Layer):
    def call(self, x):
        self.add_loss(0.01 * ops.sum(ops.abs(x)))
        self.add_loss(keras.losses.MeanSquaredError()(x, ops.ones_like(x)))
        return x


def test_added_losses_activity_regularizers_and_constraints_are_those_of_keras():
    def build():
        options = {"activity_regularizer": "l2", "kernel_constraint": "non_neg"}
        dense = layers.Dense(3, kernel_initializer="identity", **options)
        return keras.Sequential([keras.Input([3]), dense, Penalized()])

    results = train(build, f"{ONE_STEP} -ng 3 --micro_batch_size 7 --model_dir run")
    ours, theirs = build(), build()
    ours.load_weights("run/model.weights.h5")
    theirs.compile(keras.optimizers.SGD(0.1), "mse")
    theirs.fit(X, X, batch_size=40, verbose=0)
    assert ours.get_weights()[0] == pytest.approx(theirs.get_weights()[0], abs=1e-6)
    assert results["eval"]["loss"] == pytest.approx(theirs.evaluate(X, X, 40, verbose=0), rel=1e-5)


class Spread(layers.Layer):
    def call(self, x):
        self.add_loss(ops.max(x) - ops.min(x))
        return x


def test_an_added_loss_that_couples_examples_needs_a_micro_batch_size():
    def build():
        dense = layers.Dense(3, kernel_initializer="identity")
        return keras.Sequential([keras.Input([3]), dense, Spread()])

    with pytest.raises(UserError, match=r"neither a sum nor a mean.* --micro_batch_size"):
        train(build, ONE_STEP)
    train(build, f"{ONE_STEP} --micro_batch_size 40 --model_dir run")
    [step] = records("run", "train")
    assert step["loss"] == pytest.approx(np.ptp(X), rel=1e-5)


class DropsInALoop(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dropout = layers.Dropout(0.5)

    def call(self, x, training=False):
        def drop(count, x):
            return count + 1, self.dropout(x, training=training)

        return tf.while_loop(lambda count, _: count < 2, drop, (0, x))[1]


def test_a_layer_that_draws_in_a_loop_is_refused():
    def build():
        return keras.Sequential([keras.Input([3]), layers.Dense(3), DropsInALoop()])

    with pytest.raises(UserError, match="A Keras layer draws inside a loop"):
        train(build, ONE_STEP)


class Shifted(layers.Layer):
    def __init__(self, shift, **kwargs):
        super().__init__(**kwargs)
        self.shift = shift

    def call(self, x):
        return x + self.shift.amount


@pytest.mark.parametrize(
    "layer",
    [
        DropsInALoop,
        lambda: Shifted(types.SimpleNamespace(amount=1)),
        lambda: layers.Lambda(lambda x: tf.abs(x)),
    ],
    ids=["no kwargs", "no get_config", "a global name"],
)
def test_a_model_that_keras_cannot_build_from_its_config_is_refused(layer):
    inputs = keras.Input([3])
    model = keras.Model(inputs, layer()(layers.Dense(3)(inputs)))
    with pytest.raises(UserError, match=r"from its config.* Give a function"):
        train(model, ONE_STEP)


def test_supervised_leaves_out_void_labels_and_says_which_optimizer_it_uses(capsys):
    model = keras.Sequential([keras.Input([3]), layers.Dense(2, kernel_initializer="zeros")])
    model.compile(keras.optimizers.RMSprop(0.5))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255)
    results = train(model, "-lr 0 -te 1 -bs 4 -ng 2", loss, np.array([255, 255, 255, 1]))
    assert results["eval"]["loss"] == pytest.approx(math.log(2))
    assert "compiled with RMSprop, but `supervised` trains with adam" in capsys.readouterr().err

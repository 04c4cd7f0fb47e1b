"""What cannot be done is refused with the way forward, and before any worker starts."""

import pickle
import socket

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers

from official import api
from official.errors import RunError, UserError
from official.keras_fit import pool
from official.keras_fit.connection import Connection

X = np.ones([4, 2, 1], np.float32)


class OwnLoop(keras.Sequential):
    def fit(self, x, y):
        return [self.train_on_batch(x, y)]


class OwnFunction(keras.Sequential):
    def make_train_function(self, force=False):
        pass


def compiled(layer=None, kind=keras.Sequential, **options):
    model = kind([keras.Input([2, 1], batch_size=4), layer or layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


def elements(values):
    return tf.data.Dataset.from_tensor_slices((values, values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.fit(compiled(kind=OwnLoop), X, X), "overrides `fit` and does not call"),
        (lambda: api.fit(compiled(kind=OwnFunction), X, X), "Override `train_step` instead"),
        (
            lambda: api.fit(compiled(), X.repeat(2, -1), X),
            "`Sequential.train_step` cannot be traced",
        ),
        (lambda: api.fit(keras.Sequential(), X, X), "Call `model.compile`"),
        (lambda: api.fit(compiled(run_eagerly=True), X, X), "Drop run_eagerly"),
        (lambda: api.fit(compiled(), X, X, learning_rate=1), "no argument 'learning_rate'"),
        (lambda: api.fit(compiled(), X, X, num_workers=0), "at least 1"),
        (lambda: api.fit(compiled(), X, X, batch_size=0), "at least 1"),
        (lambda: api.fit(compiled(), X, X[:3]), "one row an example"),
        (lambda: api.fit(compiled(), [1, 2], [1, 2]), "make arrays of lists"),
        (lambda: api.fit(compiled(), elements([1, 2])), "Batch the dataset"),
        (lambda: api.fit(compiled(), elements(X).batch(5, True)), "has no batch"),
        (lambda: api.fit(compiled(), elements(X).batch(2), X), "should not be passed"),
        (lambda: api.fit(compiled(), elements(X), validation_split=0.5), "arrays only"),
        (
            lambda: api.fit(compiled(), X, X, class_weight={0: 2}, sample_weight=X),
            "no sample weights",
        ),
        (lambda: api.predict(compiled(), tf.ragged.constant([[1], []])), "pad what is ragged"),
        (lambda: api.predict(compiled(), scipy.sparse.eye(4)), "sparse matrices"),
        (lambda: api.evaluate(compiled(), X, X, model_dir="run"), "no argument 'model_dir'"),
    ],
)
def test_mistakes_get_a_message(call, message, monkeypatch):
    monkeypatch.setattr(pool, "WorkerPool", None)
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.slow
def test_what_workers_cannot_do_gets_one_message_before_the_first_step(capfd):
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    class Noting(keras.Sequential):
        def test_step(self, data):
            return super().test_step(data) | {"seen": seen.lookup(tf.constant(1, tf.int64))}

    model = compiled(kind=Noting)
    with pytest.raises(UserError, match=r"LookupTableFindV2.* workers can have no copy"):
        api.fit(model, X, X, validation_data=(X, X), verbose=0, num_workers=2)
    assert model.optimizer.iterations.numpy() == 0
    assert not capfd.readouterr().err


def test_a_draw_that_no_checkpoint_could_resume_is_not_deterministic():
    noisy = layers.Lambda(lambda x: x * tf.random.poisson([], 1.0), output_shape=(2, 1))
    with pytest.raises(UserError, match="RandomPoisson"):
        api.predict(compiled(noisy), X, verbose=0, deterministic=True)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["by zero", "assigns to a variable", "reads a variable"])
def test_an_error_in_the_steps_python_ends_the_call_with_its_message(cause, capfd):
    factor = tf.Variable(1.0)
    python = {
        "by zero": lambda: 1 // 0,
        "assigns to a variable": lambda: factor.assign_add(1.0).numpy(),
        "reads a variable": lambda: model.get_weights()[1],
    }[cause]

    def loss(y, outputs):
        return factor * outputs * tf.reshape(tf.numpy_function(python, [], tf.float32), [])

    model = compiled()
    model.compile("sgd", loss)
    with pytest.raises(RunError, match=cause):
        api.fit(model, X, X, verbose=0, num_gpus=2)
    assert "worker_loop.py" not in capfd.readouterr().err


def test_a_connection_carries_arrays_and_runs_no_code():
    near, far = map(Connection, socket.socketpair())
    arrays = [
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array([b"\xff", "é"], object),
        np.ones([0, 2]),
    ]
    near.send(nest={"a": (None, arrays)})
    np.testing.assert_equal(far.receive(), {"nest": {"a": (None, arrays)}})
    near.send(call=print)
    with pytest.raises(pickle.UnpicklingError, match=r"may not name builtins\.print"):
        far.receive()
    near.close()
    with pytest.raises(OSError):
        far.receive()
    far.close()

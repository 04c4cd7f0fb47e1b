"""What cannot be done is refused with the way forward, and before any worker starts."""

import pickle
import socket
import threading

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers
from official.keras_fit.link import Link

from official import api
from official.errors import UserError
from official.keras_fit import copying, crew

X = np.ones([4, 2, 1], np.float32)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


def compiled(layer=None, kind=keras.Sequential, **options):
    model = kind([keras.Input([2, 1], batch_size=4), layer or layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


def elements(values):
    return tf.data.Dataset.from_tensor_slices((values, values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.fit(compiled(kind=OwnStep), X, X), "overrides `train_step`.*`compute_loss`"),
        (lambda: api.fit(keras.Sequential(), X, X), "Call `model.compile`"),
        (lambda: api.fit(compiled(run_eagerly=True), X, X), "Drop run_eagerly"),
        (lambda: api.fit(compiled(layers.GRU(1, stateful=True)), X, X), "Drop `stateful`"),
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
    monkeypatch.setattr(crew, "Crew", None)
    with pytest.raises(UserError, match=message):
        call()


def test_an_object_that_cannot_be_copied_is_named():
    model = compiled()
    model.lock = threading.Lock()
    with pytest.raises(UserError, match=r"cannot be sent to a worker: .*lock"):
        copying.dump(model, trains=False)


def test_a_link_carries_arrays_and_runs_no_code():
    near, far = map(Link, socket.socketpair())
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

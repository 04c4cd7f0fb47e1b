"""With `max_restarts`, a lost worker changes nothing that the script can see."""

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

from official import api
from official.errors import RunError, UserError
from official.keras_fit import restarts

pytestmark = pytest.mark.slow


def fit(kills_at=(), **flags):
    """The data cannot be read twice, and the step calls Python that counts."""
    keras.utils.set_random_seed(0)
    python_calls, steps = [], []
    others = set(psutil.Process().children())

    def count():
        python_calls.append(1)
        return np.float32(len(python_calls) % 3)

    def shifted(x):
        return x + tf.reshape(tf.numpy_function(count, [], tf.float32), [])

    def after_batch(batch, logs):
        steps.append(logs["loss"])
        model.optimizer.learning_rate = 0.1 / len(steps)
        if len(steps) in kills_at:
            min(set(psutil.Process().children()) - others, key=lambda child: child.pid).kill()

    def batches():
        while True:
            x = np.random.rand(8, 3).astype(np.float32)
            yield x, x.sum(1)

    layers = keras.layers
    hidden = [layers.Lambda(shifted, output_shape=(3,)), layers.Dense(4), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input([3]), *hidden, layers.BatchNormalization()])
    model.add(layers.Dense(1))
    model.compile("adam", "mse")
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)]
    options = {"epochs": 2, "steps_per_epoch": 5, "verbose": 0, "deterministic": True}
    history = api.fit(model, batches(), callbacks=callbacks, **options, **flags)
    assert set(psutil.Process().children()) == others
    return [weight.tolist() for weight in model.get_weights()], history.history, steps, python_calls


def test_a_fit_that_loses_workers_ends_as_an_undisturbed_one(monkeypatch, capsys):
    monkeypatch.setattr(restarts, "_MOST_BYTES", 500)  # So the second start is from later values.
    assert fit(kills_at=(2, 8), num_workers=2, max_restarts=2) == fit()
    assert "Restart 2 of 2." in capsys.readouterr().err


def test_the_restarts_run_out():
    with pytest.raises(RunError, match=r"Worker 0 .*(died|killed)"):
        fit(kills_at=(2, 4), max_restarts=1)


def test_in_a_cluster_the_scheduler_must_restart():
    with pytest.raises(UserError, match="max_restarts needs local workers"):
        fit(max_restarts=1, worker_hosts=["127.0.0.1:1", "127.0.0.1:2"], task_index=1)

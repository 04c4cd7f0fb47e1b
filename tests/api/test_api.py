import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from official import api
from official.api.running import settings_class
from official.engine.tracing import unsupported_layers
from official.errors import UserError
from tests.support import processes, run
from tests.support.processes import PYTHON

X, Y = np.array([[1.0], [2.0], [3.0]]), np.array([2.0, 4.0, 6.0])
ONE_STEP = "--optimizer sgd -lr 0.1 -te 1 --lr_schedule constant --micro_batch_size 2"
# As in a notebook: TensorFlow is already running, and the code is in no file.
NOTEBOOK = """
import json, keras, numpy as np
from official import api

class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

model = keras.Sequential([keras.Input([1]), Twice(), keras.layers.Dense(1)])
model.set_weights([np.zeros([1, 1]), np.zeros([1])])
data = np.array([[1.0], [2.0], [3.0]]), np.array([2.0, 4.0, 6.0])
task = api.supervised(model, "mse", data, data)
recipe = dict(optimizer="sgd", learning_rate=0.1, train_epochs=1, micro_batch_size=1)
runs = [api.run(task, deterministic=True, num_workers=n, **recipe) for n in (1, 2)]
model.load_weights(runs[1]["model_dir"] + "/model.weights.h5")
print(json.dumps([runs, [w.item() for w in model.get_weights()]]))
"""
MODULE_WITH_AN_OP = """
import keras, numpy as np, tensorflow as tf
from official import api

SCALE = tf.constant(2.0) + 1

def build():
    layers = keras.layers
    return keras.Sequential([keras.Input([1]), layers.Lambda(lambda x: SCALE * x), layers.Dense(1)])

def train():
    task = api.supervised(build, "mse", (np.ones([4, 1]), np.ones(4)))
    api.run(task, num_workers=2, train_epochs=1, batch_size=4)
"""


def line():
    return keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])


def run_here(task, *flags):
    return run((settings_class(task), task), *flags)


@pytest.mark.slow
def test_a_built_model_trains_from_a_notebook_on_any_layout(tmp_path):
    (tmp_path / "cell.txt").write_text(NOTEBOOK)
    done = processes.finish(PYTHON, "-c exec(open('cell.txt').read())")
    assert done.status == 0, done.output
    (one, two), weights = json.loads(done.output.splitlines()[-1])
    assert (one["num_replicas"], two["num_replicas"]) == (1, 2)
    assert (one["weights_sha256"], one["eval"]) == (two["weights_sha256"], two["eval"])
    assert weights == pytest.approx([0.1 * 2 * (4 + 16 + 36) / 3, 0.1 * 2 * 4])


def test_files_train_predict_and_export(tmp_path):
    paths = [tmp_path / "in" / f"{i}.txt" for i in range(3)]
    paths[0].parent.mkdir()
    for path, row in zip(paths, X, strict=True):
        np.savetxt(path, row)
    task = api.supervised(
        line,
        keras.losses.MeanSquaredError(),
        (paths, Y),
        (paths, Y),
        metrics={"mae": keras.metrics.mean_absolute_error},
        read=lambda path: np.loadtxt(path, ndmin=1),
    )
    expected = X[:, 0] * 0.2 * 28 / 3 + 0.8
    results = run_here(task, ONE_STEP, "--model_dir run")
    assert results["eval"]["mae"] == pytest.approx(np.abs(expected - Y).mean())
    predictions = run_here(task, "--model_dir run --mode predict --inputs in")["predictions"]
    assert [p["outputs"][0] for p in predictions] == pytest.approx(expected)
    run_here(task, "--model_dir run --mode export --export_dir saved")
    saved = tf.saved_model.load("saved")
    assert saved.serve(X.astype(np.float32)).numpy()[:, 0] == pytest.approx(expected)
    paths[1].write_text("1 2")
    with pytest.raises(UserError, match=r"1.txt has the shape \(2,\), but others \(1,\)"):
        run_here(task, ONE_STEP)


def test_mistakes_get_a_message():
    def batch_mean(targets, outputs):
        return tf.reduce_mean(targets - outputs)

    def ending(layer):
        return keras.Sequential([keras.Input([1]), layer])

    masked = keras.layers.Embedding(4, 1, mask_zero=True)
    for task, message in (
        (api.supervised(line, batch_mean, (X, Y)), "batch_mean gives one number for a whole batch"),
        (api.supervised(line, "mse", (X, Y[:2])), "one row an example"),
        (api.supervised(line, "mse", (["a.png"] * 3, Y)), "For files, give `read`"),
        (api.supervised(lambda: ending(masked), "mse", (X, Y)), "masked outputs"),
        (
            api.supervised(
                line, "mse", ("12", [0, 0]), read=lambda p: [[1], [0.5]][int(p.name) - 1]
            ),
            "2 has float32 values that do not fit",
        ),
    ):
        with pytest.raises(UserError, match=message):
            run_here(task, ONE_STEP)
    with pytest.raises(UserError, match="no setting 'epochs'"):
        api.run(task, epochs=1)
    with pytest.raises(UserError, match="is no task"):
        api.run(line())


def test_stock_layers_that_break_the_promise_are_refused():
    layers = keras.layers

    def check(*hidden):
        unsupported_layers.refuse(keras.Sequential([keras.Input([3, 2], batch_size=1), *hidden]))

    check(layers.BatchNormalization(), layers.LSTM(2, dropout=0.1))
    for layer in (
        layers.LSTM(2, stateful=True),
        layers.BatchNormalization(synchronized=True),
        layers.SpectralNormalization(layers.Dense(1)),
    ):
        with pytest.raises(UserError, match=rf"{layer.name}.* with api\.fit"):
            check(layer)


@pytest.mark.slow
def test_a_module_that_runs_an_op_as_it_loads_trains_on_workers(tmp_path):
    (tmp_path / "network.py").write_text(MODULE_WITH_AN_OP)
    done = processes.finish(PYTHON, "-c __import__('network').train()")
    assert done.status == 0, done.output
    assert "Finished 1 epochs" in done.output

"""The Python programs whose runs are stored. Each trains into `run`, and returns what it reached.

`python programs.py NAME FLAGS_AS_JSON` runs one, with any release, and writes `reached.json`.
"""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from official import api

X = np.float32(np.sin(np.arange(60).reshape(20, 3)))
Y = X.sum(axis=1, keepdims=True)


def network(*middle):
    def dense(units, seed, name, **options):
        first_weights = keras.initializers.GlorotUniform(seed)
        return layers.Dense(units, kernel_initializer=first_weights, name=name, **options)

    hidden = dense(3, 1, "hidden", activation="tanh")
    return keras.Sequential([keras.Input([3]), hidden, *middle, dense(1, 2, "head")], name="net")


def supervised_task():
    return api.supervised(network, "mse", (X[:16], Y[:16]), (X[16:], Y[16:]))


def supervised(**flags):
    recipe = {"batch_size": 6, "train_epochs": 2, "learning_rate": 0.05, "deterministic": True}
    results = api.run(supervised_task(), model_dir="run", **recipe, **flags)
    return {"step": results["step"], "eval": results["eval"]}


def fit_arrays(**flags):
    """It has batch norm, averaged weights, a metric and callbacks with a state."""
    model = network(layers.BatchNormalization())
    model.compile(keras.optimizers.Adam(0.05, use_ema=True), "mse", metrics=["mae"])
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
    ]
    options = {"batch_size": 6, "validation_split": 0.2, "callbacks": callbacks}
    return _fit(model, X, Y, **options, **flags)


def fit_dataset(**flags):
    model = network()
    schedule = keras.optimizers.schedules.CosineDecay(0.1, decay_steps=12)
    model.compile(keras.optimizers.SGD(schedule, momentum=0.5), "mse")
    tf.random.set_seed(None)  # An earlier seed of this process would change the order.
    dataset = tf.data.Dataset.from_tensor_slices((X[:16], Y[:16])).shuffle(16, seed=1).batch(6)
    return _fit(model, dataset, **flags)


class Rows:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return X[index], Y[index]


def fit_source(**flags):
    model = network()
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    return _fit(model, Rows(), batch_size=6, **flags)


def _fit(model, *data, **options):
    history = api.fit(
        model, *data, epochs=4, verbose=0, model_dir="run", deterministic=True, **options
    )
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    return {"history": history.history, "weights": weights.tolist()}


if __name__ == "__main__":
    reached = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
    Path("reached.json").write_text(json.dumps(reached))

"""A Keras script for Slurm. It trains slowly while the file `hold-train` exists."""

import argparse
import time
from pathlib import Path

import keras
import numpy as np

from official import api


def after_batch(batch, logs):
    Path("trains").touch()
    time.sleep(0.5 if Path("hold-train").exists() else 0)


def fit(model_dir):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input([3]), *hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    x = np.random.rand(400, 3)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)]
    flags = {"deterministic": True, "model_dir": model_dir}
    api.fit(model, x, x.sum(1), batch_size=8, epochs=3, callbacks=callbacks, verbose=2, **flags)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model_dir")
    fit(parser.parse_args().model_dir)

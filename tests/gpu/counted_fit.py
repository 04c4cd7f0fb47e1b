"""A fit on two mock GPUs, whose worker prints what has happened on them since its last step."""

import json
import sys
from unittest.mock import patch

import keras
import numpy as np
from keras import layers

from official import api
from official.distribute import launcher
from official.keras_fit import start
from official.keras_fit.worker_loop import WorkerLoop
from tests.gpu import mock


def fit():
    model = keras.Sequential([keras.Input([16, 16, 3])])
    for _ in range(12):
        model.add(layers.Conv2D(4, 3, padding="same", use_bias=False))
        model.add(layers.BatchNormalization())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(3, "softmax"))
    # Keras's own dropout and accuracy make copies on any device.
    model.compile("adam", "sparse_categorical_crossentropy")
    launch = launcher.launch

    def launch_this(command, *given, **named):
        return launch([command[0], "-m", __spec__.name, command[-1]], *given, **named)

    with patch.object(launcher, "launch", launch_this):
        x, y = np.ones([80, 16, 16, 3]), np.zeros(80)
        api.fit(model, x, y, batch_size=16, verbose=0, num_gpus=2, cpu_fallback=False)


def work():
    compute = WorkerLoop._compute

    def compute_and_print(loop, number):
        compute(loop, number)
        print("EVENTS", json.dumps(mock.take_events()), flush=True)

    with patch.object(WorkerLoop, "_compute", compute_and_print):
        start.main()


if __name__ == "__main__":
    work() if sys.argv[1:] else fit()

"""A script that calls `api.fit`, with the flags and exit statuses of a model's command."""

import argparse
import sys

import keras
import numpy as np
from keras import layers

from official import api
from official.errors import RunError


def main() -> None:
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    for name in ("model_dir", "distribution_strategy"):
        parser.add_argument(f"--{name}")
    for name in ("num_gpus", "num_workers", "peer_timeout", "max_train_steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--checkpoint_every_steps", type=int)
    flags = vars(parser.parse_args())

    keras.utils.set_random_seed(0)
    x = np.random.normal(size=[600, 256]).astype(np.float32)
    hidden = [layers.Dense(2048, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input([256]), *hidden, layers.Dense(1)])
    model.compile("adam", "mse")
    try:
        flags |= {"batch_size": 24, "micro_batch_size": 8, "deterministic": True}
        api.fit(model, x, x[:, :1], epochs=1000, validation_split=0.2, verbose=0, **flags)
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.status)


if __name__ == "__main__":
    main()

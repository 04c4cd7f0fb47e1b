"""The memory of `api.fit` on arrays of 4 GB, in the script and in each of three local workers."""

import argparse

import keras
import numpy as np
import psutil

from official import api

EXAMPLES, FEATURES = 250_000, 4_000


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    x = np.ones([EXAMPLES, FEATURES], np.float32)
    model = keras.Sequential([keras.Input([FEATURES]), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), "mse")

    def report(epoch: int, logs: object) -> None:
        script = psutil.Process()
        sizes = [f"{p.memory_info().rss / 1e9:.2f}" for p in (script, *script.children())]
        print(f"Arrays: {x.nbytes / 1e9:.2f} GB; the script: {sizes[0]}; workers: {sizes[1:]}")

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=report)]
    api.fit(model, x, x[:, 0], batch_size=1024, verbose=0, callbacks=callbacks, num_workers=3)


if __name__ == "__main__":
    main()

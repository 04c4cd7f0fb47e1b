"""A user's script. It prints what each host's process has after its calls, as JSON."""

import hashlib
import json
import signal
import sys

import keras
import numpy as np
import psutil
import tensorflow as tf
from keras import layers
from keras.src.applications import efficientnet

from official import api
from official.distribute.resolvers import find_cluster
from tests.fitting import own_steps

SCALE = tf.constant(1.0) / 255  # An op at the top of the module.


def small():
    hidden = [layers.Conv2D(4, 3, 2), layers.BatchNormalization(), layers.SpatialDropout2D(0.2)]
    return keras.Sequential([*hidden, layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")])


def classifier():
    x = np.random.randint(256, size=[22, 32, 32, 3], dtype=np.uint8)
    augment = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomContrast(0.2)]
    model = keras.Sequential([*augment, layers.Lambda(lambda x: x * SCALE), small()])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, x, np.arange(22) % 3


def gan():
    return own_steps.make_gan(), np.random.rand(22, 4, 4, 1), None


def text():
    """It also draws from `tf.random`."""
    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(3,))
    hidden = [layers.Embedding(9, 4, mask_zero=True), layers.LSTM(3, dropout=0.1), noise]
    model = keras.Sequential([*hidden, layers.Dense(1)])
    model.compile("adam", "mse")
    return model, np.random.randint(9, size=[22, 5]), np.random.rand(22)


def efficient_net():
    """Keras's own, cut to two blocks: depthwise kernels, excitation, and a path that is dropped."""
    block = efficientnet.DEFAULT_BLOCKS_ARGS[1] | {"filters_in": 32, "filters_out": 32}
    model = efficientnet.EfficientNet(
        0.25, 1.0, 32, blocks_args=[block], weights=None, input_shape=(32, 32, 3), classes=3
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    return model, np.random.randint(256, size=[22, 32, 32, 3], dtype=np.uint8), np.arange(22) % 3


def kill_a_worker_at(step):
    def kill(batch, logs):
        if batch + 1 == step:
            psutil.Process().children()[-1].send_signal(signal.SIGKILL)

    return keras.callbacks.LambdaCallback(on_train_batch_end=kill)


def main(kill_at=0, also_infers=False, **flags):
    # Only the chief's first weights and data may count.
    cluster = find_cluster()
    is_chief = not (cluster and cluster.index)
    keras.utils.set_random_seed(0 if is_chief else 1)
    model, x, y = classifier()
    calls = []
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: calls.append(epoch))]
    callbacks += [kill_a_worker_at(kill_at)] if kill_at else []
    flags |= {"deterministic": True, "verbose": 0, "batch_size": 6}
    flags.setdefault("micro_batch_size", 2)
    history = api.fit(model, x, y, epochs=2, callbacks=callbacks, **flags)
    weights = b"".join(weight.tobytes() for weight in model.get_weights())
    seen = {"hash": hashlib.sha256(weights).hexdigest(), "history": history.history}
    if also_infers:
        seen["predictions"] = api.predict(model, x[:5], **flags).tolist()
    sys.stdout.write(f"SEEN {json.dumps([seen, calls])}\n")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]) if sys.argv[1:] else {})

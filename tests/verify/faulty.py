"""A small regression with a planted fault: `python -m tests.verify.faulty --fault NAME`."""

import dataclasses
import os

from official.command import cli
from official.training.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class FaultySettings(Settings):
    """Faulty"""

    model = "faulty"
    fault: str = ""
    batch_size: int = 12


def load_task():
    import keras
    import numpy as np
    import tensorflow as tf

    from official.datasets.source import ArraySource
    from official.training.task import Data, Outputs, Task

    def unkeyed(shape):
        def draw():
            return np.random.default_rng().random(shape, np.float32)

        return tf.reshape(tf.numpy_function(draw, [], tf.float32), shape)

    class Faulty(Task):
        @classmethod
        def load_data(cls, settings, known):
            x = np.random.RandomState(0).rand(60, 3).astype(np.float32)
            source = ArraySource(x=x, y=x.sum(1))
            if settings.fault != "augmentation":
                return Data(source, source, "sums")
            return Data(source.map(lambda e, _: e | {"x": e["x"] + unkeyed([3])}), source)

        def build_model(self):
            planted = {
                "dropout": keras.layers.Lambda(lambda x: x * tf.round(unkeyed([8])), (8,)),
                "batch_norm": keras.layers.BatchNormalization(),
                "own_norm": keras.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)),
            }.get(self.settings.fault, keras.layers.Identity())
            first, last = keras.layers.Dense(8, name="first"), keras.layers.Dense(1)
            return keras.Sequential([keras.Input([3]), first, planted, last], name="net")

        def forward(self, batch, training):
            errors = tf.square(self.model(batch["x"], training=training)[:, 0] - batch["y"])
            fault, total = self.settings.fault, tf.reduce_sum(errors)
            if fault == "threads":  # It stands in for a race, which would not show every time.
                total *= float(os.environ.get("TF_NUM_INTEROP_THREADS", 1))
            averages = fault == "mean" or (fault == "eval_mean" and not training)
            # A mean over the labelled examples. Unlike a plain mean, the graph does not betray it.
            mean = total / tf.math.count_nonzero(tf.math.is_finite(batch["y"]), dtype=tf.float32)
            metric = mean if fault == "metric_mean" else total
            return Outputs({"l2": mean if averages else total}, {"m": metric / 99})

    return Faulty


if __name__ == "__main__":
    cli.main(FaultySettings, load_task)

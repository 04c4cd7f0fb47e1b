"""Tiny tasks whose right answers follow from arithmetic."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import ArraySource
from official.training.settings import Settings
from official.training.task import Data, Outputs, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    """Toy"""

    model = "toy"
    batch_size: int = 4
    micro_batch_size: int | None = 1
    train_epochs: int = 1
    optimizer: str = "sgd"
    learning_rate: float = 1.0
    lr_schedule: str = "constant"


class Scalar(keras.Model):
    def __init__(self, start=0.0, regularizer=None):
        super().__init__(name="scalar")
        initializer = keras.initializers.Constant(start)
        self.w = self.add_weight(
            shape=(), initializer=initializer, regularizer=regularizer, name="w"
        )
        self.built = True


def source(**columns):
    return ArraySource(**{name: np.asarray(v, np.float32) for name, v in columns.items()})


def toy(loss, train, eval=None, model=Scalar, metrics=lambda model, batch: {}, **members):
    """Returns classes for `run`. The task class keeps its last instance, and each logged sum."""

    class Toy(Task):
        sums = []  # noqa: RUF012

        @classmethod
        def load_data(cls, settings, known):
            return Data(train, eval, "a toy")

        def build_model(self):
            Toy.last = self
            return model()

        def forward(self, batch, training):
            return Outputs({"toy": loss(self.model, batch)}, metrics(self.model, batch))

        def summarize(self, metrics, examples, records):
            Toy.sums.append(metrics)
            return super().summarize({k: v for k, v in metrics.items() if not v.ndim}, examples, {})

    for name, member in members.items():
        setattr(Toy, name, member)
    return ToySettings, Toy


def given_loss(model, batch):
    return batch["x"] + 0 * model.w


def slope(model, batch):
    return batch["x"] * model.w


def regression(model, batch):
    return tf.square(model.w - batch["x"]) / 2

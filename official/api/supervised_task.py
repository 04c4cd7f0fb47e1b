"""A task from a Keras model, a loss, and inputs with their targets."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from official.api import pairs
from official.datasets.source import Batch
from official.errors import UserError
from official.training.optional_flags import BatchNormFlags
from official.training.settings import Settings
from official.training.task import Data, Endpoint, Facts, Outputs, SavePicture, Task

Score = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # From targets and outputs, a row an example.


def supervised(
    model: keras.Model | Callable[[], keras.Model],
    loss: str | keras.Loss | Score,
    train: pairs.Pair,
    eval: pairs.Pair | None = None,
    *,
    metrics: Mapping[str, Score] | None = None,
    read: pairs.Reader | None = None,
    batch_norm: bool = False,
    name: str = "supervised",
) -> type[Task[Any]]:
    """Returns a task for `run` or `main`.

    Args:
        model: A function that builds the model, or a built model, whose copy then trains.
        loss: A Keras loss, its name, or a function of targets and outputs that gives values for
            each example. They are averaged for each example, and then over the global batch.
        train: Inputs and targets, as arrays with a row for each example.
        eval: The same, for evaluation.
        metrics: Functions like `loss`. The first picks the best checkpoint, by its highest value.
        read: Turns a file into an array. With it, the inputs are paths, read as they are needed.
        batch_norm: Set it if the model has `official.layers.batch_norm.BatchNorm`.
        name: What runs call this model.
    """
    build = _copier(model) if isinstance(model, keras.Model) else model
    loss_of = keras.losses.get(loss)
    loss_of = loss_of.call if isinstance(loss_of, keras.Loss) else loss_of  # Before its reduction.
    scores = dict(metrics or {})
    if not all(callable(s) and not isinstance(s, keras.Metric) for s in scores.values()):
        raise UserError("A metric is a function, such as keras.metrics.binary_accuracy.")

    base: Any = BatchNormFlags if batch_norm else Settings
    kind: Any = dataclasses.dataclass(frozen=True, kw_only=True)(
        type("SupervisedSettings", (base,), {"model": name, "__doc__": name})
    )

    class Supervised(Task[kind]):
        monitor = next(iter(scores), "loss")
        input_suffixes = tuple({Path(path).suffix.lower() for path in train[0]}) if read else ()

        @classmethod
        def load_data(cls, settings: Settings, known: Facts | None) -> Data:
            if settings.data_dir or settings.use_synthetic_data:
                raise UserError(
                    f"{name} has its own data. Drop --data_dir or --use_synthetic_data."
                )
            sources = [None if pair is None else pairs.source(pair, read) for pair in (train, eval)]
            data = Data(sources[0], sources[1], "your files" if read else "your arrays")
            assert data.train is not None
            if not len(data.train):
                return data
            x = data.train.example(tf.constant(0, tf.int64), tf.zeros([2], tf.int64))["x"]
            return dataclasses.replace(data, facts={"shape": list(x.shape), "dtype": x.dtype.name})

        def build_model(self) -> keras.Model:
            network, facts = build(), self.data.facts
            network(tf.zeros([1, *facts["shape"]], facts["dtype"]))  # Makes any missing weights.
            return network

        def forward(self, batch: Batch, training: bool) -> Outputs:
            outputs = tf.cast(self.model(batch["x"], training=training), tf.float32)
            targets = batch["y"]
            if outputs.shape[1:] == [*targets.shape[1:], 1]:  # They would broadcast to a square.
                targets = targets[..., None]
            return Outputs(
                {"supervised": _each(loss_of, targets, outputs)},
                {k: tf.reduce_sum(_each(score, targets, outputs)) for k, score in scores.items()},
            )

        def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
            if read is None:
                raise UserError("Prediction from files needs `read`. Give it to `supervised`.")
            facts = self.data.facts
            x = pairs.read_file(read, file, facts["shape"]).astype(facts["dtype"])
            yield {"outputs": self.serve_graph(x[None]).numpy()[0].tolist()}

        def endpoints(self) -> Mapping[str, Endpoint]:
            spec = tf.TensorSpec([None, *self.data.facts["shape"]], self.data.facts["dtype"])
            return {"serve": (lambda inputs: self.model(inputs), [spec])}

    return Supervised


def _each(score: Score, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """One value for each example."""
    values = tf.cast(score(targets, outputs), tf.float32)
    if not values.shape.rank:
        raise UserError(
            f"{getattr(score, '__name__', score)} gives one number for a whole batch, which would "
            "change with the layout. Return a value for each example."
        )
    return tf.reduce_mean(values, list(range(1, values.shape.rank)))


def _copier(model: keras.Model) -> Callable[[], keras.Model]:
    """Variables must be made in the strategy's scope, so a worker builds the model anew."""
    if not model.built:
        raise UserError("The model has no weights yet. Give it a keras.Input, or call it once.")
    stored, weights = keras.saving.serialize_keras_object(model), model.get_weights()
    stored.pop("compile_config", None)
    classes = {type(layer).__name__: type(layer) for layer in model._flatten_layers()}
    own = {name: kind for name, kind in classes.items() if not kind.__module__.startswith("keras.")}

    def build() -> keras.Model:
        copy = keras.saving.deserialize_keras_object(stored, own)
        copy.set_weights(weights)
        return copy

    return build

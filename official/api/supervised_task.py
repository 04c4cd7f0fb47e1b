"""A task from a Keras model, a loss, and inputs with their targets."""

import contextlib
import dataclasses
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import keras
import numpy as np
import tensorflow as tf

from official.api import pairs
from official.datasets.source import Batch
from official.errors import UserError
from official.internals import keras_hooks
from official.training.optional_flags import BatchNormFlags
from official.training.prediction import Input
from official.training.serving import Serving
from official.training.settings import Settings
from official.training.task import Data, Facts, Outputs, Task

log = logging.getLogger(__name__)

Score = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # From targets and outputs, a row an example.


class _OwnCode(NamedTuple):
    build: Callable[[], keras.Model]
    loss: Score
    metrics: Mapping[str, Score]
    read: pairs.Reader | None


class _Sealed:
    """Reaches a worker as bytes. Unpickling imports the user's modules, which may run an op, and
    none may run before the worker has its strategy.
    """

    def __init__(self, content: _OwnCode | bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sealed, (cloudpickle.dumps(self.open()),)

    def open(self) -> _OwnCode:
        if isinstance(self._content, bytes):
            self._content = _OwnCode(*pickle.loads(self._content))
        return self._content


class _Serving(Serving):
    """Takes arrays like those of training, or files for the user's `read`."""

    def __init__(self, task: Task[Any], read: pairs.Reader | None, suffixes: tuple[str, ...]):
        super().__init__(task)
        self._read_file = read
        self.input_suffixes = suffixes or self.input_suffixes
        self.batch_size = self.settings.recipe_micro_batch_size

    @property
    def input(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, *self.facts["shape"]], self.facts["dtype"], name="inputs")

    def read(self, source: Input) -> np.ndarray:
        if not (self._read_file and isinstance(source, Path)):
            return super().read(source)
        row = tf.TensorSpec(self.facts["shape"], self.facts["dtype"])
        return pairs.read_file(self._read_file, source, row)


def supervised(
    model: keras.Model | Callable[[], keras.Model],
    loss: str | keras.Loss | Score,
    train: pairs.Pair,
    eval: pairs.Pair | None = None,
    *,
    metrics: Mapping[str, Score] | None = None,
    monitor: str = "loss",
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
        metrics: Names, and functions like `loss`.
        monitor: What picks the best checkpoint: the lowest loss or error, or else the highest.
        read: Turns a file into an array. With it, the inputs are paths, read as they are needed.
        batch_norm: Set it if the model has `official.layers.batch_norm.BatchNorm`.
        name: What runs call this model.
    """
    is_built, scores = isinstance(model, keras.Model), metrics or {}
    if not isinstance(scores, Mapping) or not all(map(_is_function, scores.values())):
        raise UserError('Give metrics as functions by name: {"f": keras.metrics.binary_accuracy}.')
    if (watched := monitor) not in ("loss", *scores):
        raise UserError(f"monitor is {monitor!r}.", advice=f"Use one of {['loss', *scores]}.")

    compiled = _compiled_parts(model) if is_built else ""
    void = _ignored_class(loss)
    own = _Sealed(_OwnCode(_copier(model) if is_built else model, _unreduced(loss), scores, read))

    base: Any = BatchNormFlags if batch_norm else Settings
    kind: Any = dataclasses.dataclass(frozen=True, kw_only=True)(
        type("SupervisedSettings", (base,), {"model": name, "__doc__": name})
    )

    suffixes = tuple({Path(path).suffix.lower() for path in train[0]}) if read else ()

    class Supervised(Task[kind]):
        monitor = watched

        @classmethod
        def load_data(cls, settings: Settings, known: Facts | None) -> Data:
            if settings.data_dir or settings.use_synthetic_data:
                raise UserError(
                    f"{name} has its own data.", advice="Drop --data_dir or --use_synthetic_data."
                )
            read = own.open().read
            sources = [None if pair is None else pairs.source(pair, read) for pair in (train, eval)]
            data = Data(sources[0], sources[1], "your files" if read else "your arrays")
            assert data.train is not None
            if not len(data.train):
                return data
            x = data.train.peek(0)["x"]
            return dataclasses.replace(data, facts={"shape": list(x.shape), "dtype": x.dtype.name})

        def build_model(self) -> keras.Model:
            if is_built and self.settings.dtype != "fp32":
                raise UserError(
                    "A built model keeps its own dtype.", advice="Give `model` as a function."
                )
            network, facts = own.open().build(), self.data.facts
            if (unused := compiled or _compiled_parts(network)) and self.settings.mode == "train":
                log.warning(
                    f"The model was compiled with {unused}, but `supervised` trains with "
                    f"{self.settings.optimizer} at {self.settings.learning_rate:g}, and with "
                    "its own loss and metrics. To train it as it was compiled, use `api.fit`."
                )
            _check_outputs(network, tf.zeros([1, *facts["shape"]], facts["dtype"]))
            return network

        def forward(self, batch: Batch, training: bool) -> Outputs:
            outputs = tf.cast(self.model(batch["x"], training=training), tf.float32)
            targets = batch["y"]
            if outputs.shape[1:] == [*targets.shape[1:], 1]:  # They would broadcast to a square.
                targets = targets[..., None]
            _, loss_of, scores, _ = own.open()
            # Keras's loss is zero where the class is ignored.
            losses = _each(loss_of, targets, outputs) if void is None else loss_of(targets, outputs)
            return Outputs(
                {"supervised": losses},
                {k: tf.reduce_sum(_each(score, targets, outputs)) for k, score in scores.items()},
            )

        def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
            return {} if void is None else {"supervised": tf.cast(batch["y"], tf.float32) != void}

        def serving(self) -> Serving:
            return _Serving(self, own.open().read, suffixes)

    return Supervised


def _compiled_parts(model: keras.Model) -> str:
    return type(model.optimizer).__name__ if model.compiled else ""


def _is_function(score: object) -> bool:
    return callable(score) and not isinstance(score, keras.Metric | type)


def _ignored_class(loss: object) -> int | None:
    is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
    return loss.get_config().get("ignore_class") if is_sparse else None  # type: ignore[attr-defined]


def _unreduced(loss: str | keras.Loss | Score) -> Score:
    try:
        found = keras.losses.get(loss)
    except ValueError:
        raise UserError(f"Keras has no loss {loss!r}.", advice="See keras.losses.") from None
    if isinstance(found, keras.Loss) and found.reduction == "sum":
        raise UserError(
            "The loss is averaged over the global batch.", advice='Drop its reduction="sum".'
        )
    return found.call if isinstance(found, keras.Loss) else found


def _check_outputs(network: keras.Model, inputs: tf.Tensor) -> None:
    """Refuses what `fit` would put into the loss and we would not. Also makes missing weights."""
    try:
        outputs = network(inputs)
    except ValueError as error:
        raise UserError(f"The model does not take inputs of {inputs.shape[1:]}: {error}") from None
    for found, what in (
        (tf.nest.is_nested(outputs), "several outputs"),
        (keras_hooks.mask_of(outputs) is not None, "masked outputs"),
    ):
        if found:
            raise UserError(f"The model has {what}.", advice="Use `api.fit`, or write a Task.")


def _each(score: Score, targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """One value for each example."""
    values = score(targets, outputs)
    if keras_hooks.mask_of(values) is not None:
        raise UserError(
            f"{getattr(score, '__name__', score)} masks some values, which would count as zeros.",
            advice="Give the loss as keras.losses.SparseCategoricalCrossentropy, or use `api.fit`.",
        )
    values = tf.cast(values, tf.float32)
    if not values.shape.rank:
        raise UserError(
            f"{getattr(score, '__name__', score)} gives one number for a whole batch, which would "
            "change with the layout.",
            advice="Return a value for each example, or use `api.fit`.",
        )
    return tf.reduce_mean(values, list(range(1, values.shape.rank)))


def _copier(model: keras.Model) -> Callable[[], keras.Model]:
    """Variables must be made in the strategy's scope, so a worker builds the model anew."""
    if not model.built:
        raise UserError(
            "The model has no weights yet.", advice="Give it a keras.Input, or call it once."
        )
    with _reporting_config_errors():
        stored = keras.saving.serialize_keras_object(model)
    weights = model.get_weights()
    stored.pop("compile_config", None)
    classes = {type(layer).__name__: type(layer) for layer in keras_hooks.all_layers(model)}
    own = {name: kind for name, kind in classes.items() if not kind.__module__.startswith("keras.")}

    def build() -> keras.Model:
        with _reporting_config_errors():
            # This is the caller's own model, and no file's, so its Lambda layers may run.
            copy = keras.saving.deserialize_keras_object(stored, own, safe_mode=False)
        copy.set_weights(weights)
        return copy

    return build


@contextlib.contextmanager
def _reporting_config_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, NotImplementedError) as error:
        raise UserError(
            "Keras cannot build the model anew from its config. A layer may lack `get_config` or "
            "`**kwargs`, or be a Lambda that uses global names.",
            advice="Give a function that builds the model, in place of the model.",
        ) from error

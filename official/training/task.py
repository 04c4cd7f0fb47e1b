"""The contract between a model and the shared core: a task returns sums, and the loop divides."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from official.datasets import source
from official.errors import UserError
from official.training import hooks, prediction
from official.training.data import Data, HoldOut
from official.training.serving import Serving
from official.training.settings import Settings

__all__ = ["Batch", "Data", "Endpoint", "Facts", "HoldOut", "Outputs", "SavePicture", "Task"]

S = TypeVar("S", bound=Settings)
Batch = source.Batch  # A source's fields by name, each as [examples, ...].
Facts = hooks.Facts  # What a model must know of its data, as JSON.
SavePicture = prediction.SavePicture  # From a picture and its name's end, to its path.
Endpoint: TypeAlias = hooks.Endpoint  # A function and its signature.


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a micro-batch adds to the whole. Nothing here is averaged.

    Args:
        losses: For each loss term, its sum over the micro-batch, or values that add up to that.
        metrics: Sums over the micro-batch, each of a fixed shape, such as a confusion matrix.
        records: Tensors of [examples, ...], for metrics that are no sums, such as AP. Evaluation
            gathers them; training drops them.
    """

    losses: Mapping[str, tf.Tensor]
    metrics: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    records: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)


class Task(hooks.Hooks, abc.ABC, Generic[S]):
    """A model, its data and its loss, written as if for one device and one batch.

    The first three methods are required. `hooks.py` has further members, all of them optional.

    Args:
        settings: The run's flags, kept as `self.settings`.
        data: What `load_data` returned, kept as `self.data`.
    """

    # The metric that picks the best checkpoint. Higher is better, except for losses and errors.
    monitor: str = "loss"

    def __init__(self, settings: S, data: Data) -> None:
        self.settings = settings
        self.data = data
        self.model = self.build_model()

    @classmethod
    @abc.abstractmethod
    def load_data(cls, settings: S, known: Facts | None) -> Data:
        """Finds the data. Every worker calls this, and must find the same.

        Args:
            settings: The run's flags.
            known: The facts of existing weights, which the data must fit. None for a new run.
        """

    @abc.abstractmethod
    def build_model(self) -> keras.Model:
        """Returns a model whose variables all exist. It is kept as `self.model`."""

    @abc.abstractmethod
    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Runs the model on a micro-batch, in a graph.

        Args:
            batch: The source's fields as [examples, ...], with `id` [examples] and `key`
                [examples, 2]. A field whose size varies is padded with zeros, and its true sizes
                are in `NAME_shape` [examples, rank]. There is at least one row, and all are real.
            training: Whether this is a training step, and not evaluation.
        """

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        """Returns, by loss term, each example's part of what the term is divided by.

        The parts are [examples, ...], and follow from the labels alone. A term that is left out is
        divided by the number of examples.

        Args:
            batch: As for `forward`, but it may have no rows.
        """
        return {}

    def loss_weight(self, term: str) -> float:
        """Returns what a term is multiplied by in the total loss, once it is normalized.

        Args:
            term: A key of `Outputs.losses`.
        """
        return 1.0

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        """Turns global sums into the metrics that are reported, as JSON.

        Args:
            metrics: The totals of `Outputs.metrics`.
            examples: How many examples those cover.
            records: After evaluation, `Outputs.records` and `id` of all examples, ordered by id.
                In training it is empty.
        """
        return {name: float(total) / examples for name, total in metrics.items()}

    def serving(self) -> Serving:
        """Returns how the trained model is used. Prediction and all exports follow from it."""
        raise UserError(
            f"{self.settings.model} has no --mode predict or export.",
            advice="Give its task a `serving()`; docs/task.md shows how.",
        )

    @functools.cached_property
    def serve_graph(self) -> Callable[..., Any]:
        """The first of the `endpoints`, or else `Serving.serve`, as a graph for your own use."""
        if endpoints := self.endpoints():
            function, signature, *_ = next(iter(endpoints.values()))
        else:
            serving = self.serving()
            function, signature = serving.serve, [serving.input]
        return tf.function(function, input_signature=signature, autograph=False)

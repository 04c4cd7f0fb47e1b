"""The contract between a model and the shared core: a task returns sums, and the loop divides."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.datasets.folders import IMAGE_SUFFIXES
from official.datasets.source import Batch, Example, Source
from official.errors import UserError
from official.training.settings import Settings

__all__ = ["Data", "Endpoint", "Facts", "Outputs", "SavePicture", "Task"]

S = TypeVar("S", bound=Settings)
Facts = dict[str, Any]
SavePicture = Callable[[Image.Image, str], str]  # From a picture and its name's end, to its path.
Endpoint = tuple[Callable[..., Any], list[tf.TensorSpec]]


@dataclasses.dataclass(frozen=True)
class Data:
    """A task's examples, and the facts about them that its model is built from."""

    train: Source | None = None
    eval: Source | None = None
    description: str = ""
    facts: Facts = dataclasses.field(default_factory=dict)  # JSON that the run keeps: class names.
    # If `eval` was held out: how, and all the data, for weights that trained on none of it.
    how_split: str = ""
    unsplit: Source | None = None
    extras: Any = None  # Whatever else the task's own evaluation needs.

    def hold_out(self, ids: np.ndarray, how: str) -> "Data":
        """Splits data whose `train` and `eval` are the same examples, by the `ids` to evaluate."""
        assert self.train is not None and self.eval is not None
        train = self.train.select(np.delete(np.arange(len(self.train)), ids))
        how = f"no evaluation split, so {how} are held out"
        return dataclasses.replace(
            self, train=train, eval=self.eval.select(ids), how_split=how, unsplit=self.eval
        )

    def samples(self, count: int) -> Iterator[Example]:
        """The first examples to evaluate, for pictures."""
        if self.eval:
            for index in range(min(count, len(self.eval))):
                yield self.eval.peek(index)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a micro-batch adds to the whole. Nothing here is averaged."""

    losses: Mapping[str, tf.Tensor]  # For each term: its sum, or values that add up to it.
    metrics: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # Sums, any shape.
    records: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)  # A row an example.


class Task(abc.ABC, Generic[S]):
    """A model, its data and its loss, written as if for one device and one batch."""

    # The metric that picks the best checkpoint. Higher is better, except for "loss".
    monitor: ClassVar[str] = "loss"
    # Set it to 1 if examples must be evaluated alone, such as images at their own sizes.
    eval_micro_batch_size: ClassVar[int | None] = None
    # The files that `predict` takes from a folder.
    input_suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES

    def __init__(self, settings: S, data: Data) -> None:
        self.settings = settings
        self.data = data
        self.model = self.build_model()

    @classmethod
    @abc.abstractmethod
    def load_data(cls, settings: S, known: Facts | None) -> Data:
        """Finds the data. `known` are the facts of existing weights, which it must fit."""

    @abc.abstractmethod
    def build_model(self) -> keras.Model:
        """Returns a model whose variables all exist."""

    @abc.abstractmethod
    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Runs the model on a micro-batch. It has at least one row, and no row needs masking."""

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        """For each example, its part of what a loss term is divided by, from the labels alone.

        A term that is left out is divided by the number of examples.
        """
        return {}

    def loss_weight(self, term: str) -> float:
        return 1.0

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        """Turns global sums into figures. `records` come after evaluation only, ordered by id."""
        return {name: float(total) / examples for name, total in metrics.items()}

    def rate_factor(self, variable: keras.Variable) -> float:
        """What the learning rate is multiplied by for this variable."""
        return 1.0

    def decays(self, variable: keras.Variable) -> bool:
        """Whether weight decay applies. Biases and the scales of norms are left out."""
        return len(variable.shape) > 1

    @classmethod
    def pretrained_facts(cls, settings: S) -> Facts:
        """The facts that come with pretrained weights, for using them without training."""
        return {}

    def load_pretrained(self) -> None:
        """Gives a new run its first weights, if the settings name any."""

    def pictures(self) -> Mapping[str, np.ndarray]:
        """Sample pictures for TensorBoard, as uint8 RGB arrays."""
        return {}

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        """Yields the results for a file, as JSON. A "summary" in one is printed, not stored."""
        raise UserError(f"{self.settings.model} has no --mode predict.")

    @functools.cached_property
    def serve_graph(self) -> Callable[..., Any]:
        """The default endpoint as a graph, so that predictions are the SavedModel's."""
        function, signature = next(iter(self.endpoints().values()))
        return tf.function(function, input_signature=signature, autograph=False)

    def endpoints(self) -> Mapping[str, Endpoint]:
        """The functions of the SavedModel, with their signatures. The first is its default."""
        raise UserError(f"{self.settings.model} has no --mode export.")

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
from official.datasets.source import Batch
from official.errors import UserError
from official.layers import stock
from official.training import prediction
from official.training.data import Data, HoldOut
from official.training.drawing import Drawing
from official.training.export import Export
from official.training.prediction import Stages
from official.training.settings import Settings

__all__ = ["Data", "Endpoint", "Facts", "HoldOut", "Outputs", "SavePicture", "Task"]

S = TypeVar("S", bound=Settings)
Facts = dict[str, Any]  # What a model must know of its data, as JSON.
SavePicture = prediction.SavePicture  # From a picture and its name's end, to its path.
Endpoint = tuple[Callable[..., Any], list[tf.TensorSpec]]  # A function and its signature.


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


class Task(abc.ABC, Generic[S]):
    """A model, its data and its loss, written as if for one device and one batch.

    Args:
        settings: The run's flags, kept as `self.settings`.
        data: What `load_data` returned, kept as `self.data`.
    """

    # The metric that picks the best checkpoint. Higher is better, except for "loss".
    monitor: str = "loss"
    # Set it to 1 if examples must be evaluated alone, such as images at their own sizes.
    eval_micro_batch_size: ClassVar[int | None] = None
    # Set it if `forward` applies --enable_xla itself, to those of its parts that XLA can compile.
    compiles_itself: ClassVar[bool] = False
    # The files that `predict` takes from a folder.
    input_suffixes: ClassVar[tuple[str, ...]] = IMAGE_SUFFIXES
    # A dataclass that a run's stored facts must fit. It does not hold for subclasses of the task.
    facts_type: ClassVar[type | None] = None
    # What each output of the exports is, in words, for the JSON beside them.
    output_meanings: ClassVar[Mapping[str, str]] = {}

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

    def rate_factor(self, variable: keras.Variable) -> float:
        """Returns what the learning rate is multiplied by for a variable.

        Args:
            variable: One of the model's trainable variables.
        """
        return 1.0

    def decays(self, variable: keras.Variable) -> bool:
        """Returns whether weight decay applies. By default, biases and norms' scales are exempt.

        Args:
            variable: One of the model's trainable variables.
        """
        return len(variable.shape) > 1

    @classmethod
    def pretrained_facts(cls, settings: S) -> Facts:
        """Returns the facts that come with pretrained weights, for using them without training.

        Args:
            settings: The command's flags.
        """
        return {}

    def load_pretrained(self) -> None:
        """Gives a new run its first weights, if the settings name any."""

    @classmethod
    def draw_example(cls, example: Mapping[str, np.ndarray], facts: Facts) -> Drawing | None:
        """Draws an example with its labels for the contact sheet. By default there is no sheet.

        Args:
            example: From `Data.train` or `Data.eval`.
            facts: Those of the data.
        """
        return None

    def pictures(self) -> Mapping[str, np.ndarray]:
        """Returns sample pictures for TensorBoard by name, as uint8 [height, width, 3]."""
        return {}

    def draw_evaluation(self, evaluation: Mapping[str, Any]) -> Mapping[str, Image.Image]:
        """Returns pictures by name, which are saved beside `results.json` as NAME.png.

        Args:
            evaluation: The losses, and what `summarize` returned.
        """
        return {}

    def predict(self, file: Path, save: SavePicture) -> Iterator[dict[str, Any]]:
        """Yields the results for a file, as JSON. A "summary" in one is printed, not stored.

        Args:
            file: One of the files of --inputs.
            save: Stores a picture, as in `save(image, "mask.png")`, and returns its path.
        """
        raise UserError(f"{self.settings.model} has no --mode predict.")

    def prediction_stages(self) -> Stages | None:
        """Returns `predict` in stages, which lets it work in batches and on images in memory.

        It does not hold for subclasses of the task, since they may have changed what it predicts.
        """
        return None

    @functools.cached_property
    def serve_graph(self) -> Callable[..., Any]:
        """The default endpoint as a graph, so that predictions are the SavedModel's."""
        function, signature = next(iter(self.endpoints().values()))
        return tf.function(function, input_signature=signature, autograph=False)

    def endpoints(self) -> Mapping[str, Endpoint]:
        """Returns the SavedModel's functions with their signatures. The first is its default."""
        raise UserError(f"{self.settings.model} has no --mode export.")

    def bytes_endpoint(self) -> Endpoint | None:
        """Returns the SavedModel's `serve_bytes`, which takes the bytes of image files."""
        return None

    def fixed_size_export(self) -> Export:
        """Returns what ONNX and LiteRT get. By default it is the first of the `endpoints`."""
        function, signature = next(iter(self.endpoints().values()))
        if len(signature) != 1:
            raise UserError(
                f"{self.settings.model} serves {len(signature)} inputs, which only a SavedModel "
                "takes.",
                advice="Drop --export_format.",
            )
        [spec] = signature
        return Export(function, tf.TensorSpec(spec.shape, spec.dtype, spec.name or "inputs"))

    def keras_export(self) -> Export:
        """Returns what `model.keras` gets. By default it is the model, in Keras's own layers."""
        inputs = getattr(self.model, "inputs", None) or []
        if len(inputs) != 1:
            raise UserError(
                f"The model of {self.settings.model} does not start from one keras.Input.",
                advice="Give its task a `keras_export`, or use model.weights.h5.",
            )
        spec = tf.TensorSpec(inputs[0].shape, inputs[0].dtype, name="inputs")
        return Export(self.model, spec, model=stock.copy_of(self.model))

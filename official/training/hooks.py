"""The optional members of a `Task`. Each has a default, and most tasks override none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.training.drawing import Drawing
from official.training.example_report import ExampleReport

Facts = dict[str, Any]
Endpoint: TypeAlias = (
    tuple[Callable[..., Any], list[tf.TensorSpec]]
    | tuple[Callable[..., Any], list[tf.TensorSpec], Sequence[tf.Tensor]]
)


class Hooks:
    """A base of `Task`."""

    # Set it to 1 if examples must be evaluated alone, such as images at their own sizes.
    eval_micro_batch_size: ClassVar[int | None] = None
    # Set it if `forward` applies --enable_xla itself, to those of its parts that XLA can compile.
    compiles_itself: ClassVar[bool] = False
    # A dataclass that a run's stored facts must fit. It does not hold for subclasses of the task.
    facts_type: ClassVar[type | None] = None

    # The optimizer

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

    # Pretrained weights

    @classmethod
    def pretrained_facts(cls, settings: Any) -> Facts:
        """Returns the facts that come with pretrained weights, for using them without training.

        Args:
            settings: The command's flags.
        """
        return {}

    def load_pretrained(self) -> None:
        """Gives a new run its first weights, if the settings name any."""

    # Pictures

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

    def report_examples(self, records: Mapping[str, np.ndarray]) -> ExampleReport | None:
        """Returns a row of scores for each evaluated example. By default there is no such table.

        Args:
            records: As for `summarize`. In a subclass, `forward` may have recorded other things.
        """
        return None

    # A SavedModel's further functions

    def endpoints(self) -> Mapping[str, Endpoint]:
        """Returns functions that a `Serving` cannot describe, such as one of several inputs.

        Each comes with its signature. If it fails on made-up inputs, add a third item: a list of
        tensors to check the export on. Without a `Serving`, the first function is the default,
        and is also what ONNX and LiteRT get.
        """
        return {}

"""The one description of a trained model in use. Prediction and every export follow from it.

    file --read--> array --preprocess--> --infer--> --postprocess--> outputs --report--> JSON
                         `------------------- serve ----------------'

`--mode predict` and `api.load` run the whole line. A SavedModel and an ONNX file hold `serve`. A
LiteRT or Keras file holds the network, and comes with `Standalone` Python for the two other steps.
No export is kept unless it gives the outputs that prediction does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from official import files
from official.datasets.folders import IMAGE_SUFFIXES
from official.datasets.formats import pages
from official.errors import UserError
from official.layers import stock
from official.training import prediction
from official.training.prediction import Input, SavePicture

if TYPE_CHECKING:
    from official.training.task import Task

__all__ = ["ImageServing", "Serving", "Standalone", "Tensors"]

Tensors = dict[str, tf.Tensor]  # Outputs by name, each as [examples, ...].
LONE_OUTPUT = "output_0"  # TensorFlow's name for an output that has none.


class Standalone(NamedTuple):
    """`preprocess` and `postprocess` once more, for a runtime that cannot hold them.

    Args:
        module: It needs only NumPy and Pillow, and is copied beside the export. It has
            `preprocess(image)`, `postprocess(outputs, image)` and an empty dict `PARAMETERS`.
        parameters: JSON, which the copy gets as `PARAMETERS`. The export's JSON has it too.
    """

    module: ModuleType
    parameters: Mapping[str, Any]


class Serving:
    """How a task's model is used after training. As it is, it runs the model on arrays.

    Args:
        task: With its trained weights. Of its data, only the facts are known.
    """

    input_suffixes: tuple[str, ...] = (".npy",)  # The files that are taken from a folder.
    output_meanings: ClassVar[Mapping[str, str]] = {}  # In words, for the JSON beside an export.
    shared_pictures: tuple[str, ...] = ()  # Those that are saved once for all pages of a file.
    batch_size = 4  # The most inputs that prediction runs together.
    tolerance = 1e-3  # How far an export's floats may be off, as a part of the largest or of 1.
    may_loop = True  # It is False for ONNX and LiteRT, whose graphs must not have loops.

    def __init__(self, task: Task[Any]) -> None:
        self.task: Any = task
        self.settings = task.settings
        self.facts = task.data.facts

    @property
    def input(self) -> tf.TensorSpec:
        """The type, the shape and the name of what `serve` takes, as [examples, ...]."""
        inputs = getattr(self.task.model, "inputs", None) or []
        if len(inputs) != 1:
            raise UserError(
                f"The model of {self.settings.model} does not start from one keras.Input.",
                advice="Give its task a `Serving` that has an `input`.",
            )
        return tf.TensorSpec(inputs[0].shape, inputs[0].dtype, name="inputs")

    def pages(self, file: Path) -> Sequence[pages.Page]:
        """Returns the images of a file that may hold several. Without any, it is read whole."""
        return ()

    def read(self, source: Input) -> np.ndarray:
        """Returns one row of `input`, from a file, one of its `pages`, or an array in memory."""
        if not isinstance(source, np.ndarray):
            with pages.reporting_read_errors(source), files.open_bytes(str(source)) as file:
                source = np.load(file, allow_pickle=False)
        return prediction.as_row_of(self.input, np.asarray(source), "The array")

    def preprocess(self, inputs: tf.Tensor) -> tf.Tensor:
        """Turns `input` into what `infer` takes."""
        return inputs

    def infer(self, prepared: tf.Tensor) -> Tensors:
        """Runs the model."""
        return by_name(self.task.model(prepared))

    def postprocess(self, outputs: Tensors, inputs: tf.Tensor) -> Tensors:
        """Relates the outputs of `infer` to the `inputs`, as by scaling boxes to their size."""
        return outputs

    def serve(self, inputs: tf.Tensor) -> Tensors:
        """The three steps together. Override it only to do them in less memory."""
        return self.postprocess(self.infer(self.preprocess(inputs)), inputs)

    def report(
        self, array: np.ndarray, outputs: Mapping[str, np.ndarray], save: SavePicture
    ) -> dict[str, Any]:
        """Returns an input's entry in `predictions.json`. A "summary" is printed, not stored.

        Args:
            array: What `read` returned.
            outputs: Its rows of what `serve` returns.
            save: Stores a picture, as in `save(image, "mask.png")`, and returns its path.
        """
        if list(outputs) == [LONE_OUTPUT]:
            return {"outputs": _as_json(outputs[LONE_OUTPUT])}
        return {name: _as_json(values) for name, values in outputs.items()}

    def keras_model(self) -> keras.Model:
        """Returns the network for `model.keras`. It takes what `preprocess` returns."""
        return stock.copy_of(self.task.model)

    def standalone(self) -> Standalone | None:
        """Returns None if LiteRT and Keras need no Python beside them."""
        return None

    def examples(self) -> Sequence[np.ndarray] | None:
        """Returns rows of `input` to check an export on. By default they are made up."""
        return None


class ImageServing(Serving):
    """A `Serving` for images of any size. Its SavedModel also takes the bytes of image files."""

    input_suffixes: tuple[str, ...] = IMAGE_SUFFIXES

    @property
    def input(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, None, None, 3], tf.uint8, name="images")

    def read(self, source: Input) -> np.ndarray:
        assert not isinstance(source, pages.Page)
        return prediction.read_rgb(source, self.facts, self.settings.folder_flags.convert_images)

    def in_one_shape(self, outputs: Tensors) -> Tensors:
        """For `serve_bytes`: gives one image's outputs shapes that do not depend on its size."""
        return outputs


def by_name(outputs: Any) -> dict[str, Any]:
    """Names the outputs as a SavedModel's signature does."""
    if isinstance(outputs, dict):
        return dict(outputs)
    return {f"output_{index}": value for index, value in enumerate(tf.nest.flatten(outputs))}


def _as_json(values: np.ndarray) -> Any:
    if values.dtype.kind in "OS":  # TensorFlow's strings are bytes.
        values = np.char.decode(values.astype(bytes), "utf-8", "backslashreplace")
    return values.tolist()

"""How each format of one file is made, and how its own runtime runs it."""

import abc
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from official import internals
from official.internals import keras_hooks
from official.serving.predicting import Arrays, as_arrays
from official.training.export import Export
from official.training.serving import by_name

log = logging.getLogger(__name__)

_ONNX_OPSET = 18

Runner = Callable[[np.ndarray], Arrays]  # From a batch to its outputs.


class Format(abc.ABC):
    name: ClassVar[str]  # As --export_format has it.
    file_name: ClassVar[str]
    can_resize: ClassVar[bool]  # Whether it has the ops to resize images as Pillow does.

    @abc.abstractmethod
    def convert(self, export: Export) -> bytes:
        """Returns the file's content."""

    @abc.abstractmethod
    def open(self, path: Path) -> Runner:
        """Opens the file as its users will."""


class Onnx(Format):
    name = "onnx"
    file_name = "model.onnx"
    can_resize = True

    def convert(self, export: Export) -> bytes:
        import tf2onnx

        # It only logs an op that it cannot convert. The runtime then names that op.
        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_function(graph_of(export), [export.input], _ONNX_OPSET)
        return model.SerializeToString()

    def open(self, path: Path) -> Runner:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        input_name = session.get_inputs()[0].name
        names = [output.name for output in session.get_outputs()]
        return lambda batch: dict(zip(names, session.run(None, {input_name: batch}), strict=True))


class LiteRt(Format):
    name = "litert"
    file_name = "model.tflite"
    can_resize = False

    def convert(self, export: Export) -> bytes:
        """By default the converter takes built-in ops only."""
        with internals.replaced(tf, ensure_shape=_reshape):
            graph = graph_of(export).get_concrete_function()
        owner = tf.Module()  # Without one, the file would have no signature, and so no names.
        owner.variables_of_graph = list(graph.variables)
        return tf.lite.TFLiteConverter.from_concrete_functions([graph], owner).convert()

    def open(self, path: Path) -> Runner:
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(model_path=str(path)).get_signature_runner()
        [name] = runner.get_input_details()
        return lambda batch: runner(**{name: batch})


class Keras(Format):
    name = "keras"
    file_name = "model.keras"
    can_resize = False

    def convert(self, export: Export) -> bytes:
        assert export.model is not None
        classes = {type(layer) for layer in keras_hooks.all_layers(export.model)}
        if own := sorted(c.__name__ for c in classes if not c.__module__.startswith("keras.")):
            log.warning(f"It opens only where these layers are defined: {', '.join(own)}.")
        return keras_hooks.as_keras_file(export.model)

    def open(self, path: Path) -> Runner:
        model = keras.saving.load_model(path, compile=False)
        return lambda batch: as_arrays(model(batch))


FORMATS = {form.name: form for form in (Onnx(), LiteRt(), Keras())}


def graph_of(export: Export) -> Any:
    """The export's function with named outputs. Strings are left out, since LiteRT has none."""

    def named(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = by_name(export.function(inputs))
        return {name: values for name, values in outputs.items() if values.dtype != tf.string}

    return tf.function(named, input_signature=[export.input], autograph=False)


def _reshape(ensure_shape: Any, tensor: tf.Tensor, shape: Any, name: str | None = None) -> Any:
    """LiteRT lacks `tf.ensure_shape`. A reshape tells its converter the same sizes."""
    known = tensor.shape.merge_with(shape)
    sizes = [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(known)]
    return tf.reshape(tensor, sizes, name)

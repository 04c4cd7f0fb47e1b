"""How each format of one file is made, and how its own runtime runs it."""

import abc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.errors import UserError
from official.internals import keras_hooks
from official.serving import hooks
from official.serving.checking import Arrays, as_arrays, by_name
from official.training.export import Export
from official.training.task import Task

log = logging.getLogger(__name__)

_ONNX_OPSET = 18


class Format(abc.ABC):
    name: str  # As --export_format has it.
    file_name: str

    def export_of(self, task: Task[Any]) -> Export:
        return hooks.call(task, "fixed_size_export")

    @abc.abstractmethod
    def convert(self, export: Export) -> bytes:
        """Returns the file's content."""

    @abc.abstractmethod
    def run(self, path: Path, inputs: np.ndarray) -> Arrays:
        """Opens the file as its users will, and returns its outputs."""


class Onnx(Format):
    name = "onnx"
    file_name = "model.onnx"

    def convert(self, export: Export) -> bytes:
        import tf2onnx

        # It only logs an op that it cannot convert. The runtime then names that op.
        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_function(_graph(export), [export.input], _ONNX_OPSET)
        return model.SerializeToString()

    def run(self, path: Path, inputs: np.ndarray) -> Arrays:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = session.run(None, {session.get_inputs()[0].name: inputs})
        return {o.name: array for o, array in zip(session.get_outputs(), outputs, strict=True)}


class LiteRt(Format):
    name = "litert"
    file_name = "model.tflite"

    def convert(self, export: Export) -> bytes:
        """By default the converter takes built-in ops only."""
        graph = _graph(export).get_concrete_function()
        owner = tf.Module()  # Without one, the file would have no signature, and so no names.
        owner.variables_of_graph = list(graph.variables)
        return tf.lite.TFLiteConverter.from_concrete_functions([graph], owner).convert()

    def run(self, path: Path, inputs: np.ndarray) -> Arrays:
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(model_path=str(path)).get_signature_runner()
        [name] = runner.get_input_details()
        return runner(**{name: inputs})


class Keras(Format):
    name = "keras"
    file_name = "model.keras"

    def export_of(self, task: Task[Any]) -> Export:
        if getattr(task.settings, "tta_flip", False):
            raise UserError(
                "A Keras model is the network alone, without mirroring.",
                advice="Give --notta_flip.",
            )
        return hooks.call(task, "keras_export")

    def convert(self, export: Export) -> bytes:
        assert export.model is not None
        classes = {type(layer) for layer in keras_hooks.all_layers(export.model)}
        if own := sorted(c.__name__ for c in classes if not c.__module__.startswith("keras.")):
            log.warning(f"It opens only where these layers are defined: {', '.join(own)}.")
        return keras_hooks.as_keras_file(export.model)

    def run(self, path: Path, inputs: np.ndarray) -> Arrays:
        return as_arrays(keras.saving.load_model(path, compile=False)(inputs))


FORMATS = {form.name: form for form in (Onnx(), LiteRt(), Keras())}


def _graph(export: Export) -> Any:
    def named(inputs: tf.Tensor) -> Mapping[str, tf.Tensor]:
        return by_name(export.function(inputs))

    return tf.function(named, input_signature=[export.input], autograph=False)

"""What all image classifiers share after training: prediction in batches, and exports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.layers import convolution, stock
from official.training import classification, export, prediction
from official.training.export import Export
from official.training.prediction import Input, Stages
from official.training.task import Endpoint, SavePicture, Task

__all__ = ["OUTPUT_MEANINGS", "bytes_endpoint", "fixed_size_export", "keras_export", "stages"]

# For `Task.output_meanings`.
OUTPUT_MEANINGS = {
    "probabilities": "For each of class_names.",
    "index": "The likeliest of class_names.",
    "label": "That one's name.",
    "logits": "For each of class_names. Their softmax gives probabilities.",
}

_CPU_BATCH, _GPU_BATCH = 8, 64  # In prediction. A CPU's feature maps should fit its cache.
_TensorFunction = Callable[[tf.Tensor], tf.Tensor]


def stages(task: Task[Any], prepare: _TensorFunction, logits_of: _TensorFunction) -> Stages:
    """Returns `classification.predict` in stages, for `Task.prediction_stages`.

    Args:
        task: Its facts have "class_names".
        prepare: From uint8 [examples, any height, any width, 3] to images of the model's size.
        logits_of: From those, as float32, to [examples, classes].
    """
    facts = task.data.facts
    any_images = tf.TensorSpec([None, None, None, 3], tf.uint8)
    prepare_graph = tf.function(prepare, input_signature=[any_images], autograph=False)
    prepared = prepare_graph.get_concrete_function().structured_outputs

    def read(image: Input) -> np.ndarray:
        with tf.device("CPU"):
            return prepare_graph(prediction.read_rgb(image, facts)[None]).numpy()[0]

    def classify(images: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(tf.cast(logits_of(tf.cast(images, tf.float32)), tf.float32))

    def classify_in_2d(images: tf.Tensor) -> tf.Tensor:
        """TensorFlow fuses more ops with 2-D convolutions, but one image may make them slow."""
        with convolution.in_2d():
            return classify(images)

    signature = [tf.TensorSpec(prepared.shape, prepared.dtype)]
    for_one = tf.function(classify, input_signature=signature, autograph=False)
    for_several = tf.function(classify_in_2d, input_signature=signature, autograph=False)

    def run(images: np.ndarray) -> tf.Tensor:
        return for_one(images) if len(images) == 1 else for_several(images)

    def report(image: np.ndarray, probabilities: np.ndarray, save: SavePicture) -> dict[str, Any]:
        return classification.report(probabilities, facts["class_names"])

    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    return Stages(read, run, report, batch_size=_GPU_BATCH if on_gpu else _CPU_BATCH)


def fixed_size_export(
    logits_of: _TensorFunction, shape: Sequence[int], preprocessing: Mapping[str, Any]
) -> Export:
    """Returns `classification.answer` without its strings, for `Task.fixed_size_export`.

    Args:
        logits_of: From float32 pixels to logits.
        shape: The height, width and channels of an image.
        preprocessing: What a caller must do to an image first.
    """

    def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return classification.numeric_answer(logits_of(tf.cast(images, tf.float32)))

    return Export(classify, tf.TensorSpec([None, *shape], tf.uint8, name="images"), preprocessing)


def keras_export(model: keras.Model, preprocessing: Mapping[str, Any]) -> Export:
    """Returns a network in Keras's own layers, for `Task.keras_export`.

    Args:
        model: From pixels to logits.
        preprocessing: What a caller must do to an image first.
    """
    images = tf.TensorSpec(model.input_shape, name="images")
    return Export(lambda x: {"logits": model(x)}, images, preprocessing, model=stock.copy_of(model))


def bytes_endpoint(
    task: Task[Any], prepare: _TensorFunction, logits_of: _TensorFunction
) -> Endpoint:
    """Returns an endpoint from the bytes of image files, of any sizes, to `classification.answer`.

    Args:
        task: As for `stages`.
        prepare: Likewise.
        logits_of: Likewise.
    """

    def prepare_one(image: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"pixels": tf.cast(prepare(image[None])[0], tf.float32)}

    prepare_all, signature = export.for_encoded_images(prepare_one)

    def serve_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = logits_of(prepare_all(image_bytes)["pixels"])
        return classification.answer(logits, task.data.facts["class_names"])

    return serve_bytes, signature

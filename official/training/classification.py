"""What all image classifiers share: their labels, loss, metrics and predictions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.layers import stock
from official.training import export, prediction
from official.training.drawing import Drawing, as_picture
from official.training.export import Export
from official.training.prediction import Input, Stages
from official.training.task import Endpoint, Facts, Outputs, SavePicture, Task

__all__ = [
    "OUTPUT_MEANINGS",
    "TOP",
    "answer",
    "bytes_endpoint",
    "draw",
    "fixed_size_export",
    "keras_export",
    "normalizers",
    "outputs",
    "predict",
    "records",
    "stages",
    "with_mirror_image",
]

TOP = 5  # How many classes top-5 accuracy and predictions take.
# For `Task.output_meanings`.
OUTPUT_MEANINGS = {
    "probabilities": "For each of class_names.",
    "index": "The likeliest of class_names.",
    "label": "That one's name.",
    "logits": "For each of class_names. Their softmax gives probabilities.",
}

_CPU_BATCH, _GPU_BATCH = 8, 64  # In prediction. A CPU's feature maps should fit its cache.
_TensorFunction = Callable[[tf.Tensor], tf.Tensor]


def outputs(
    logits: tf.Tensor,
    labels: tf.Tensor,
    smoothing: float = 0,
    top5: bool = False,
    targets: tf.Tensor | None = None,
    weights: Sequence[float] | None = None,
) -> Outputs:
    """Returns each example's "cross_entropy", and the count of right answers as "accuracy".

    Args:
        logits: [examples, classes].
        labels: Integers [examples].
        smoothing: The part of each target that is spread evenly over all classes.
        top5: Also counts "top5_accuracy".
        targets: Probabilities [examples, classes], if the loss is not to take the labels.
        weights: Each class's weight in the loss. `normalizers` gives what goes with them.
    """
    logits = tf.cast(logits, tf.float32)
    classes = logits.shape[-1]
    one_hot = tf.one_hot(labels, classes)
    targets = one_hot if targets is None else targets
    if weights:  # TensorFlow's gradient is right only for targets that add up to 1.
        example_weights = tf.reduce_sum(targets * weights, axis=1)
        targets = tf.math.divide_no_nan(targets * weights, example_weights[:, None])
    smoothed = targets * (1 - smoothing) + smoothing / classes
    losses = tf.nn.softmax_cross_entropy_with_logits(smoothed, logits)
    if weights:
        losses *= example_weights

    ranks = _ranks(logits, one_hot)
    metrics = {"accuracy": tf.math.count_nonzero(ranks == 1)}
    if top5:
        metrics["top5_accuracy"] = tf.math.count_nonzero(ranks <= TOP)
    return Outputs({"cross_entropy": losses}, metrics)


def normalizers(labels: tf.Tensor, weights: Sequence[float]) -> dict[str, tf.Tensor]:
    """Has the loss divided by the examples' weights, for `Task.normalizers`.

    Args:
        labels: Integers [examples].
        weights: Each class's weight.
    """
    return {"cross_entropy": tf.gather(tf.constant(weights, tf.float32), labels)}


def records(logits: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns each example's "label", its "predicted" class, and that one's "probability".

    Args:
        logits: [examples, classes].
        labels: Integers [examples].
    """
    logits, labels = tf.cast(logits, tf.float32), tf.cast(labels, tf.int64)
    one_hot = tf.one_hot(labels, logits.shape[-1])
    best_other = tf.argmax(tf.where(one_hot > 0, -np.inf, logits), axis=1)
    predicted = tf.where(_ranks(logits, one_hot) == 1, labels, best_other)
    probability = tf.reduce_max(tf.nn.softmax(logits), axis=1)
    return {"label": labels, "predicted": predicted, "probability": probability}


def _ranks(logits: tf.Tensor, one_hot: tf.Tensor) -> tf.Tensor:
    """1 if the label is the likeliest. Ties and NaN count against it, as of constant logits."""
    label_logits = tf.reduce_sum(one_hot * logits, axis=1, keepdims=True)
    return tf.math.count_nonzero(~(logits < label_logits), axis=1)


def with_mirror_image(model: Callable[[tf.Tensor], tf.Tensor], pixels: tf.Tensor) -> tf.Tensor:
    """Returns the mean of the logits of images and of their mirror images.

    Args:
        model: From pixels to logits.
        pixels: float [examples, height, width, channels].
    """
    return (model(pixels) + model(tf.reverse(pixels, axis=[2]))) / 2


def answer(logits: tf.Tensor, class_names: Sequence[str]) -> dict[str, tf.Tensor]:
    """Returns a SavedModel's "probabilities", and the likeliest class as "index" and "label".

    Args:
        logits: [examples, classes].
        class_names: The name of each class.
    """
    numbers = _numeric_answer(logits)
    return {**numbers, "label": tf.gather(class_names, numbers["index"])}


def _numeric_answer(logits: tf.Tensor) -> dict[str, tf.Tensor]:
    probabilities = tf.nn.softmax(tf.cast(logits, tf.float32))
    return {"probabilities": probabilities, "index": tf.argmax(probabilities, axis=1)}


def draw(example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
    """Shows an image above its label, for `Task.draw_example`.

    Args:
        example: It has "image" and "label".
        facts: They have "class_names".
    """
    label = int(example["label"])
    name = facts["class_names"][label]
    return Drawing(as_picture(example["image"]), name if name == str(label) else f"{label}: {name}")


def predict(task: Task[Any], file: Path) -> dict[str, Any]:
    """Returns the likeliest classes of an image file as "top", with a "summary" to print.

    Args:
        task: Its default endpoint returns `answer`, and its facts have "class_names".
        file: An image.
    """
    image = prediction.read_rgb(file, task.data.facts)
    probabilities = task.serve_graph(image[None])["probabilities"].numpy()[0]
    return _report(probabilities, task.data.facts["class_names"])


def stages(task: Task[Any], prepare: _TensorFunction, logits_of: _TensorFunction) -> Stages:
    """Returns `predict` in stages, for `Task.prediction_stages`.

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

    @tf.function(input_signature=[tf.TensorSpec(prepared.shape, prepared.dtype)], autograph=False)
    def run(images: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(tf.cast(logits_of(tf.cast(images, tf.float32)), tf.float32))

    def report(image: np.ndarray, probabilities: np.ndarray, save: SavePicture) -> dict[str, Any]:
        return _report(probabilities, facts["class_names"])

    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    return Stages(read, run, report, batch_size=_GPU_BATCH if on_gpu else _CPU_BATCH)


def _report(probabilities: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    likeliest = np.argsort(-probabilities, kind="stable")[:TOP]
    top = [
        {"index": int(i), "label": names[i], "probability": float(probabilities[i])}
        for i in likeliest
    ]
    summary = ", ".join(f"{entry['label']} ({entry['probability']:.1%})" for entry in top[:3])
    return {"top": top, "summary": summary}


def fixed_size_export(
    logits_of: _TensorFunction, shape: Sequence[int], preprocessing: Mapping[str, Any]
) -> Export:
    """Returns `answer` without its strings, for `Task.fixed_size_export`.

    Args:
        logits_of: From float32 pixels to logits.
        shape: The height, width and channels of an image.
        preprocessing: What a caller must do to an image first.
    """

    def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return _numeric_answer(logits_of(tf.cast(images, tf.float32)))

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
    """Returns an endpoint from the bytes of image files, of any sizes, to `answer`.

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
        return answer(logits, task.data.facts["class_names"])

    return serve_bytes, signature

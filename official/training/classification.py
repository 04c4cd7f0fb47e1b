"""What all image classifiers share: their labels, loss, metrics and predictions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.training.drawing import Drawing, as_picture
from official.training.task import Facts, Outputs

__all__ = [
    "TOP",
    "answer",
    "draw",
    "normalizers",
    "outputs",
    "records",
    "with_mirror_image",
]

TOP = 5  # How many classes top-5 accuracy and predictions take.
_MOST_CLASSES_RECORDED = 100  # With ImageNet's 1,000, each evaluation would gather 200 MB.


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

    The true class has "label_probability". Up to 100 classes, "probabilities" has those of all.

    Args:
        logits: [examples, classes].
        labels: Integers [examples].
    """
    logits, labels = tf.cast(logits, tf.float32), tf.cast(labels, tf.int64)
    one_hot = tf.one_hot(labels, logits.shape[-1])
    best_other = tf.argmax(tf.where(one_hot > 0, -np.inf, logits), axis=1)
    predicted = tf.where(_ranks(logits, one_hot) == 1, labels, best_other)
    probabilities = tf.nn.softmax(logits)
    recorded = {
        "label": labels,
        "predicted": predicted,
        "probability": tf.reduce_max(probabilities, axis=1),
        "label_probability": tf.reduce_sum(probabilities * one_hot, axis=1),
    }
    if logits.shape[-1] <= _MOST_CLASSES_RECORDED:
        recorded["probabilities"] = probabilities
    return recorded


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
    """Returns the "probabilities", and the likeliest class as "index" and "label".

    Args:
        logits: [examples, classes].
        class_names: The name of each class.
    """
    probabilities = tf.nn.softmax(tf.cast(logits, tf.float32))
    index = tf.argmax(probabilities, axis=1)
    return {"probabilities": probabilities, "index": index, "label": tf.gather(class_names, index)}


def draw(example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
    """Shows an image above its label, for `Task.draw_example`.

    Args:
        example: It has "image" and "label".
        facts: They have "class_names".
    """
    label = int(example["label"])
    name = facts["class_names"][label]
    return Drawing(as_picture(example["image"]), name if name == str(label) else f"{label}: {name}")


def report(probabilities: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """An image's entry in `predictions.json`, from its probabilities [classes]."""
    likeliest = np.argsort(-probabilities, kind="stable")[:TOP]
    top = [
        {"index": int(i), "label": names[i], "probability": float(probabilities[i])}
        for i in likeliest
    ]
    summary = ", ".join(f"{entry['label']} ({entry['probability']:.1%})" for entry in top[:3])
    return {"top": top, "summary": summary}

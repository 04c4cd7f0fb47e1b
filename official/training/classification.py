"""What all image classifiers share: their labels, loss, metrics and predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets import images
from official.training.task import Outputs, Task

TOP = 5


def outputs(
    logits: tf.Tensor, labels: tf.Tensor, smoothing: float = 0, top5: bool = False
) -> Outputs:
    """Cross-entropy for each example, and counts of right answers."""
    logits, classes = tf.cast(logits, tf.float32), logits.shape[-1]
    truth = tf.one_hot(labels, classes)
    losses = tf.nn.softmax_cross_entropy_with_logits(
        truth * (1 - smoothing) + smoothing / classes, logits
    )
    # A tie counts against the label, so that constant logits are never right.
    true_logits = tf.reduce_sum(truth * logits, axis=1, keepdims=True)
    places = tf.math.count_nonzero(~(logits < true_logits), axis=1)
    metrics = {"accuracy": tf.math.count_nonzero(places == 1)}
    if top5:
        metrics["top5_accuracy"] = tf.math.count_nonzero(places <= TOP)
    return Outputs({"cross_entropy": losses}, metrics)


def answer(logits: tf.Tensor, class_names: Sequence[str]) -> dict[str, tf.Tensor]:
    """What a SavedModel returns."""
    probabilities = tf.nn.softmax(tf.cast(logits, tf.float32))
    index = tf.argmax(probabilities, axis=1)
    return {"probabilities": probabilities, "index": index, "label": tf.gather(class_names, index)}


def predict(task: Task[Any], file: Path) -> dict[str, Any]:
    """Returns the likeliest classes of an image file."""
    probabilities = task.serve_graph(images.read_rgb(file)[None])["probabilities"].numpy()[0]
    names = task.data.facts["class_names"]
    top = [
        {"index": int(i), "label": names[i], "probability": float(probabilities[i])}
        for i in np.argsort(-probabilities, kind="stable")[:TOP]
    ]
    summary = ", ".join(f"{entry['label']} ({entry['probability']:.1%})" for entry in top[:3])
    return {"top": top, "summary": summary}

"""What classifiers share whose images have any number of classes: a sigmoid for each class.

An example has "has_class": uint8 [classes] of zeros and ones. The model is taken to say that an
image has a class if that one's probability is above a half.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy
import tensorflow as tf

from official.training import classification
from official.training.class_report import MOST_MISTAKES, ratio
from official.training.drawing import Drawing, as_picture
from official.training.example_report import ExampleReport
from official.training.task import Facts, Outputs

__all__ = ["answer", "draw", "of_examples", "outputs", "records", "summarize"]


def outputs(
    logits: tf.Tensor,
    has_class: tf.Tensor,
    smoothing: float = 0,
    targets: tf.Tensor | None = None,
    weights: Sequence[float] | None = None,
) -> Outputs:
    """Returns each example's "binary_cross_entropy", and as "accuracy" how many are wholly right.

    Args:
        logits: [examples, classes].
        has_class: Zeros and ones [examples, classes].
        smoothing: How far each target is moved towards a half.
        targets: Probabilities [examples, classes], if the loss is not to take `has_class`.
        weights: How much each class counts in the loss where it is present.
    """
    logits, truth = tf.cast(logits, tf.float32), tf.cast(has_class, tf.float32)
    targets = (truth if targets is None else targets) * (1 - smoothing) + smoothing / 2
    losses = tf.nn.weighted_cross_entropy_with_logits(targets, logits, tf.constant(weights or 1.0))
    is_right = tf.where(truth > 0, logits > 0, logits <= 0)  # NaN is neither.
    wholly_right = tf.math.count_nonzero(tf.reduce_all(is_right, axis=1))
    # The classes are summed, so that a step moves each as far however many there are.
    return Outputs(
        {"binary_cross_entropy": tf.reduce_sum(losses, axis=1)}, {"accuracy": wholly_right}
    )


def records(logits: tf.Tensor, has_class: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns each example's "logits" and "has_class", for `summarize`.

    Args:
        logits: [examples, classes].
        has_class: Zeros and ones [examples, classes].
    """
    return {"logits": tf.cast(logits, tf.float32), "has_class": tf.cast(has_class, tf.int32)}


def summarize(
    records: Mapping[str, np.ndarray], class_names: Sequence[str], name_of: Callable[[int], str]
) -> dict[str, Any]:
    """Returns "mean_ap", "f1", "micro_f1", "per_class" and "worst_mistakes".

    Args:
        records: Those of `records` for all examples, with their "id".
        class_names: The name of each label.
        name_of: Names the example of an id.

    Returns:
        "mean_ap", "f1": means over the classes that have examples.
        "micro_f1": that of all classes' counts together.
        "per_class": for each name, its "examples", "ap", "f1", "precision" and "recall". A ratio
            is None if it has nothing to go by.
        "worst_mistakes": the examples with the most confident wrong answer, each with its "file",
            "labels" and "predicted".
    """
    logits = np.nan_to_num(records["logits"], nan=-np.inf)
    truth, predicted = records["has_class"] > 0, logits > 0
    examples, answers, right = (each.sum(axis=0) for each in (truth, predicted, truth & predicted))
    per_class = {
        name: {
            "examples": int(examples[label]),
            "ap": _average_precision(logits[:, label], truth[:, label]),
            "f1": ratio(2 * right[label], examples[label] + answers[label]),
            "precision": ratio(right[label], answers[label]),
            "recall": ratio(right[label], examples[label]),
        }
        for label, name in enumerate(class_names)
    }
    present = [row for row in per_class.values() if row["examples"]]

    wrong_rows = np.flatnonzero((truth != predicted).any(axis=1))
    confidence = _wrongness(logits, truth)[wrong_rows]
    worst_mistakes = [
        {
            "file": name_of(int(records["id"][row])),
            "labels": _names(truth[row], class_names),
            "predicted": _names(predicted[row], class_names),
        }
        for row in wrong_rows[np.argsort(-confidence, kind="stable")[:MOST_MISTAKES]]
    ]
    return {
        "mean_ap": ratio(sum(row["ap"] or 0 for row in present), len(present)) or 0.0,
        "f1": ratio(sum(row["f1"] or 0 for row in present), len(present)) or 0.0,
        "micro_f1": ratio(2 * right.sum(), examples.sum() + answers.sum()) or 0.0,
        "per_class": per_class,
        "worst_mistakes": worst_mistakes,
    }


def of_examples(
    records: Mapping[str, np.ndarray], class_names: Sequence[str]
) -> ExampleReport | None:
    """Returns each example's labels, answers and probabilities, for `Task.report_examples`.

    Args:
        records: Those of `records` for all examples, which have an "image". For other records
            there is no report.
        class_names: The name of each label.
    """
    if not {"logits", "has_class"} <= records.keys():
        return None
    logits, truth = records["logits"], records["has_class"] > 0
    labels, predicted = (
        np.array(["|".join(_names(row, class_names)) for row in has_class], object)
        for has_class in (truth, logits > 0)
    )
    columns = {"label": labels, "predicted": predicted}
    for name, column in zip(class_names, scipy.special.expit(logits).T, strict=True):
        columns[f"probability_{name}"] = column

    def draw(index: int, example: Mapping[str, np.ndarray]) -> Drawing:
        caption = f"{labels[index] or '(no class)'}, taken for {predicted[index] or '(no class)'}"
        return Drawing(as_picture(example["image"]), caption)

    return ExampleReport(columns, _wrongness(logits, truth), draw)


def answer(logits: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns each class's own probability as "probabilities", and "has_class" as 0 or 1.

    Args:
        logits: [examples, classes].
    """
    logits = tf.cast(logits, tf.float32)
    return {"probabilities": tf.sigmoid(logits), "has_class": tf.cast(logits > 0, tf.int32)}


def draw(example: Mapping[str, np.ndarray], facts: Facts) -> Drawing:
    """Shows an image above the names of its classes, for `Task.draw_example`.

    Args:
        example: It has "image" and "has_class".
        facts: They have "class_names".
    """
    names = _names(example["has_class"], facts["class_names"])
    return Drawing(as_picture(example["image"]), ", ".join(names) or "(no class)")


def report(outputs: Mapping[str, np.ndarray], class_names: Sequence[str]) -> dict[str, Any]:
    """An image's entry in `predictions.json`, from its rows of what `answer` returns."""
    labels = _names(outputs["has_class"], class_names)
    top = classification.report(outputs["probabilities"], class_names)["top"]
    return {"labels": labels, "top": top, "summary": ", ".join(labels) or "(no class)"}


def _wrongness(logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """How confident each example's most confident wrong answer is, or 0 if it has none."""
    return np.where(truth != (logits > 0), np.abs(logits), 0).max(axis=1)


def _average_precision(scores: np.ndarray, truth: np.ndarray) -> float | None:
    """The mean of the precisions at each true example's score. Ties count together."""
    if not truth.any():
        return None
    of_true = np.sort(scores[truth])
    true_at_least = len(of_true) - np.searchsorted(of_true, of_true)
    all_at_least = len(scores) - np.searchsorted(np.sort(scores), of_true)
    return float(np.mean(true_at_least / all_at_least))


def _names(has_class: np.ndarray, class_names: Sequence[str]) -> list[str]:
    return [class_names[label] for label in np.flatnonzero(has_class).tolist()]

"""What a classifier gets wrong: by class, by pair of classes, and by file."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from official.training.drawing import Drawing, as_picture
from official.training.example_report import ExampleReport

__all__ = ["of_examples", "summarize"]

MOST_MISTAKES = 20


def summarize(
    records: Mapping[str, np.ndarray], class_names: Sequence[str], name_of: Callable[[int], str]
) -> dict[str, Any]:
    """Returns "balanced_accuracy", "per_class", "confusion" and "worst_mistakes".

    Args:
        records: Those of `classification.records` for all examples, with their "id".
        class_names: The name of each label.
        name_of: Names the example of an id.

    Returns:
        "balanced_accuracy": the mean recall of the classes that have examples.
        "per_class": for each name, its "examples", "recall" and "precision". A ratio is None if
            the class is never the truth, or never the answer.
        "confusion": for each true class, how often it was given each answer. Zeros are left out.
        "worst_mistakes": the most confident wrong answers, each with its "file", "label",
            "predicted" and "probability".
    """
    names = _told_apart(class_names)
    labels, predicted = records["label"], records["predicted"]
    is_right = labels == predicted
    examples = np.bincount(labels, minlength=len(names))
    answers = np.bincount(predicted, minlength=len(names))
    right = np.bincount(labels[is_right], minlength=len(names))

    per_class = {
        name: {
            "examples": int(examples[label]),
            "recall": ratio(right[label], examples[label]),
            "precision": ratio(right[label], answers[label]),
        }
        for label, name in enumerate(names)
    }

    confusion: dict[str, dict[str, int]] = collections.defaultdict(dict)
    pairs, counts = np.unique(np.stack([labels, predicted], axis=1), axis=0, return_counts=True)
    for (label, answer), count in zip(pairs, counts, strict=True):
        confusion[names[label]][names[answer]] = int(count)

    probabilities = np.nan_to_num(records["probability"])
    wrong_rows = np.flatnonzero(~is_right)
    most_confident_first = wrong_rows[np.argsort(-probabilities[wrong_rows], kind="stable")]
    worst_mistakes = [
        {
            "file": name_of(int(records["id"][row])),
            "label": names[labels[row]],
            "predicted": names[predicted[row]],
            "probability": float(probabilities[row]),
        }
        for row in most_confident_first[:MOST_MISTAKES]
    ]

    recalls = [row["recall"] for row in per_class.values() if row["recall"] is not None]
    return {
        "balanced_accuracy": float(np.mean(recalls)),
        "per_class": per_class,
        "confusion": dict(confusion),
        "worst_mistakes": worst_mistakes,
    }


def of_examples(
    records: Mapping[str, np.ndarray], class_names: Sequence[str]
) -> ExampleReport | None:
    """Returns each example's label, answer and probabilities, for `Task.report_examples`.

    Args:
        records: Those of `classification.records` for all examples, which have an "image".
            For other records there is no report.
        class_names: The name of each label.
    """
    if "label_probability" not in records:
        return None
    names = np.array(_told_apart(class_names), object)
    labels, predicted = names[records["label"]], names[records["predicted"]]
    probability = records["probability"]
    columns = {
        "label": labels,
        "predicted": predicted,
        "probability": probability,
        "label_probability": records["label_probability"],
    }
    if "probabilities" in records:
        for name, column in zip(names, records["probabilities"].T, strict=True):
            columns[f"probability_{name}"] = column

    def draw(index: int, example: Mapping[str, np.ndarray]) -> Drawing:
        caption = f"{labels[index]}, taken for {predicted[index]} ({probability[index]:.0%})"
        return Drawing(as_picture(example["image"]), caption)

    return ExampleReport(columns, wrongness=probability * (labels != predicted), draw=draw)


def _told_apart(names: Sequence[str]) -> list[str]:
    """ImageNet has two classes called "crane"."""
    uses = collections.Counter(names)
    return [f"{name} ({label})" if uses[name] > 1 else name for label, name in enumerate(names)]


def ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None

"""From a task's outputs to the sums that cross replicas, and from those to reported figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.training.task import Outputs, Task


def sums_of(task: Task[Any], batch: Batch, outputs: Outputs) -> dict[str, tf.Tensor]:
    """Returns what one micro-batch adds to each global sum."""
    normalizers = task.normalizers(batch)
    if unknown := set(normalizers) - set(outputs.losses):
        raise ValueError(f"The normalizers {sorted(unknown)} belong to no loss term.")
    sums = {"examples": tf.shape(batch["id"])[0]}
    for term, values in outputs.losses.items():
        sums[f"loss/{term}"] = tf.reduce_sum(tf.cast(values, tf.float32))
    for term, values in normalizers.items():
        sums[f"normalizer/{term}"] = tf.reduce_sum(tf.cast(values, tf.float64))
    return sums | {f"metric/{name}": value for name, value in outputs.metrics.items()}


def summarize(
    task: Task[Any], sums: Mapping[str, np.ndarray], records: Mapping[str, np.ndarray] | None = None
) -> dict[str, Any]:
    """Divides global sums by global normalizers. A normalizer of zero gives a term of zero."""
    examples = int(sums["examples"])
    normalizers = section(sums, "normalizer")
    terms = {}
    for term, total in section(sums, "loss").items():
        normalizer = float(normalizers.get(term, examples))
        terms[term] = float(total) / normalizer if normalizer else 0.0
    return {
        "examples": examples,
        "loss": sum(task.loss_weight(term) * value for term, value in terms.items()),
        **{f"loss_{term}": value for term, value in terms.items()},
        **task.summarize(section(sums, "metric"), examples, records or {}),
    }


def section(sums: Mapping[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
    prefix = f"{kind}/"
    return {k.removeprefix(prefix): value for k, value in sums.items() if k.startswith(prefix)}

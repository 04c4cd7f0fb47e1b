"""From a task's outputs to the sums that cross replicas, and from those to reported metrics."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.engine.tracing import keras_layers
from official.engine.tracing.linearity import Linearity
from official.errors import UserError
from official.layers import device_side
from official.training.task import Outputs, Task

T = TypeVar("T")


class Sums(NamedTuple, Generic[T]):
    """Sums over some examples: tensors for a micro-batch, and NumPy arrays once they are global."""

    examples: T  # []
    losses: dict[str, T]  # [] for each term, not yet divided or weighted.
    normalizers: dict[str, T]  # [] for each term that is not divided by `examples`.
    metrics: dict[str, T]  # Of any shape.


def sums_of(task: Task[Any], batch: Batch, outputs: Outputs) -> Sums[tf.Tensor]:
    """Returns what one micro-batch adds to each global sum."""
    normalizers = task.normalizers(batch)
    if unknown := set(normalizers) - set(outputs.losses):
        raise UserError(
            f"The normalizers {sorted(unknown)} belong to no loss term.",
            advice=f"The terms that `forward` returns are {sorted(outputs.losses)}.",
        )
    return Sums(
        examples=device_side.size(batch["id"], 0, tf.int64),
        losses=_totals(outputs.losses, tf.float32),
        normalizers=_totals(normalizers, tf.float64),
        metrics={name: tf.convert_to_tensor(total) for name, total in outputs.metrics.items()},
    )


def refuse_means(batch: Batch, outputs: Outputs) -> None:
    """Means of micro-batches do not add up to anything. This sees plain ones in the graph."""
    if batch["id"].shape.is_fully_defined():  # Such a graph does not show the examples' axis.
        return
    linearity = Linearity()
    for kind, figures in (("loss term", outputs.losses), ("metric", outputs.metrics)):
        for name, figure in figures.items():
            if tf.is_symbolic_tensor(figure) and linearity.is_mean(figure):
                raise UserError(
                    f"The {kind} {name!r} is a mean over a micro-batch, so it would change with "
                    "the hardware.",
                    advice="Return the sum from `forward`. It is divided once for the whole batch.",
                )


def loss_weight(task: Task[Any], term: str) -> float:
    """A task need not know of the term that its layers add."""
    return 1.0 if term == keras_layers.LOSS_TERM else task.loss_weight(term)


def summarize(
    task: Task[Any], sums: Sums[np.ndarray], records: Mapping[str, np.ndarray] | None = None
) -> dict[str, Any]:
    """Divides global sums by global normalizers. A normalizer of zero gives a term of zero.

    Returns:
        `examples`, `loss`, a `loss_TERM` for each term, and what `task.summarize` adds.
    """
    examples = int(sums.examples)
    terms = {}
    for term, total in sums.losses.items():
        normalizer = float(sums.normalizers.get(term, examples))
        terms[term] = float(total) / normalizer if normalizer else 0.0
    return {
        "examples": examples,
        "loss": sum(loss_weight(task, term) * value for term, value in terms.items()),
        **{f"loss_{term}": value for term, value in terms.items()},
        **task.summarize(sums.metrics, examples, records or {}),
    }


def _totals(tensors: Mapping[str, tf.Tensor], dtype: tf.DType) -> dict[str, tf.Tensor]:
    return {name: tf.reduce_sum(tf.cast(values, dtype)) for name, values in tensors.items()}

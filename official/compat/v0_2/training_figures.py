"""`official.training.figures`, whose sums were one flat dict. See `official.training.metrics`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.training import metrics
from official.training.metrics import Sums
from official.training.task import Outputs, Task

__all__ = ["section", "summarize", "sums_of"]

T = TypeVar("T")


def sums_of(task: Task[Any], batch: Batch, outputs: Outputs) -> dict[str, tf.Tensor]:
    return flatten(metrics.sums_of(task, batch, outputs))


def summarize(
    task: Task[Any], sums: Mapping[str, np.ndarray], records: Mapping[str, np.ndarray] | None = None
) -> dict[str, Any]:
    return metrics.summarize(task, unflatten(sums), records)


def section(sums: Mapping[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
    prefix = f"{kind}/"
    return {k.removeprefix(prefix): value for k, value in sums.items() if k.startswith(prefix)}


def flatten(sums: Sums[T]) -> dict[str, T]:
    sections = {"loss": sums.losses, "normalizer": sums.normalizers, "metric": sums.metrics}
    named = {f"{kind}/{k}": value for kind, part in sections.items() for k, value in part.items()}
    return {"examples": sums.examples, **named}


def unflatten(sums: Mapping[str, np.ndarray]) -> Sums[np.ndarray]:
    sections = (section(sums, kind) for kind in ("loss", "normalizer", "metric"))
    return Sums(sums["examples"], *sections)

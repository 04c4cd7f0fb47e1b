"""`TrainStep` and `Totals` are now `Step` and `BatchTotals`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.compat.v0_2 import training_figures
from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.team import Team
from official.training.optimizer import Optimizer
from official.training.step import BatchTotals, Step
from official.training.summing import Tensors
from official.training.task import Task

__all__ = ["Totals", "TrainStep"]


@dataclasses.dataclass(frozen=True)
class Totals:
    gradients: Sequence[Tensors]
    sums: Mapping[str, np.ndarray]
    signals: np.ndarray
    gradient_is_finite: bool


class TrainStep:
    def __init__(
        self,
        task: Task[Any],
        optimizer: Optimizer,
        team: Team,
        plan: Plan,
        spec: Mapping[str, tf.TensorSpec],
        side_by_side: int = 1,
    ) -> None:
        self._step = Step(task, optimizer, team, plan, spec, side_by_side)

    @classmethod
    def around(cls, step: Step) -> "TrainStep":
        adapter = cls.__new__(cls)
        adapter._step = step  # noqa: SLF001
        return adapter

    def sum(
        self, shares: Sequence[Batch], size: int, loss_scale: float, signals: Sequence[int]
    ) -> Totals:
        totals = self._step.sum(shares, size, loss_scale, signals)
        sums = training_figures.flatten(totals.sums)
        sums |= {f"average/{i}": total for i, total in enumerate(totals.moving_averages)}
        return Totals(totals.gradients, sums, totals.signal_counts, totals.gradient_is_finite)

    def update(self, totals: Totals, rate: float, loss_scale: float) -> None:
        self._step.update(typed(totals), rate, loss_scale)

    def gradient(self, totals: Totals) -> list[np.ndarray]:
        return self._step.gradient(typed(totals), loss_scale=1.0)


def typed(totals: Totals) -> BatchTotals:
    sums = training_figures.unflatten(totals.sums)
    averages = list(training_figures.section(totals.sums, "average").values())
    return BatchTotals(totals.gradients, totals.gradient_is_finite, sums, averages, totals.signals)

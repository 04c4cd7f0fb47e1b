"""`TrainStep` is `Step` in two halves, with Python between the sum and the update."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.compat.v0_2 import training_figures
from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.team import Team
from official.training import graphs, step, summing
from official.training.optimizer import Optimizer
from official.training.step import Controls
from official.training.summing import Tensors
from official.training.task import Task

__all__ = ["Totals", "TrainStep"]

_CONTROLS = tf.TensorSpec([len(Controls._fields)], tf.float32)


@dataclasses.dataclass(frozen=True)
class Totals:
    gradients: Sequence[Tensors]
    sums: Mapping[str, np.ndarray]
    signals: np.ndarray
    gradient_is_finite: bool


class TrainStep(step.Step):
    def __init__(
        self,
        task: Task[Any],
        optimizer: Optimizer,
        team: Team,
        plan: Plan,
        spec: Mapping[str, tf.TensorSpec],
        side_by_side: int = 1,
    ) -> None:
        super().__init__(task, optimizer, team, plan, spec, side_by_side)
        self._spec = spec

    def sum(
        self, shares: Sequence[Batch], size: int, loss_scale: float, signals: Sequence[int]
    ) -> Totals:
        replicas, signal_counts, is_finite = self._sum_graph(
            [graphs.conform(share, self._spec) for share in shares],
            tf.constant(Controls(size, 0, loss_scale, 0, 0), tf.float32),
            tf.constant(np.array(signals, np.int64)),
        )
        sums = tf.nest.map_structure(np.asarray, self._ledger.unpack(replicas[0].ledger))
        named = training_figures.flatten(sums)
        averages = summing.from_fixed_point(replicas[0].moving_averages).numpy()
        ends = np.cumsum([size + 1 for size in self._moving_averages.sizes], dtype=int)
        named |= {f"average/{i}": total for i, total in enumerate(np.split(averages, ends)[:-1])}
        gradients = [replica.gradients for replica in replicas]
        return Totals(gradients, named, signal_counts.numpy(), bool(is_finite))

    def update(self, totals: Totals, rate: float, loss_scale: float) -> None:
        averages = training_figures.section(totals.sums, "average").values()
        self._update_graph(
            totals.gradients,
            summing.to_fixed_point(np.concatenate([np.zeros(0), *averages])),
            tf.constant(Controls(0, rate, loss_scale, 0, 0), tf.float32),
        )

    def gradient(self, totals: Totals) -> list[np.ndarray]:
        return [np.asarray(part) for part in self._order.buffers.split(totals.gradients[0])]

    @functools.cached_property
    def _sum_graph(self) -> graphs.Traced[tuple[list[step.GlobalSums], tf.Tensor, tf.Tensor]]:
        def on_replica(share: tuple[int, Batch], controls: tf.Tensor, signals: tf.Tensor) -> Any:
            totals = self._sum_on_replica((*share, controls))
            return totals, summing.all_reduce(signals, self._team.num_replicas)

        def sum_batch(shares: Sequence[Batch], *shared: tf.Tensor) -> Any:
            results = self._team.run(on_replica, list(enumerate(shares)), *shared)
            replicas, signals = zip(*results, strict=True)
            return list(replicas), signals[0], step.is_finite(replicas[0].gradients)

        shares = [self._spec] * len(self._team.devices)
        return graphs.trace(sum_batch, shares, _CONTROLS, tf.TensorSpec([None], tf.int64))

    @functools.cached_property
    def _update_graph(self) -> graphs.Traced[None]:
        def update(gradients: Sequence[Tensors], averages: tf.Tensor, controls: tf.Tensor) -> None:
            for replica, device in enumerate(self._team.devices):
                with tf.device(device):
                    unused = tf.zeros([0], tf.int64)
                    each = Controls(*tf.unstack(controls))
                    totals = step.GlobalSums(gradients[replica], unused, averages, unused, each)
                    self._update_replica(replica, tf.constant(1), totals)

        gradients = [self._order.buffers.specs(tf.float32)] * len(self._team.devices)
        return graphs.trace(update, gradients, tf.TensorSpec([None], tf.int64), _CONTROLS)

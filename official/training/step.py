"""One training step: total the normalizers, accumulate micro-batches, all-reduce, update.

The step is two graphs. The first ends with sums that are the same on every replica, so that every
worker takes the same decision from them in plain Python; the second applies the update.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.pipeline import add_rows, take_rows
from official.datasets.source import Batch
from official.distribute.team import Team
from official.errors import UserError
from official.layers import context
from official.training import figures, graphs, sums
from official.training.buffers import Buffers
from official.training.optimizer import Optimizer
from official.training.task import Task

Tensors = list[tf.Tensor]
_SCALAR = tf.TensorSpec([], tf.float32)


@dataclasses.dataclass(frozen=True)
class Totals:
    """The sums over one global batch."""

    gradients: Sequence[Tensors]  # A copy on each of this worker's replicas.
    sums: Mapping[str, np.ndarray]  # Of loss terms, normalizers, metrics and moving averages.
    signals: np.ndarray  # How many replicas raised each of the loop's signals.
    gradient_is_finite: bool


class TrainStep:
    """The step of `task` for batches of `spec`, of which `side_by_side` may run at once."""

    def __init__(
        self,
        task: Task[Any],
        optimizer: Optimizer,
        team: Team,
        plan: Plan,
        spec: Mapping[str, tf.TensorSpec],
        side_by_side: int = 1,
    ) -> None:
        self._task, self._settings, self._optimizer = task, task.settings, optimizer
        self._team, self._plan, self._spec, self._side_by_side = team, plan, spec, side_by_side
        self._variables = [variable.value for variable in task.model.trainable_variables]
        self._buffers = Buffers([v.shape for v in self._variables], fuse=team.num_replicas > 1)
        self._ledger = sums.Ledger()
        self._averages: dict[int, tuple[keras.Variable, float]] = {}
        # Two floats add up alike in either order, with any number of zeros. Three do not.
        self._fixed_point = task.settings.deterministic and plan.num_micro_batches > 2

    def sum(
        self, shares: Sequence[Batch], size: int, loss_scale: float, signals: Sequence[int]
    ) -> Totals:
        """Sums gradients and figures over a global batch of `size`, of which `shares` are ours.

        `signals` ride along, so that all learn what one has to say, such as that it must stop.
        """
        shares = [
            {name: tf.convert_to_tensor(share[name], s.dtype) for name, s in self._spec.items()}
            for share in shares
        ]
        numbers = (tf.constant(value, tf.float32) for value in (size, loss_scale))
        raised = tf.constant(np.array(signals, np.int64))
        gradients, vector, finite = self._sum_graph(shares, *numbers, raised)
        signal_counts, packed = np.split(vector.numpy(), [len(signals)])
        totals = self._ledger.unpack(packed)
        return Totals(gradients, totals, signal_counts, bool(finite) and not totals["misfits"])

    def update(self, totals: Totals, rate: float, loss_scale: float) -> None:
        """Applies the global gradient, and moves the moving averages, on every replica alike."""
        averages = figures.section(totals.sums, "average").values()
        means = np.concatenate([[], *(total[1:] / total[0] for total in averages)])
        unscale = 1 / (sums.SCALE if self._fixed_point else loss_scale)
        numbers = (tf.constant(value, tf.float32) for value in (means, rate, unscale))
        self._update_graph(totals.gradients, *numbers)

    def gradient(self, totals: Totals) -> list[np.ndarray]:
        """The global gradient of each trainable variable, times any loss scale."""
        scale = sums.SCALE if self._fixed_point else 1
        return [np.asarray(g.numpy() / scale) for g in self._buffers.split(totals.gradients[0])]

    @functools.cached_property
    def _sum_graph(self) -> Callable[..., tuple[list[Tensors], tf.Tensor, tf.Tensor]]:
        shares = [self._spec] * len(self._team.replica_ids)
        signals = tf.TensorSpec([None], tf.int64)
        return graphs.trace(self._sum_batch, shares, _SCALAR, _SCALAR, signals)

    @functools.cached_property
    def _update_graph(self) -> Callable[..., None]:
        buffers = self._buffers.specs(tf.int64 if self._fixed_point else tf.float32)
        gradients, means = [buffers] * len(self._team.replica_ids), tf.TensorSpec([None])
        return graphs.trace(self._update, gradients, means, _SCALAR, _SCALAR)

    def _sum_batch(
        self, shares: Sequence[Batch], size: tf.Tensor, loss_scale: tf.Tensor, signals: tf.Tensor
    ) -> tuple[list[Tensors], tf.Tensor, tf.Tensor]:
        results = self._team.run(self._sum_on_replica, shares, size, loss_scale, signals)
        _, vector, finite = results[0]
        return [buffers for buffers, _, _ in results], vector, finite

    def _sum_on_replica(
        self, share: Batch, size: tf.Tensor, loss_scale: tf.Tensor, signals: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
        normalizers = self._total_normalizers(share)

        def micro_batch(batch: Batch, weight: tf.Tensor | float = 1.0) -> Tensors:
            return self._micro_batch(batch, normalizers, size, loss_scale, weight)

        if self._settings.couples_whole_batch:
            # The pass holds collectives, so every replica runs it just once. Kernels mishandle
            # empty batches, so one that has no examples runs a row of zeros that weighs nothing.
            has_rows = tf.minimum(tf.shape(share["id"])[0], 1)
            *gradients, vector = micro_batch(
                add_rows(share, 1 - has_rows), tf.cast(has_rows, tf.float32)
            )
            vector *= tf.cast(has_rows, tf.int64)
        else:
            *gradients, vector = self._accumulate(micro_batch, share)
        buffers = self._buffers.fuse(gradients)
        if self._settings.fp16_compression:
            buffers = [tf.cast(buffer, tf.float16) for buffer in buffers]
        *buffers, vector = self._exchange([*buffers, tf.concat([signals, vector], 0)])
        if self._fixed_point:  # Each micro-batch was checked before it became integers.
            return buffers, vector, tf.constant(True)
        if self._settings.deterministic:
            # An idle replica's zeros turn -0 into 0, so every layout adds one. TensorFlow would
            # optimize a constant away.
            buffers = [buffer + (size - size) for buffer in buffers]
        buffers = [tf.cast(buffer, tf.float32) for buffer in buffers]
        return buffers, vector, tf.math.is_finite(_squared_norm(buffers))

    def _total_normalizers(self, share: Batch) -> dict[str, tf.Tensor]:
        parts = self._task.normalizers(share)
        if not parts:
            return {}
        if any(not part.shape.rank for part in parts.values()):
            raise UserError("`normalizers` must give values for each example, not their sum.")
        values = tf.stack(
            [tf.reduce_sum(tf.cast(p, tf.float64), tf.range(1, tf.rank(p))) for p in parts.values()]
        )
        total = self._all_reduce(tf.reduce_sum(tf.stack(sums.split(values)), axis=2))
        totals = tf.cast(sums.join(total[0], total[1]), tf.float32)
        return dict(zip(parts, tf.unstack(totals), strict=True))

    def _accumulate(self, micro_batch: Callable[[Batch], Tensors], share: Batch) -> Tensors:
        """Adds up the share's micro-batches. A replica that has none gives zeros."""
        graph = tf.function(
            lambda batch: micro_batch(batch), jit_compile=self._settings.enable_xla, autograph=False
        )
        graph = graph.get_concrete_function(self._spec)
        stride, rows = self._plan.micro_batch_size, tf.shape(share["id"])[0]

        def zeros() -> Tensors:
            return [tf.zeros(output.shape, output.dtype) for output in graph.structured_outputs]

        if self._plan.num_micro_batches <= self._plan.num_replicas:
            return list(tf.cond(rows > 0, lambda: graph(share), zeros))

        def add(start: tf.Tensor, totals: Tensors) -> tuple[tf.Tensor, Tensors]:
            terms = graph(take_rows(share, start, start + stride))
            return start + stride, [a + b for a, b in zip(totals, terms, strict=True)]

        _, totals = tf.while_loop(
            lambda start, _: start < rows, add, (0, zeros()), parallel_iterations=self._side_by_side
        )
        return list(totals)

    def _micro_batch(
        self,
        batch: Batch,
        normalizers: Mapping[str, tf.Tensor],
        size: tf.Tensor,
        loss_scale: tf.Tensor,
        weight: tf.Tensor | float,
    ) -> Tensors:
        """Returns this micro-batch's part of the global gradient, and its packed sums.

        `weight` is 0 for rows that only stand in for an empty share.
        """
        task, settings = self._task, self._settings
        for_layers = context.Context(
            batch["key"],
            settings.group_size,
            self._plan.micro_batch_size,
            settings.couples_whole_batch,
            weight,
        )
        with context.using(for_layers), tf.GradientTape() as tape:
            outputs = task.forward(batch, training=True)
            parts = figures.sums_of(task, batch, outputs)
            objective = (weight * loss_scale) * sum(
                task.loss_weight(term)
                * tf.math.divide_no_nan(parts[f"loss/{term}"], normalizers.get(term, size))
                for term in outputs.losses
            )
        gradients = [
            tf.zeros(v.shape) if g is None else tf.ensure_shape(tf.convert_to_tensor(g), v.shape)
            for g, v in zip(tape.gradient(objective, self._variables), self._variables, strict=True)
        ]
        parts["misfits"] = tf.constant(False)  # Counts gradients too large for fixed point.
        if self._fixed_point:
            squared_norm = _squared_norm(gradients) / loss_scale**2
            parts["misfits"] = ~sums.gradient_fits(squared_norm, self._plan.num_micro_batches)
            gradients = [tf.cast(g * (sums.SCALE / loss_scale), tf.int64) for g in gradients]
        self._averages = for_layers.averages
        parts |= {f"average/{key}": total for key, total in for_layers.totals.items()}
        return [*gradients, self._ledger.pack(parts)]

    def _exchange(self, tensors: Tensors) -> Tensors:
        """Sends each as soon as it is ready, and so the last layers' during the backward pass."""
        return [self._all_reduce(tensor) for tensor in reversed(tensors)][::-1]

    def _all_reduce(self, tensor: tf.Tensor) -> tf.Tensor:
        if self._team.num_replicas == 1:
            return tensor
        return tf.distribute.get_replica_context().all_reduce("SUM", tensor)

    def _update(
        self, gradients: Sequence[Tensors], means: tf.Tensor, rate: tf.Tensor, unscale: tf.Tensor
    ) -> None:
        def on_replica(buffers: Tensors) -> None:
            if self._fixed_point or self._settings.dtype == "fp16":
                buffers = [tf.cast(buffer, tf.float32) * unscale for buffer in buffers]
            self._optimizer.apply(self._buffers.split(buffers))

        self._optimizer.set_rate(rate)
        self._team.run(on_replica, gradients)
        start = 0
        for variable, momentum in self._averages.values():
            mean = means[start : (start := start + int(np.prod(variable.shape)))]
            mean = tf.reshape(mean, variable.shape)
            variable.value.assign_sub((variable.value - mean) * (1 - momentum))


def _squared_norm(tensors: Tensors) -> tf.Tensor:
    return 2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in tensors])

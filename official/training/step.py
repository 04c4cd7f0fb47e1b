"""One training step: total the normalizers, add up micro-batches, all-reduce, and update.

The step is two graphs. `sum` ends with sums that are the same on every replica, so that every
worker takes the same decision from them in plain Python. `update` then applies the gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.team import Team
from official.errors import UserError
from official.layers import context
from official.training import accumulation, determinism, graphs, metrics, summing
from official.training.accumulation import Scaling, Terms
from official.training.buffers import Buffers
from official.training.metrics import Sums
from official.training.moving_averages import MovingAverages
from official.training.observer import Observer
from official.training.optimizer import Optimizer
from official.training.summing import Tensors
from official.training.task import Task

_SCALAR = tf.TensorSpec([], tf.float32)


@dataclasses.dataclass(frozen=True)
class BatchTotals:
    """The sums over one global batch. They are the same on every worker."""

    gradients: Sequence[Tensors]  # Fused and encoded; a copy on each of this worker's replicas.
    gradient_is_finite: bool
    sums: Sums[np.ndarray]
    moving_averages: list[np.ndarray]
    signal_counts: np.ndarray  # How many replicas raised each signal.


class Step:
    """The training step of a task, on this worker's replicas.

    Args:
        task: Gives the model and its loss.
        optimizer: Applies the global gradient.
        team: The replicas.
        plan: How a global batch is cut into micro-batches and shares.
        spec: The type and shape of each field of a share.
        parallel_micro_batches: How many micro-batches a replica may run at once.
        observers: They are shown the all-reduce while it is traced.
    """

    def __init__(
        self,
        task: Task[Any],
        optimizer: Optimizer,
        team: Team,
        plan: Plan,
        spec: Mapping[str, tf.TensorSpec],
        parallel_micro_batches: int = 1,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._task = task
        self._settings = task.settings
        self._optimizer = optimizer
        self._team = team
        self._plan = plan
        self._spec = spec
        self._parallel_micro_batches = parallel_micro_batches
        self._observers = observers
        self._variables = [variable.value for variable in task.model.trainable_variables]
        self._buffers = Buffers([v.shape for v in self._variables], fuse=team.num_replicas > 1)
        self._summing = summing.choose(task.settings, plan)
        self._ledger = summing.Ledger()
        self._moving_averages = MovingAverages()

    def sum(
        self, shares: Sequence[Batch], batch_size: int, loss_scale: float, signals: Sequence[int]
    ) -> BatchTotals:
        """Runs `_sum_on_replica` on every replica, and returns the global sums.

        Args:
            shares: For each of this worker's replicas, its rows of the global batch, if any.
            batch_size: The examples in the global batch, which is short at the end of an epoch.
            loss_scale: What the loss is multiplied by, so that fp16 gradients do not vanish.
            signals: Flags that are summed too, so that all learn what one worker has to say.
        """
        gradients, ledger, is_finite = self._sum_graph(
            [graphs.conform(share, self._spec) for share in shares],
            tf.constant(batch_size, tf.float32),
            tf.constant(loss_scale, tf.float32),
            tf.constant(np.array(signals, np.int64)),
        )
        # The signals were summed in one message with the ledger, in front of it.
        signal_counts, ledger = np.split(ledger.numpy(), [len(signals)])
        sums, moving_averages, overflows = self._ledger.unpack(ledger)
        gradient_is_finite = bool(is_finite) and not overflows
        return BatchTotals(gradients, gradient_is_finite, sums, moving_averages, signal_counts)

    def _sum_on_replica(
        self, share: Batch, batch_size: tf.Tensor, loss_scale: tf.Tensor, signals: tf.Tensor
    ) -> Terms:
        # Count over the global batch.
        scaling = Scaling(self._total_normalizers(share), batch_size, loss_scale)

        # Add up this replica's micro-batches.
        if self._settings.couples_whole_batch:
            local = accumulation.in_one_pass(self._micro_batch, share, scaling)
        else:
            use_xla = self._settings.enable_xla
            function = tf.function(self._micro_batch, jit_compile=use_xla, autograph=False)
            run_micro_batch = function.get_concrete_function(self._spec, scaling)
            local = accumulation.accumulate(
                run_micro_batch, share, scaling, self._plan, self._parallel_micro_batches
            )

        # Add up the replicas.
        return self._all_reduce(local, signals)

    def _total_normalizers(self, share: Batch) -> dict[str, tf.Tensor]:
        parts = self._task.normalizers(share)
        if any(not part.shape.rank for part in parts.values()):
            raise UserError("`normalizers` must give values for each example, not their sum.")
        return summing.total_over_replicas(parts, self._team.num_replicas)

    def _micro_batch(self, batch: Batch, scaling: Scaling) -> Terms:
        """Runs the forward and the backward pass."""
        layer_context = context.Context(
            keys=batch["key"],
            group_size=self._settings.group_size,
            max_examples=self._plan.micro_batch_size,
            sync=self._settings.couples_whole_batch,
            weight=scaling.weight,
        )
        with context.using(layer_context), tf.GradientTape() as tape:
            outputs = self._task.forward(batch, training=True)
            sums = metrics.sums_of(self._task, batch, outputs)
            loss = 0.0
            for term, total in sums.losses.items():
                normalizer = scaling.normalizers.get(term, scaling.batch_size)
                loss += self._task.loss_weight(term) * tf.math.divide_no_nan(total, normalizer)
            scaled_loss = (scaling.weight * scaling.loss_scale) * loss
        gradients = tape.gradient(scaled_loss, self._variables)
        gradients = [_dense(g, v) for g, v in zip(gradients, self._variables, strict=True)]

        # Bring the results into a form that can be added up.
        gradients, overflows = self._summing.encode(gradients, scaling.loss_scale)
        moving_averages = self._moving_averages.collect(layer_context)
        return Terms(gradients, self._ledger.pack((sums, moving_averages, overflows)))

    def _all_reduce(self, local: Terms, signals: tf.Tensor) -> Terms:
        """Returns the global sums: gradients as fused buffers, and signals before the ledger."""
        num_replicas = self._team.num_replicas
        ledger = summing.all_reduce(tf.concat([signals, local.ledger], axis=0), num_replicas)

        buffers = self._buffers.fuse(local.gradients)
        sent = [tf.cast(buffer, self._summing.sent_dtype) for buffer in buffers]
        # The last layers' gradients are ready first, so they travel during the backward pass.
        received = [summing.all_reduce(buffer, num_replicas) for buffer in reversed(sent)]
        received.reverse()
        for observer in self._observers:
            observer.on_all_reduce(sent, received)
        gradients = [tf.cast(buffer, self._summing.dtype) for buffer in received]
        return Terms(gradients, ledger)

    def update(self, totals: BatchTotals, learning_rate: float, loss_scale: float) -> None:
        """Applies the global gradient, and moves the moving averages, on every replica alike."""
        self._update_graph(
            totals.gradients,
            tf.constant(MovingAverages.means(totals.moving_averages), tf.float32),
            tf.constant(learning_rate, tf.float32),
            tf.constant(loss_scale, tf.float32),
        )

    def _update_on_replica(self, buffers: Tensors, loss_scale: tf.Tensor) -> None:
        gradients = self._buffers.split(self._summing.decode(buffers, loss_scale))
        self._optimizer.apply(gradients)

    def gradient(self, totals: BatchTotals, loss_scale: float) -> list[np.ndarray]:
        """The global gradient of each trainable variable, before weight decay and clipping."""
        buffers = self._summing.decode(totals.gradients[0], tf.constant(loss_scale, tf.float32))
        return [np.asarray(gradient) for gradient in self._buffers.split(buffers)]

    # The two graphs, each traced when it is first needed.

    @functools.cached_property
    def _sum_graph(self) -> Callable[..., tuple[list[Tensors], tf.Tensor, tf.Tensor]]:
        def sum_batch(shares: Sequence[Batch], *shared: tf.Tensor) -> tuple[Any, ...]:
            replicas = self._team.run(self._sum_on_replica, shares, *shared)
            first = replicas[0]  # All hold the same values.
            with tf.device(self._team.devices[0]):
                is_finite = self._summing.is_finite(first.gradients)
            return [replica.gradients for replica in replicas], first.ledger, is_finite

        shares = [self._spec] * len(self._team.replica_ids)
        signals = tf.TensorSpec([None], tf.int64)
        traced = graphs.trace(sum_batch, shares, _SCALAR, _SCALAR, signals)
        if self._settings.deterministic:
            determinism.warn_of_races(traced.graph)
        return traced

    @functools.cached_property
    def _update_graph(self) -> Callable[..., None]:
        def update(
            gradients: Sequence[Tensors], means: tf.Tensor, rate: tf.Tensor, loss_scale: tf.Tensor
        ) -> None:
            self._optimizer.set_rate(rate)
            self._team.run(self._update_on_replica, gradients, loss_scale)
            self._moving_averages.update(means)

        gradients = [self._buffers.specs(self._summing.dtype)] * len(self._team.replica_ids)
        means = tf.TensorSpec([None], tf.float32)
        return graphs.trace(update, gradients, means, _SCALAR, _SCALAR)


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable) -> tf.Tensor:
    """An embedding's gradient is sparse, and a variable that the loss does not use has none."""
    if gradient is None:
        return tf.zeros(variable.shape)
    return tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)

"""A step for a loss that couples the examples, such as Dice over a batch or a contrastive loss.

Such a loss is no sum over micro-batches, but its gradient is. The step first runs the model without
a tape, gathers the outputs of the global batch, and takes the loss's gradient with respect to them.
The usual step follows, with each micro-batch's rows of that gradient in place of its targets.
"""

import abc
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.datasets.pipeline import add_rows, take_rows
from official.datasets.source import Batch
from official.layers import context
from official.training import graphs, summing
from official.training.step import Controls, GlobalSums, Outcome, Step
from official.training.task import Task


class CoupledTask(Task[Any]):
    """Its batches' `id` is each example's row in the global batch."""

    @abc.abstractmethod
    def outputs(self, batch: Batch, training: bool) -> Batch:
        """Runs the model just as `forward` does, and returns its outputs as [examples, ...]."""

    @abc.abstractmethod
    def loss_inputs(self, share: Batch, outputs: Batch) -> Batch:
        """The fields that the coupled loss needs. None are, if only a metric is coupled."""

    @abc.abstractmethod
    def output_gradients(self, whole: Batch) -> Batch:
        """From those fields of the global batch, to more fields for `forward`."""


class CoupledStep(Step):
    """Takes the arguments of `Step`, with a `CoupledTask`."""

    _task: CoupledTask
    sends_varying_shapes = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._outputs_of = graphs.TracedOnce(self._outputs, self._team.strategy, inline=True)
        self._outputs_by_replica: dict[int, Batch] = {}

    def run(self, shares: Sequence[Batch], control_vector: tf.Tensor) -> Outcome:
        outcome = super().run(shares, control_vector)
        return outcome._replace(outputs=[self._outputs_by_replica[i] for i in range(len(shares))])

    def _sum_on_replica(self, inputs: tuple[int, Batch, tf.Tensor]) -> GlobalSums:
        replica, share, control_vector = inputs
        outputs = self._outputs_by_replica[replica] = self._outputs_of(replica, share)
        with tf.control_dependencies(outputs.values()):  # Else they might see the updated weights.
            control_vector = tf.identity(control_vector)
        if local := self._task.loss_inputs(share, outputs):
            batch_size = tf.cast(Controls(*tf.unstack(control_vector)).batch_size, tf.int64)
            whole = {name: self._gather(local[name], share["id"], batch_size) for name in local}
            gradients = self._task.output_gradients(whole)
            share = share | {name: tf.gather(gradients[name], share["id"]) for name in gradients}
        return super()._sum_on_replica((replica, share, control_vector))

    def _outputs(self, share: Batch) -> Batch:
        """Goes by the step's own micro-batches, so that batch norm and dropout repeat."""
        rows = tf.shape(share["id"])[0]
        padded = add_rows(share, 1 - tf.minimum(rows, 1))  # An empty share needs the shapes too.
        size = self._plan.micro_batch_size

        def forward(batch: Batch) -> Batch:
            with context.using(self._layer_context(batch, weight=0.0, max_examples=size)):
                return self._task.outputs(batch, training=True)

        traced = graphs.trace(forward, tf.nest.map_structure(tf.TensorSpec.from_tensor, share))
        outputs = first = traced(take_rows(padded, 0, size))

        def append(start: tf.Tensor, earlier: Batch) -> tuple[tf.Tensor, Batch]:
            more = traced(take_rows(share, start, start + size))
            return start + size, {name: tf.concat([earlier[name], more[name]], 0) for name in more}

        if self._plan.num_micro_batches > self._plan.num_replicas:
            _, outputs = tf.while_loop(lambda start, _: start < rows, append, (size, first))
        return {name: values[:rows] for name, values in outputs.items()}

    def _gather(self, rows: tf.Tensor, ids: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
        """Each replica fills its rows of a tensor of zeros, so the sum holds them all, exactly."""
        values = tf.cast(rows, tf.float32)
        shape = tf.concat([[batch_size], tf.shape(values, tf.int64)[1:]], axis=0)
        whole = summing.all_reduce(
            tf.scatter_nd(ids[:, None], values, shape), self._team.num_replicas
        )
        return tf.ensure_shape(tf.cast(whole, rows.dtype), [None, *rows.shape[1:]])

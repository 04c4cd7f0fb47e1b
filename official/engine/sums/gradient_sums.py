"""The two ways from the gradients of micro-batches to that of the global batch."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.datasets.order import Plan
from official.distribute import exchange
from official.engine.sums import accumulation, fixed_point, tree
from official.engine.sums.accumulation import MicroBatches, PartialSums
from official.engine.sums.buffers import Buffers
from official.engine.sums.fixed_point import Tensors


class AnyOrder:
    """Each replica adds up its own, and the strategy's all-reduce adds up the replicas.

    Args:
        shapes: Those of the trainable variables.
        plan: How a global batch is cut into micro-batches and local batches.
        at_once: How many micro-batches a replica may run at once.
        sent_dtype: The type in which gradients cross replicas.
    """

    def __init__(
        self, shapes: Sequence[Sequence[int]], plan: Plan, at_once: int, sent_dtype: tf.DType
    ) -> None:
        self.buffers = Buffers(shapes, fuse=plan.num_replicas > 1)
        self._plan = plan
        self._at_once = at_once
        self._sent_dtype = sent_dtype

    def as_terms(self, gradients: Tensors) -> Tensors:
        """A micro-batch's gradients, in the form in which they are added."""
        return gradients

    def place_of(self, replica_id: int) -> Any:
        """The tensors that tell `add_up` which part of the batch a local batch is."""
        return ()

    def add_up(self, micro_batches: MicroBatches, place: Any) -> PartialSums:
        if self._plan.takes_one_pass:
            return micro_batches.only_one()
        return accumulation.one_by_one(micro_batches, self._at_once)

    def as_messages(self, gradients: Tensors) -> Tensors:
        return [tf.cast(buffer, self._sent_dtype) for buffer in self.buffers.fuse(gradients)]

    def all_reduce(self, messages: Tensors) -> Tensors:
        """Returns the global gradient, fused into `buffers`."""
        totals = _stock_all_reduce(messages, self._plan.num_replicas)
        return [tf.cast(total, tf.float32) for total in totals]


class FixedOrder:
    """Adds in the order of `official.engine.sums.tree`, so that every layout gives the same bits.

    It has the methods of `AnyOrder`.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], plan: Plan, at_once: int) -> None:
        # Each tensor has a stack of its own, so they are fused first.
        self.buffers = Buffers(shapes, fuse=plan.num_replicas > 1 or plan.num_micro_batches > 1)
        self._plan = plan
        self._at_once = at_once
        self._subtrees = [tree.subtrees(plan, replica) for replica in range(plan.num_replicas)]
        self._nodes = [node for nodes in self._subtrees for node in nodes]
        self._most_subtrees = max(map(len, self._subtrees))  # Of any replica.

    def as_terms(self, gradients: Tensors) -> Tensors:
        return self.buffers.fuse(gradients)

    def place_of(self, replica_id: int) -> tf.Tensor:
        """The slots of its micro-batches. All replicas run one graph, so they are padded."""
        slots = self._slots(replica_id)
        longest = max(len(self._slots(other)) for other in range(self._plan.num_replicas))
        return tf.constant(slots + [-1] * (longest - len(slots)))

    def _slots(self, replica_id: int) -> list[int]:
        """A replica with fewer subtrees than others makes up the number with zeros."""
        nodes = self._subtrees[replica_id]
        own = [slot for base, node in enumerate(nodes) for slot in tree.slots(node, base)]
        return [*own, *range(len(nodes), self._most_subtrees)]

    def add_up(self, micro_batches: MicroBatches, place: tf.Tensor) -> PartialSums:
        """The gradients of several subtrees are not added, but stacked."""
        if self._plan.takes_one_pass:
            return micro_batches.only_one()
        return accumulation.on_a_stack(micro_batches, place, self._most_subtrees, self._at_once)

    def as_messages(self, gradients: Tensors) -> Tensors:
        return gradients

    def all_reduce(self, messages: Tensors) -> Tensors:
        if len(self._nodes) <= 2:  # Any order will do, because a + b is b + a.
            totals = _stock_all_reduce(messages, self._plan.num_replicas)
        else:
            rows = [tf.reshape(message, [self._most_subtrees, -1]) for message in messages]
            totals = exchange.all_reduce_with(self._add_up_subtrees, rows)
        specs = self.buffers.specs(tf.float32)
        return [tf.reshape(total, spec.shape) for total, spec in zip(totals, specs, strict=True)]

    def _add_up_subtrees(self, sums: tf.Tensor) -> tf.Tensor:
        """From [replicas, subtrees, values] to [values]."""
        by_node: dict[range, tf.Tensor] = {}
        for nodes, of_replica in zip(self._subtrees, tf.unstack(sums), strict=True):
            by_node.update(zip(nodes, tf.unstack(of_replica), strict=False))
        return tree.total(range(self._plan.num_micro_batches), by_node)


def _stock_all_reduce(messages: Tensors, num_replicas: int) -> Tensors:
    # The last layers' gradients are ready first, so they travel during the backward pass.
    totals = [fixed_point.all_reduce(message, num_replicas) for message in reversed(messages)]
    return totals[::-1]

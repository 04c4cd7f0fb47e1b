"""Adds up the micro-batches of one replica's share, inside a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from official.arithmetic import ceil_div
from official.datasets.pipeline import add_rows, take_rows
from official.datasets.source import Batch
from official.training import tree


class Scaling(NamedTuple):
    """What turns a micro-batch's sums into its part of the global loss. All are float32 []."""

    normalizers: dict[str, tf.Tensor]  # Totals over the global batch, by loss term.
    batch_size: tf.Tensor  # The normalizer of every other term.
    loss_scale: tf.Tensor  # 1, except under fp16.
    weight: tf.Tensor  # 0 for a row that only stands in; see `in_one_pass`.


class Terms(NamedTuple):
    """What some micro-batches add to the sums of a step."""

    gradients: list[tf.Tensor]  # float32: one for each trainable variable, or for each buffer.
    ledger: tf.Tensor  # int64 [n]: losses and metrics, packed by a `Ledger`.
    moving_averages: tf.Tensor  # int64 [m]: packed by `MovingAverages`.


class MicroBatches:
    """The micro-batches of `size` examples in a share, numbered from 0. `run` is traced once."""

    def __init__(
        self,
        run: Callable[[Batch, Scaling], Terms],
        share: Batch,
        scaling: Scaling,
        size: int,
        use_xla: bool,
    ) -> None:
        function = tf.function(run, jit_compile=use_xla, autograph=False)
        self._run = function.get_concrete_function(share, scaling)
        self._share = share
        self._scaling = scaling
        self._size = size
        self.specs: Terms = _each(tf.TensorSpec.from_tensor, self._run.structured_outputs)
        # The last batch of an epoch may have fewer than the plan, or none.
        self.count: tf.Tensor = ceil_div(tf.shape(share["id"])[0], size)

    def terms(self, index: tf.Tensor) -> Terms:
        start = index * self._size
        return self._run(take_rows(self._share, start, start + self._size), self._scaling)

    def zeros(self) -> Terms:
        return _each(lambda spec: tf.zeros(spec.shape, spec.dtype), self.specs)

    def only_one(self) -> Terms:
        """The terms of a share that has at most one micro-batch, without a loop."""
        return tf.cond(self.count > 0, lambda: self._run(self._share, self._scaling), self.zeros)


def one_by_one(micro_batches: MicroBatches, at_once: int) -> Terms:
    """Adds each micro-batch to the total of those before it."""

    def add_next(index: tf.Tensor, totals: Terms) -> tuple[tf.Tensor, Terms]:
        return index + 1, _each(tf.add, totals, micro_batches.terms(index))

    _, totals = tf.while_loop(
        lambda index, _: index < micro_batches.count,
        add_next,
        loop_vars=(0, micro_batches.zeros()),
        parallel_iterations=at_once,
    )
    return totals


def by_halves(micro_batches: MicroBatches, node: tf.Tensor, depth: int, at_once: int) -> Terms:
    """Adds up a subtree of `official.training.tree`, in one nested loop for each of its levels.

    Args:
        micro_batches: Those of a share.
        node: int32 [2], the subtree's first micro-batch and the one after its last.
        depth: The most levels that it can have below its root.
        at_once: About how many micro-batches may run at once.
    """
    specs = micro_batches.specs
    nothing = _each(lambda spec: tf.zeros([0], spec.dtype), specs)
    any_shapes = _each(lambda _: tf.TensorShape(None), specs)

    def add_up(start: tf.Tensor, stop: tf.Tensor, depth: int, at_once: int) -> Terms:
        if depth == 0:
            return micro_batches.terms(start)
        middle = tree.middle(start, stop)

        def add_half(first: tf.Tensor, last: tf.Tensor, total: Terms) -> tuple[Any, ...]:
            half = add_up(first, last, depth - 1, ceil_div(at_once, 2))
            # Starting from zeros would take two more passes over the gradient.
            total = tf.cond(first == start, lambda: half, lambda: _each(tf.add, total, half))
            return last, stop, total

        *_, total = tf.while_loop(
            lambda first, *_: first < tf.minimum(stop, micro_batches.count),
            add_half,
            loop_vars=(start, middle, nothing),
            shape_invariants=(start.shape, middle.shape, any_shapes),
            parallel_iterations=min(at_once, 2),
        )
        return _each(lambda tensor, spec: tf.ensure_shape(tensor, spec.shape), total, specs)

    start, stop = node[0], node[1]
    has_examples = start < tf.minimum(stop, micro_batches.count)
    return tf.cond(has_examples, lambda: add_up(start, stop, depth, at_once), micro_batches.zeros)


def in_one_pass(
    run_micro_batch: Callable[[Batch, Scaling], Terms], share: Batch, scaling: Scaling
) -> Terms:
    """For a forward pass that holds collectives, which every replica must run exactly once.

    Kernels mishandle empty batches, so a replica with no examples runs a row of zeros instead,
    with a weight of 0.
    """
    has_rows = tf.minimum(tf.shape(share["id"])[0], 1)
    batch = add_rows(share, 1 - has_rows)
    terms = run_micro_batch(batch, scaling._replace(weight=tf.cast(has_rows, tf.float32)))
    factor = tf.cast(has_rows, tf.int64)
    return Terms(terms.gradients, terms.ledger * factor, terms.moving_averages * factor)


_each = tf.nest.map_structure

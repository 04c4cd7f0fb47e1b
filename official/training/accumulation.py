"""Adds up the micro-batches of one replica's share, inside a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.pipeline import add_rows, take_rows
from official.datasets.source import Batch


class Scaling(NamedTuple):
    """What turns a micro-batch's sums into its part of the global loss. All are float32 []."""

    normalizers: dict[str, tf.Tensor]  # Totals over the global batch, by loss term.
    batch_size: tf.Tensor  # The normalizer of every other term.
    loss_scale: tf.Tensor  # 1, except under fp16.
    weight: tf.Tensor  # 0 for a row that only stands in; see `in_one_pass`.
    unit: tf.Tensor  # That of a gradient in fixed point.


class Terms(NamedTuple):
    """What some micro-batches add to the sums of a step."""

    gradients: list[tf.Tensor]  # One for each trainable variable, encoded for summing.
    ledger: tf.Tensor  # int64 [n]: losses and metrics, packed by a `Ledger`.
    moving_averages: tf.Tensor  # int64 [m]: packed by `MovingAverages`.


def over_share(
    micro_batch: Callable[[Batch, Scaling], Terms],
    plan: Plan,
    parallel_micro_batches: int,
    use_xla: bool,
) -> Callable[[Batch, Scaling], Terms]:
    """Returns a function that sums `micro_batch` over a share. An empty share gives zeros."""

    def add_up(share: Batch, scaling: Scaling) -> Terms:
        function = tf.function(micro_batch, jit_compile=use_xla, autograph=False)
        concrete = function.get_concrete_function(share, scaling)
        return _accumulate(concrete, share, scaling, plan, parallel_micro_batches)

    return add_up


def _accumulate(
    run_micro_batch: Any, share: Batch, scaling: Scaling, plan: Plan, parallel_micro_batches: int
) -> Terms:
    size = plan.micro_batch_size
    rows = tf.shape(share["id"])[0]

    def zeros() -> Terms:
        outputs = run_micro_batch.structured_outputs
        return tf.nest.map_structure(lambda output: tf.zeros(output.shape, output.dtype), outputs)

    def add_next(start: tf.Tensor, totals: Terms) -> tuple[tf.Tensor, Terms]:
        terms = run_micro_batch(take_rows(share, start, start + size), scaling)
        return start + size, tf.nest.map_structure(tf.add, totals, terms)

    if plan.num_micro_batches <= plan.num_replicas:  # No replica has more than one.
        return tf.cond(rows > 0, lambda: run_micro_batch(share, scaling), zeros)
    _, totals = tf.while_loop(
        lambda start, _: start < rows,
        add_next,
        loop_vars=(0, zeros()),
        parallel_iterations=parallel_micro_batches,
    )
    return totals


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

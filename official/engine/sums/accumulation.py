"""Adds up the micro-batches of one replica's local batch, inside a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from official.arithmetic import ceil_div
from official.datasets.pipeline import add_rows, take_rows
from official.datasets.source import Batch


class Scaling(NamedTuple):
    """What turns a micro-batch's sums into its part of the global loss. All are float32 []."""

    normalizers: dict[str, tf.Tensor]  # Totals over the global batch, by loss term.
    batch_size: tf.Tensor  # The normalizer of every other term.
    loss_scale: tf.Tensor  # 1, except under fp16.
    is_real: tf.Tensor  # 1, or 0 for a row that only stands in; see `in_one_pass`.


class PartialSums(NamedTuple):
    """What some micro-batches add to the sums of a step."""

    gradients: list[tf.Tensor]  # float32: one for each trainable variable, or for each buffer.
    packed_sums: tf.Tensor  # int64 [n]: losses and metrics, packed by a `SumPacker`.
    moving_averages: tf.Tensor  # int64 [m]: packed by `MovingAverages`.


class MicroBatches:
    """The micro-batches of `size` examples in a local batch, numbered from 0."""

    def __init__(
        self,
        run: Callable[[Batch, Scaling], PartialSums],
        local_batch: Batch,
        scaling: Scaling,
        size: int,
        use_xla: bool,
    ) -> None:
        function = tf.function(run, jit_compile=use_xla, autograph=False)
        self._run = function.get_concrete_function(local_batch, scaling)
        self._local_batch = local_batch
        self._scaling = scaling
        self._size = size
        self.specs: PartialSums = _each(tf.TensorSpec.from_tensor, self._run.structured_outputs)
        # The last batch of an epoch may have fewer than the plan, or none.
        self.count: tf.Tensor = ceil_div(tf.shape(local_batch["id"])[0], size)

    def terms(self, index: tf.Tensor) -> PartialSums:
        start = index * self._size
        return self._run(take_rows(self._local_batch, start, start + self._size), self._scaling)

    def zeros(self) -> PartialSums:
        return _each(lambda spec: tf.zeros(spec.shape, spec.dtype), self.specs)

    def only_one(self) -> PartialSums:
        """The terms of a local batch that has at most one micro-batch, without a loop."""
        return tf.cond(
            self.count > 0, lambda: self._run(self._local_batch, self._scaling), self.zeros
        )


def one_by_one(micro_batches: MicroBatches, at_once: int) -> PartialSums:
    """Adds each micro-batch to the total of those before it."""

    def add_next(index: tf.Tensor, totals: PartialSums) -> tuple[tf.Tensor, PartialSums]:
        return index + 1, _each(tf.add, totals, micro_batches.terms(index))

    _, totals = tf.while_loop(
        lambda index, _: index < micro_batches.count,
        add_next,
        loop_vars=(0, micro_batches.zeros()),
        parallel_iterations=at_once,
    )
    return totals


def on_a_stack(
    micro_batches: MicroBatches, slots: tf.Tensor, kept: int, at_once: int
) -> PartialSums:
    """Adds the gradients in the order of `official.engine.sums.tree`.

    Args:
        micro_batches: Those of a local batch.
        slots: int32 [steps]: as `tree.slots` returns them, and perhaps -1 after those.
        kept: How many sums are on the stack in the end.
        at_once: How many micro-batches may run at once.

    Returns:
        Sums whose gradients are [kept, ...].
    """

    def push(
        terms: PartialSums, index: tf.Tensor, height: tf.Tensor, stack: PartialSums
    ) -> tuple[Any, ...]:
        slot = slots[index]

        def pop_and_add(top: tf.Tensor, sums: list[tf.Tensor]) -> tuple[Any, ...]:
            return top - 1, [
                array.read(top) + s for array, s in zip(stack.gradients, sums, strict=True)
            ]

        _, sums = tf.while_loop(
            lambda top, _: top >= slot, pop_and_add, (height - 1, terms.gradients)
        )
        gradients = [array.write(slot, s) for array, s in zip(stack.gradients, sums, strict=True)]
        exact_totals = _each(tf.add, stack[1:], terms[1:])
        return index + 1, slot + 1, PartialSums(gradients, *exact_totals)

    arrays = [
        tf.TensorArray(spec.dtype, size=kept, dynamic_size=True, element_shape=spec.shape)
        for spec in micro_batches.specs.gradients
    ]
    state = tf.while_loop(
        lambda index, *_: index < micro_batches.count,
        lambda index, *rest: push(micro_batches.terms(index), index, *rest),
        loop_vars=(0, 0, micro_batches.zeros()._replace(gradients=arrays)),
        parallel_iterations=at_once,
    )
    # Zeros stand in for the micro-batches that a short batch lacks.
    num_steps = tf.reduce_sum(tf.minimum(slots + 1, 1))
    *_, stack = tf.while_loop(
        lambda index, *_: index < num_steps,
        lambda *state: push(micro_batches.zeros(), *state),
        loop_vars=state,
    )
    return stack._replace(gradients=[_lowest(array, kept) for array in stack.gradients])


def _lowest(array: tf.TensorArray, count: int) -> tf.Tensor:
    return tf.stack([array.read(slot) for slot in range(count)])


def in_one_pass(
    run_micro_batch: Callable[[Batch, Scaling], PartialSums], local_batch: Batch, scaling: Scaling
) -> PartialSums:
    """For a forward pass that holds collectives, which every replica must run exactly once.

    Kernels mishandle empty batches, so a replica with no examples runs a row of zeros instead,
    with `is_real` 0.
    """
    has_rows = tf.minimum(tf.shape(local_batch["id"])[0], 1)
    batch = add_rows(local_batch, 1 - has_rows)
    terms = run_micro_batch(batch, scaling._replace(is_real=tf.cast(has_rows, tf.float32)))
    factor = tf.cast(has_rows, tf.int64)
    return PartialSums(terms.gradients, terms.packed_sums * factor, terms.moving_averages * factor)


_each = tf.nest.map_structure

"""An all-reduce whose order of adding is the caller's, and not that of NCCL, Gloo or the ring.

Each replica reduces one slice: it receives that slice from all replicas, and sends them the result.
So as many bytes travel as in a ring.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from official.arithmetic import ceil_div
from official.internals import strategy_hooks


def all_reduce_with(
    reduce: Callable[[tf.Tensor], tf.Tensor], buffers: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Call it on every replica, in a graph.

    Args:
        reduce: From float32 [replicas, terms, values] to [values], each value by itself.
        buffers: Each is float32 [terms, size].

    Returns:
        For each buffer, [size].
    """
    replica = tf.distribute.get_replica_context()
    count = replica.num_replicas_in_sync

    # TensorFlow may rank GPUs by their links, so each row's sender says who it is.
    own_name = tf.cast(tf.range(count) == replica.replica_id_in_sync_group, tf.float32)
    senders = _all_to_all(tf.tile(own_name[None], [count, 1]))  # [rows, replicas]
    row_of_replica = tf.argmax(senders, axis=0)

    received = [_all_to_all(_slices(buffer, count)) for buffer in buffers]
    results = [reduce(tf.gather(rows, row_of_replica)) for rows in received]
    wholes = [_all_to_all(tf.tile(result[None], [count, 1])) for result in results]
    return [
        tf.reshape(whole, [-1])[: buffer.shape[1]]
        for whole, buffer in zip(wholes, buffers, strict=True)
    ]


def _slices(buffer: tf.Tensor, count: int) -> tf.Tensor:
    """From [terms, size] to [count, terms, size / count], with zeros at the end."""
    terms, size = buffer.shape
    width = ceil_div(size, count)
    padded = tf.pad(buffer, [[0, 0], [0, count * width - size]])
    return tf.transpose(tf.reshape(padded, [terms, count, width]), [1, 0, 2])


def _all_to_all(rows: tf.Tensor) -> tf.Tensor:
    """Row i goes to the replica of rank i, and row i of the result comes from it."""
    replica = tf.distribute.get_replica_context()
    if strategy_hooks.has_collectives(replica.strategy):
        return tf.ensure_shape(strategy_hooks.all_to_all(replica, rows), rows.shape)
    return replica.merge_call(_copy_between_devices, args=(tf.unstack(rows),))


def _copy_between_devices(strategy: tf.distribute.Strategy, rows: Sequence[tf.Tensor]) -> tf.Tensor:
    def receive(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
        index = context.replica_id_in_sync_group
        with tf.device(strategy.extended.worker_devices[index]):
            return tf.stack(strategy.experimental_local_results(rows[index]))

    return strategy.experimental_distribute_values_from_function(receive)

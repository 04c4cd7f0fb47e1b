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
    count = tf.distribute.get_replica_context().num_replicas_in_sync
    results = [reduce(all_to_all(_slices(buffer, count))) for buffer in buffers]
    wholes = [all_to_all(tf.tile(result[None], [count, 1])) for result in results]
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


def all_to_all(rows: tf.Tensor) -> tf.Tensor:
    """Row i goes to replica i, and row i of the result comes from it.

    A worker's devices first hand each other the rows for their counterparts on all workers. Then
    those counterparts exchange them. So each collective has one device in each process, which
    TensorFlow's needs: with 12 or more there, it confuses ranks such as 1, 10 and 11, 0.
    """
    replica = tf.distribute.get_replica_context()
    devices = len(replica.strategy.extended.worker_devices)
    workers = replica.num_replicas_in_sync // devices

    blocks = tf.reshape(rows, [workers, devices, *rows.shape[1:]])  # [to worker, to device, ...]
    if devices > 1:  # It gives [to worker, from device, ...].
        blocks = replica.merge_call(_copy_between_devices, args=(tf.unstack(blocks, axis=1),))
    if workers > 1:  # It gives [from worker, from device, ...].
        blocks = strategy_hooks.all_to_all_between_workers(replica, blocks)
    return tf.reshape(blocks, rows.shape)


def _copy_between_devices(strategy: tf.distribute.Strategy, rows: Sequence[tf.Tensor]) -> tf.Tensor:
    devices = strategy.extended.worker_devices

    def receive(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
        index = context.replica_id_in_sync_group % len(devices)
        with tf.device(devices[index]):
            return tf.stack(strategy.experimental_local_results(rows[index]), axis=1)

    return strategy.experimental_distribute_values_from_function(receive)

"""Horovod as a `tf.distribute.Strategy`, with one replica in each rank.

It is TensorFlow's MultiWorkerMirroredStrategy with the collectives swapped for Horovod's, so its
variables, datasets and checkpoints behave as that one's do. Horovod's Keras wrappers are not used:
they predate Keras 3, and crash or skip the all-reduce there.
"""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from official import internals
from official.distribute.cluster import Cluster
from official.distribute.devices import claim_devices
from official.distribute.layout import Layout
from official.errors import UserError


class HorovodStrategy(tf.distribute.Strategy):
    """Runs one replica on `device` in each Horovod rank. Starts Horovod if need be.

    By default each rank takes a GPU of its own and hides the others, or else the CPU.
    """

    def __init__(self, device: str | None = None) -> None:
        hvd.init()
        if device is None:
            ranks = Cluster(local_index=hvd.local_rank(), local_size=hvd.local_size())
            [device] = claim_devices(Layout("horovod", None, ranks))
        super().__init__(internals.ExtendedOnCollectives(self, device, _Collectives()))

    @contextlib.contextmanager
    def timeline(self, path: Path) -> Iterator[None]:
        """Has rank 0 write Horovod's timeline of what all ranks do meanwhile."""
        hvd.start_timeline(str(path))
        try:
            yield
        finally:
            hvd.stop_timeline()


class _Collectives:
    """Horovod's, as `internals.Collectives` describes them."""

    def size(self) -> int:
        return int(hvd.size())

    def rank(self) -> int:
        return int(hvd.rank())

    def all_reduce(self, op: tf.distribute.ReduceOp, local: Any) -> Any:
        if isinstance(local, tf.IndexedSlices):
            rows = _divide(op, _all_gather(local.values))
            return tf.IndexedSlices(rows, _all_gather(local.indices), local.dense_shape)
        local = tf.convert_to_tensor(local)
        # Horovod lacks bfloat16, and averages unless it is told otherwise.
        sent = tf.cast(local, tf.float32) if local.dtype == tf.bfloat16 else local
        total = hvd.allreduce(_opaque(sent), op=hvd.Sum, name="HorovodAllreduce")
        return tf.cast(_divide(op, internals.always_run(total)), local.dtype)

    def all_gather(self, local: tf.Tensor, axis: int) -> tf.Tensor:
        # Horovod gathers along the first axis. This swaps `axis` with that one, both ways.
        axes = tf.range(tf.rank(local))
        swap = tf.where(axes == 0, axis, tf.where(axes == axis, 0, axes))
        return tf.transpose(_all_gather(tf.transpose(local, swap)), swap)

    def broadcast(self, local: tf.Tensor) -> tf.Tensor:
        """As bytes, since Horovod lacks some types, such as the uint32 of Keras's seeds."""
        if local.dtype == tf.string or hvd.size() == 1:
            return local
        if local.dtype == tf.bool:
            return hvd.broadcast(local, 0)
        return tf.bitcast(hvd.broadcast(tf.bitcast(local, tf.uint8), 0), local.dtype)

    def check_caller(self) -> None:
        frame = inspect.currentframe()
        while frame:
            if frame.f_globals.get("__name__") == internals.KERAS_TRAINER_MODULE:
                raise UserError(
                    "Keras 3's fit, evaluate and predict do not work across workers. Use "
                    "official.api.supervised, or a loop of your own with strategy.run."
                )
            frame = frame.f_back


def _divide(op: tf.distribute.ReduceOp, total: tf.Tensor) -> tf.Tensor:
    if op == tf.distribute.ReduceOp.SUM:
        return total
    return tf.raw_ops.Div(x=total, y=tf.cast(hvd.size(), total.dtype))


def _all_gather(local: tf.Tensor) -> tf.Tensor:
    return internals.always_run(hvd.allgather(_opaque(local), name="HorovodAllgather"))


def _opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Horovod's ops claim to be pure, so one that is fed a constant would run while compiling."""
    return tensor if tf.executing_eagerly() else tf.raw_ops.PreventGradient(input=tensor)

"""Horovod as a `tf.distribute.Strategy`, with one replica in each rank.

It is TensorFlow's MultiWorkerMirroredStrategy with the collectives swapped for Horovod's, so its
variables, datasets and checkpoints behave as that one's do. Horovod's Keras wrappers are not used:
they predate Keras 3, and crash or skip the all-reduce there.
"""

import contextlib
import inspect
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from official.distribute import all_reduce, cards
from official.distribute.cluster import Cluster
from official.distribute.devices import claim_devices, claimed_gpus
from official.distribute.layout import Layout
from official.errors import UserError
from official.internals import strategy_hooks, tf_hooks

log = logging.getLogger(__name__)


class HorovodStrategy(tf.distribute.Strategy):
    """Runs one replica on `device` in each Horovod rank. Starts Horovod if need be.

    By default each rank takes a GPU of its own and hides the others, or else the CPU.
    """

    def __init__(self, device: str | None = None) -> None:
        hvd.init()
        if device is None:
            ranks = Cluster(local_index=hvd.local_rank(), local_size=hvd.local_size())
            [device] = claim_devices(Layout("horovod", None, ranks))
        spec = tf.DeviceSpec.from_string(device)
        on_gpu = spec.device_type == "GPU"
        takes_nccl = on_gpu and _takes_nccl(spec.device_index or 0)
        collectives = _Collectives(through_host=on_gpu and not takes_nccl)
        super().__init__(strategy_hooks.ExtendedOnCollectives(self, device, collectives))
        on_host = "Gloo" if hvd.gloo_enabled() else "MPI"
        all_reduce.record(self, "NCCL" if takes_nccl else on_host)

    @contextlib.contextmanager
    def timeline(self, path: Path) -> Iterator[None]:
        """Has rank 0 write Horovod's timeline of what all ranks do meanwhile."""
        hvd.start_timeline(str(path))
        try:
            yield
        finally:
            hvd.stop_timeline()


def leave() -> None:
    """Ends Horovod in good order, as it does by itself when Python exits."""
    hvd.shutdown()


def _takes_nccl(gpu: int) -> bool:
    """Decides alike on all ranks, and warns if the gradients of GPUs must go through the host."""
    # A rank may join an elastic job while the others train, so it cannot ask them.
    is_elastic = os.environ.get("HOROVOD_ELASTIC") == "1"
    if not hvd.nccl_built():
        if is_elastic or hvd.size() > 1:
            log.warning(
                "This Horovod is built without NCCL, so gradients go through the host. "
                "Build it again with `python utils/install_horovod.py --nccl`."
            )
        return False
    if is_elastic:
        return True
    own_card = cards.identity(claimed_gpus()[gpu])
    with tf.device("/device:CPU:0"):
        all_cards = hvd.allgather_object(own_card)
    return all_reduce.takes_nccl(None, [all_reduce.Equipment([card]) for card in all_cards])


class _Collectives:
    """Horovod's, as `strategy_hooks.Collectives` describes them."""

    def __init__(self, through_host: bool) -> None:
        self._through_host = through_host

    def _placed(self) -> contextlib.AbstractContextManager[Any]:
        """Horovod takes NCCL for an op on a GPU, and Gloo or MPI for one on the CPU."""
        return tf.device("/device:CPU:0") if self._through_host else contextlib.nullcontext()

    def size(self) -> int:
        return int(hvd.size())

    def rank(self) -> int:
        return int(hvd.rank())

    def all_reduce(self, op: tf.distribute.ReduceOp, local: Any) -> Any:
        if isinstance(local, tf.IndexedSlices):
            rows = _divide(op, self._concatenate(local.values))
            return tf.IndexedSlices(rows, self._concatenate(local.indices), local.dense_shape)
        local = tf.convert_to_tensor(local)
        # Horovod lacks bfloat16, and averages unless it is told otherwise.
        sent = tf.cast(local, tf.float32) if local.dtype == tf.bfloat16 else local
        with self._placed():
            total = hvd.allreduce(_opaque(sent), op=hvd.Sum, name="HorovodAllreduce")
        return tf.cast(_divide(op, tf_hooks.always_run(total)), local.dtype)

    def all_gather(self, local: tf.Tensor, axis: int) -> tf.Tensor:
        # Horovod gathers along the first axis. This swaps `axis` with that one, both ways.
        axes = tf.range(tf.rank(local))
        swap = tf.where(axes == 0, axis, tf.where(axes == axis, 0, axes))
        return tf.transpose(self._concatenate(tf.transpose(local, swap)), swap)

    def all_to_all(self, rows: tf.Tensor) -> tf.Tensor:
        with self._placed():
            return tf_hooks.always_run(hvd.alltoall(_opaque(rows), name="HorovodAlltoall"))

    def broadcast(self, local: tf.Tensor) -> tf.Tensor:
        """As bytes, since Horovod lacks some types, such as the uint32 of Keras's seeds."""
        if local.dtype == tf.string or hvd.size() == 1:
            return local
        with self._placed():
            if local.dtype == tf.bool:
                return hvd.broadcast(local, 0)
            return tf.bitcast(hvd.broadcast(tf.bitcast(local, tf.uint8), 0), local.dtype)

    def check_caller(self) -> None:
        frame = inspect.currentframe()
        while frame:
            if frame.f_globals.get("__name__") == strategy_hooks.KERAS_TRAINER_MODULE:
                raise UserError(
                    "Keras 3's fit, evaluate and predict do not work across workers.",
                    advice="Use official.api.fit, or a loop of your own with strategy.run.",
                )
            frame = frame.f_back

    def _concatenate(self, local: tf.Tensor) -> tf.Tensor:
        with self._placed():
            return tf_hooks.always_run(hvd.allgather(_opaque(local), name="HorovodAllgather"))


def _divide(op: tf.distribute.ReduceOp, total: tf.Tensor) -> tf.Tensor:
    if op == tf.distribute.ReduceOp.SUM:
        return total
    return tf.raw_ops.Div(x=total, y=tf.cast(hvd.size(), total.dtype))


def _opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Horovod's ops claim to be pure, so one that is fed a constant would run while compiling."""
    return tensor if tf.executing_eagerly() else tf.raw_ops.PreventGradient(input=tensor)

"""Horovod as a `tf.distribute.Strategy`, with one replica in each rank.

It is TensorFlow's MultiWorkerMirroredStrategy with the collectives swapped for Horovod's, so its
variables, datasets and checkpoints behave as that one's do. Horovod's Keras wrappers are not used:
they predate Keras 3, and crash or skip the all-reduce there.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy, device_util, values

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
        super().__init__(_Extended(self, device))

    @contextlib.contextmanager
    def timeline(self, path: Path) -> Iterator[None]:
        """Has rank 0 write Horovod's timeline of what all ranks do meanwhile."""
        hvd.start_timeline(str(path))
        try:
            yield
        finally:
            hvd.stop_timeline()


class _Extended(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    _task_type, _cluster_spec = "worker", None
    # These are asked anew each time, because the ranks of an elastic job change.
    _num_workers = property(lambda self: hvd.size())
    _id_in_cluster = _task_id = property(lambda self: hvd.rank())
    _is_chief = property(lambda self: hvd.rank() == 0)

    def __init__(self, strategy: HorovodStrategy, device: str) -> None:
        # The parent's own set-up would start TensorFlow's collectives.
        tf.compat.v1.distribute.StrategyExtended.__init__(self, strategy)
        self._initialize_single_worker([device])
        self._worker_device = device_util.canonicalize("/device:CPU:0")
        self._cross_device_ops = self._host_cross_device_ops = _Collectives()
        self._communication_options = tf.distribute.experimental.CommunicationOptions()
        self._cfer_fn_cache = weakref.WeakKeyDictionary[Any, Any]()
        self.experimental_enable_get_next_as_optional = True

    def _use_merge_call(self) -> bool:
        return True

    def _call_for_each_replica(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_keras_fit()
        return super()._call_for_each_replica(*args, **kwargs)

    def _experimental_distribute_dataset(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_keras_fit()
        return super()._experimental_distribute_dataset(*args, **kwargs)

    def _get_variable_creator_initial_value(
        self, replica_id: int, device: str, primary_var: Any, **kwargs: Any
    ) -> Callable[[], tf.Tensor]:
        def from_rank_0() -> tf.Tensor:
            with tf.device(device):
                value = kwargs["initial_value"]
                value = value() if callable(value) else value
                value = getattr(value, "wrapped_value", value)  # If it comes from a checkpoint.
                return _broadcast(tf.convert_to_tensor(value, kwargs.get("dtype")))

        return from_rank_0


class _Collectives(tf.distribute.CrossDeviceOps):
    @property
    def _num_between_graph_workers(self) -> int:
        return int(hvd.size())

    def reduce_implementation(self, op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return _deliver(lambda ours: _all_reduce(op, ours), value, destinations)

    def batch_reduce_implementation(
        self, op: Any, pairs: Sequence[tuple[Any, Any]], options: Any
    ) -> list[Any]:
        return [self.reduce_implementation(op, *pair, options) for pair in pairs]

    def _all_reduce(self, op: Any, value: Any, replica_id: int, options: Any) -> Any:
        return tf.nest.map_structure(lambda ours: _all_reduce(op, ours), value)

    def _gather_implementation(self, value: Any, destinations: Any, axis: int, options: Any) -> Any:
        def along_axis(ours: tf.Tensor) -> tf.Tensor:
            # This swaps `axis` with the first, both ways.
            places = tf.range(tf.rank(ours))
            swap = tf.where(places == 0, axis, tf.where(places == axis, 0, places))
            return tf.transpose(_all_gather(tf.transpose(ours, swap)), swap)

        return _deliver(along_axis, value, destinations)


def _deliver(collective: Callable[[Any], Any], value: Any, destinations: Any) -> values.Mirrored:
    [ours] = value.values
    with tf.device(ours.device):
        result = collective(ours)
    place = getattr(destinations, "_primary", destinations)
    with tf.device(place if isinstance(place, str) else place.device):
        return values.Mirrored([tf.identity(result)])


def _all_reduce(op: tf.distribute.ReduceOp, ours: Any) -> Any:
    if isinstance(ours, tf.IndexedSlices):
        rows = _divide(op, _all_gather(ours.values))
        return tf.IndexedSlices(rows, _all_gather(ours.indices), ours.dense_shape)
    ours = tf.convert_to_tensor(ours)
    sent = tf.cast(ours, tf.float32) if ours.dtype == tf.bfloat16 else ours  # Horovod lacks it.
    # Horovod averages unless told otherwise.
    total = _always_run(hvd.allreduce(_opaque(sent), op=hvd.Sum, name="HorovodAllreduce"))
    return tf.cast(_divide(op, total), ours.dtype)


def _divide(op: tf.distribute.ReduceOp, total: tf.Tensor) -> tf.Tensor:
    if op == tf.distribute.ReduceOp.SUM:
        return total
    return tf.raw_ops.Div(x=total, y=tf.cast(hvd.size(), total.dtype))


def _all_gather(ours: tf.Tensor) -> tf.Tensor:
    return _always_run(hvd.allgather(_opaque(ours), name="HorovodAllgather"))


def _broadcast(ours: tf.Tensor) -> tf.Tensor:
    """As bytes, since Horovod lacks some types, such as the uint32 of Keras's seeds."""
    if ours.dtype == tf.string or hvd.size() == 1:
        return ours
    if ours.dtype == tf.bool:
        return hvd.broadcast(ours, 0)
    return tf.bitcast(hvd.broadcast(tf.bitcast(ours, tf.uint8), 0), ours.dtype)


def _opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Horovod's ops claim to be pure, so one that is fed a constant would run while compiling."""
    return tensor if tf.executing_eagerly() else tf.raw_ops.PreventGradient(input=tensor)


def _always_run(result: tf.Tensor) -> tf.Tensor:
    """A rank that has no use for a result would prune its op, and leave the others waiting."""
    if not tf.executing_eagerly() and (manager := result.graph.experimental_acd_manager):
        manager.run_independently(result.op)
    return result


def _refuse_keras_fit() -> None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "keras.src.backend.tensorflow.trainer":
            raise UserError(
                "Keras 3's fit, evaluate and predict do not work across workers. Use "
                "official.api.supervised, or a loop of your own with strategy.run."
            )

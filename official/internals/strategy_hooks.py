"""The private parts of TensorFlow's strategies."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    cross_device_utils,
    device_util,
    values,
)
from tensorflow.python.eager import context
from tensorflow.python.ops import (
    collective_ops,
)

from official import internals

HOOKS = {
    collective_all_reduce_strategy: [
        "CollectiveAllReduceExtended._batch_reduce_to",
        "CollectiveAllReduceExtended._call_for_each_replica",
        "CollectiveAllReduceExtended._enable_check_health",
        "CollectiveAllReduceExtended._experimental_distribute_dataset",
        "CollectiveAllReduceExtended._get_variable_creator_initial_value",
        "CollectiveAllReduceExtended._initialize_local_devices",
        "CollectiveAllReduceExtended._initialize_single_worker",
        "CollectiveAllReduceExtended._local_results",
        "CollectiveAllReduceExtended._use_merge_call",
    ],
    collective_ops: ["all_to_all_v2"],
    cross_device_utils: [
        "CollectiveReplicaLauncher._get_ordering_token",
        "CollectiveReplicaLauncher._next_instance_key",
    ],
    device_util: ["canonicalize"],
    values: ["Mirrored"],
    tf: [
        "distribute.CrossDeviceOps._all_reduce",
        "distribute.CrossDeviceOps._gather_implementation",
        "distribute.CrossDeviceOps._num_between_graph_workers",
        "distribute.ReplicaContext._replica_id",
    ],
    context: ["Context.abort_collective_ops", "Context.configure_coordination_service"],
}
internals.check(HOOKS)


KERAS_TRAINER_MODULE = "keras.src.backend.tensorflow.trainer"
_FIRST_COUNTERPARTS_KEY = 1 << 29  # Far from TensorFlow's own group keys, which count up from 1.


def disable_coordination_service() -> None:
    """That service aborts the process with a stack dump when it misses a peer."""
    context.context().configure_coordination_service(service_type="")


def abort_collectives() -> None:
    """Has all of TensorFlow's collectives fail, now and from now on. Any thread may call it."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, "A worker is lost.")


def all_to_all_between_workers(replica: tf.distribute.ReplicaContext, rows: tf.Tensor) -> tf.Tensor:
    """Exchanges [workers, ...] among the replicas that have the same place on each worker."""
    extended = replica.strategy.extended
    if isinstance(extended, ExtendedOnCollectives):
        return extended._collectives.all_to_all(rows)
    launcher = extended._cross_device_ops._launchers[replica._replica_id]
    return collective_ops.all_to_all_v2(
        rows,
        group_size=rows.shape[0],
        group_key=_FIRST_COUNTERPARTS_KEY + replica._replica_id,
        instance_key=launcher._next_instance_key(),
        communication_hint="ring",  # With "nccl", TensorFlow sends nothing to another process.
        ordering_token=launcher._get_ordering_token(),
    )


class ExtendedOnDevices(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    """The inside of a MultiWorkerMirroredStrategy that takes `devices`, and not all GPUs.

    Attributes:
        sum_over_workers: Another all-reduce, for workers with one device. It may return None,
            to leave a tensor to TensorFlow's.
    """

    _enable_check_health = False  # The watchdog does this, and can tell slow from dead.

    def __init__(self, devices: list[str], *arguments: object) -> None:
        self._chosen_devices = devices
        self.sum_over_workers: Callable[[Any], tf.Tensor | None] | None = None
        super().__init__(*arguments)

    def _batch_reduce_to(self, op: Any, pairs: Sequence[tuple[Any, Any]], options: Any) -> Any:
        """On a CPU, a replica's `all_reduce` comes here."""
        if self.sum_over_workers is None or op != tf.distribute.ReduceOp.SUM:
            return super()._batch_reduce_to(op, pairs, options)
        totals = []
        for value, destination in pairs:
            [local] = self._local_results(value)
            with tf.device(self.worker_devices[0]):
                total = self.sum_over_workers(local)
            if total is None:
                totals += super()._batch_reduce_to(op, [(value, destination)], options)
            else:
                totals.append(values.Mirrored([total]))
        return totals

    def _initialize_local_devices(
        self, _: object, worker_device: str
    ) -> tuple[tuple[str, ...], str]:
        device_type = tf.DeviceSpec.from_string(self._chosen_devices[0]).device_type
        return tuple(worker_device + device for device in self._chosen_devices), device_type


class Collectives(Protocol):
    """What another library must offer to carry a strategy with one replica in each process."""

    def size(self) -> int: ...

    def rank(self) -> int: ...

    def all_reduce(self, op: tf.distribute.ReduceOp, local: Any) -> Any: ...

    def all_gather(self, local: tf.Tensor, axis: int) -> tf.Tensor: ...

    def all_to_all(self, rows: tf.Tensor) -> tf.Tensor: ...

    def broadcast(self, local: tf.Tensor) -> tf.Tensor:
        """Returns the value that rank 0 has."""

    def check_caller(self) -> None:
        """Raises if the strategy is being used in a way that cannot work."""


class ExtendedOnCollectives(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    """The inside of a MultiWorkerMirroredStrategy, with another library's collectives."""

    _task_type = "worker"
    _cluster_spec = None
    # These are asked anew each time, because the ranks of an elastic job change.
    _num_workers = property(lambda self: self._collectives.size())
    _id_in_cluster = _task_id = property(lambda self: self._collectives.rank())
    _is_chief = property(lambda self: self._collectives.rank() == 0)

    def __init__(
        self, strategy: tf.distribute.Strategy, device: str, collectives: Collectives
    ) -> None:
        self._collectives = collectives
        # The parent's own set-up would start TensorFlow's collectives.
        tf.compat.v1.distribute.StrategyExtended.__init__(self, strategy)
        self._initialize_single_worker([device])
        self._worker_device = device_util.canonicalize("/device:CPU:0")
        self._cross_device_ops = self._host_cross_device_ops = _CrossDeviceOps(collectives)
        self._communication_options = tf.distribute.experimental.CommunicationOptions()
        self._cfer_fn_cache = weakref.WeakKeyDictionary[Any, Any]()
        self.experimental_enable_get_next_as_optional = True

    def _use_merge_call(self) -> bool:
        return True

    def _call_for_each_replica(self, *args: Any, **kwargs: Any) -> Any:
        self._collectives.check_caller()
        return super()._call_for_each_replica(*args, **kwargs)

    def _experimental_distribute_dataset(self, *args: Any, **kwargs: Any) -> Any:
        self._collectives.check_caller()
        return super()._experimental_distribute_dataset(*args, **kwargs)

    def _get_variable_creator_initial_value(
        self, replica_id: int, device: str, primary_var: Any, **kwargs: Any
    ) -> Callable[[], tf.Tensor]:
        def from_rank_0() -> tf.Tensor:
            with tf.device(device):
                value = kwargs["initial_value"]
                value = value() if callable(value) else value
                value = getattr(value, "wrapped_value", value)  # If it comes from a checkpoint.
                return self._collectives.broadcast(tf.convert_to_tensor(value, kwargs.get("dtype")))

        return from_rank_0


class _CrossDeviceOps(tf.distribute.CrossDeviceOps):
    def __init__(self, collectives: Collectives) -> None:
        super().__init__()
        self._collectives = collectives

    @property
    def _num_between_graph_workers(self) -> int:
        return self._collectives.size()

    def reduce_implementation(self, op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return _deliver(lambda local: self._collectives.all_reduce(op, local), value, destinations)

    def batch_reduce_implementation(
        self, op: Any, pairs: Sequence[tuple[Any, Any]], options: Any
    ) -> list[Any]:
        return [self.reduce_implementation(op, *pair, options) for pair in pairs]

    def _all_reduce(self, op: Any, value: Any, replica_id: int, options: Any) -> Any:
        return tf.nest.map_structure(lambda local: self._collectives.all_reduce(op, local), value)

    def _gather_implementation(self, value: Any, destinations: Any, axis: int, options: Any) -> Any:
        return _deliver(lambda part: self._collectives.all_gather(part, axis), value, destinations)


def _deliver(collective: Callable[[Any], Any], value: Any, destinations: Any) -> Any:
    """Runs `collective` where this process's part of `value` is, and moves the result."""
    [local] = value.values
    with tf.device(local.device):
        result = collective(local)
    destination = getattr(destinations, "_primary", destinations)
    with tf.device(destination if isinstance(destination, str) else destination.device):
        return values.Mirrored([tf.identity(result)])

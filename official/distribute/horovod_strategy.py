"""Horovod as a `tf.distribute.Strategy`: each rank is one replica with plain variables.

It uses Horovod's tensor collectives alone. Horovod's Keras wrappers predate Keras 3, and crash or
skip the all-reduce there.
"""

from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib


class HorovodStrategy(tf.distribute.Strategy):
    """Runs one replica on `device` in each Horovod rank. Starts Horovod if need be."""

    def __init__(self, device: str = "/device:CPU:0") -> None:
        hvd.init()
        super().__init__(_Extended(self, device))


class _Extended(tf.compat.v1.distribute.StrategyExtended):
    def __init__(self, strategy: HorovodStrategy, device: str) -> None:
        super().__init__(strategy)
        self._device = device

    @property
    def _num_replicas_in_sync(self) -> int:
        return int(hvd.size())

    @property
    def worker_devices(self) -> tuple[str]:
        return (self._device,)

    parameter_devices = worker_devices

    def _in_multi_worker_mode(self) -> bool:
        return self._num_replicas_in_sync > 1

    def _get_local_replica_id(self, replica_id_in_sync_group: int) -> int:
        return 0

    def _use_merge_call(self) -> bool:
        return False

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> tf.Variable:
        kwargs.pop("colocate_with", None)
        with tf.device(self._device):
            return next_creator(**kwargs)

    def variable_created_in_scope(self, variable: tf.Variable) -> bool:
        return variable._distribute_strategy is self._container_strategy()

    def value_container(self, value: Any) -> Any:
        return value

    def _local_results(self, value: Any) -> tuple[Any]:
        return (value,)

    def _experimental_distribute_values_from_function(self, value_fn: Callable[..., Any]) -> Any:
        return value_fn(tf.distribute.experimental.ValueContext(hvd.rank(), hvd.size()))

    def _call_for_each_replica(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        replica = tf.distribute.ReplicaContext(self._container_strategy(), hvd.rank())
        with tf.device(self._device), replica:
            return fn(*args, **kwargs)

    def _update(
        self, variable: Any, fn: Callable[..., Any], args: Any, kwargs: Any, group: bool
    ) -> Any:
        with tf.device(self._device), distribute_lib.UpdateContext(0):
            result = fn(variable, *args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    def _replica_ctx_all_reduce(
        self, reduce_op: tf.distribute.ReduceOp, value: Any, options: Any = None
    ) -> Any:
        # Horovod averages unless told otherwise.
        op = hvd.Sum if reduce_op == tf.distribute.ReduceOp.SUM else hvd.Average
        return tf.nest.map_structure(lambda tensor: hvd.allreduce(tensor, op=op), value)

    def _reduce_to(
        self, reduce_op: tf.distribute.ReduceOp, value: Any, destinations: Any, options: Any
    ) -> Any:
        return self._replica_ctx_all_reduce(reduce_op, tf.convert_to_tensor(value))

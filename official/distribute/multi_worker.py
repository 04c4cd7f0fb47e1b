"""TensorFlow's MultiWorkerMirroredStrategy, on the devices that we choose.

The stock class takes all GPUs or else one CPU, and aborts the process with a stack dump when it
misses a peer. Neither can be changed through its public arguments, so its inside
is replaced.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from official.distribute import all_reduce, network, shared_memory
from official.distribute.cluster import Cluster, bypass_proxies, is_loopback, split_address
from official.distribute.ports.worker_network import PROTECTED_VARIABLE
from official.distribute.shared_memory import SharedMemory
from official.errors import UserError, agreed
from official.internals import strategy_hooks

log = logging.getLogger(__name__)

_Implementation = tf.distribute.experimental.CommunicationImplementation
_HOSTS_GROUP_KEY = 1 << 30  # Far from TensorFlow's own keys, which count up from 1.
_instance_keys = itertools.count(1)


class MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Mirrors variables over `devices` on each worker of `cluster`. Waits until all have come."""

    memory: SharedMemory | None = None  # Large tensors go through it, if there is any.

    def __init__(self, cluster: Cluster, devices: list[str], all_reduce_alg: str | None) -> None:
        if cluster.addresses:
            _check_port_is_free(cluster.addresses[cluster.index])
            bypass_proxies("no_grpc_proxy", cluster.hosts)
            strategy_hooks.disable_coordination_service()
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=_Implementation.RING
        )
        with _private_if_local(cluster):
            extended = strategy_hooks.ExtendedOnDevices(devices, self, _resolver(cluster), options)
        tf.distribute.Strategy.__init__(self, extended)

        # The workers can compare their cards only now. Each collective reads `options` anew.
        if _agree_on_nccl(cluster, devices, all_reduce_alg):
            options.implementation = _Implementation.NCCL
            all_reduce.record(self, "NCCL")
        elif memory := _agree_on_shared_memory(cluster, devices, all_reduce_alg):
            self.memory = memory
            extended.sum_over_workers = functools.partial(_sum_in_shared_memory, memory)
            all_reduce.record(self, "shared memory")
        else:
            all_reduce.record(self, "ring over gRPC" if cluster.size > 1 else "ring")


@contextlib.contextmanager
def _private_if_local(cluster: Cluster) -> Iterator[None]:
    """Anyone who reaches the port that the block opens can run code."""
    if not _is_local(cluster) or PROTECTED_VARIABLE in os.environ:
        yield
        return
    _, port = split_address(cluster.addresses[cluster.index])
    with network.closing_to_other_machines(port) as is_closed:
        yield
    if not is_closed.result():
        log.warning(
            f"This system cannot close TensorFlow's port {port} to other machines, and anyone who "
            "reaches it can run code here. Use a firewall, or --distribution_strategy mirrored, "
            "which opens no port."
        )


def _is_local(cluster: Cluster) -> bool:
    return bool(cluster.hosts) and all(map(is_loopback, cluster.hosts))


def _agree_on_shared_memory(
    cluster: Cluster, devices: list[str], requested: str | None
) -> SharedMemory | None:
    """It serves workers on one machine that have one CPU replica each."""
    if requested or cluster.size == 1 or devices != ["/device:CPU:0"] or not _is_local(cluster):
        return None
    gather = functools.partial(_gather_on_hosts, cluster=cluster)
    return shared_memory.connect(cluster.index, cluster.size, gather)


def _sum_in_shared_memory(memory: SharedMemory, tensor: Any) -> tf.Tensor | None:
    """A small tensor stays with gRPC, which need not wait for Python's lock."""
    count = tensor.shape.num_elements() if isinstance(tensor, tf.Tensor) else None
    if count is None or count < all_reduce.LARGE_TENSOR:
        return None
    # Being stateful, these ops run in the order in which they were made, as all workers must.
    with tf.name_scope("portable"):
        total = tf.numpy_function(memory.sum, [tensor], tensor.dtype, name="CollectiveSum")
    return tf.ensure_shape(total, tensor.shape)


def _agree_on_nccl(cluster: Cluster, devices: list[str], requested: str | None) -> bool:
    """Every worker decides from the same facts, and so alike."""
    equipment = all_reduce.Equipment.here(on_gpu="GPU" in devices[0])
    report = {
        "devices": devices,
        "requested": requested,
        "equipment": dataclasses.asdict(equipment),
    }
    reports = _gather_on_hosts(report, cluster)
    workers = [all_reduce.Equipment(**other["equipment"]) for other in reports]
    try:
        if any(len(other["devices"]) != len(devices) for other in reports):
            raise UserError(
                "The workers have different numbers of devices.", advice="Give all one --num_gpus."
            )
        on_cpu = [index for index, worker in enumerate(workers) if not worker.cards]
        if 0 < len(on_cpu) < len(workers):
            raise UserError(
                f"Worker {on_cpu[0]} runs on the CPU, and others on GPUs.",
                advice="Give each worker a GPU, or all --num_gpus 0.",
            )
        if any(other["requested"] != requested for other in reports):
            raise UserError("The workers differ in --all_reduce_alg.", advice="Give all the same.")
        return all_reduce.takes_nccl(requested, workers)
    except UserError as error:
        raise agreed(error) from None


def _gather_on_hosts(value: Any, cluster: Cluster) -> list[Any]:
    """As `ProcessGroup.gather`, but it works whatever devices the workers have."""
    if cluster.size == 1:
        return [value]
    content = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = np.zeros(cluster.size, np.int64)
    lengths[cluster.index] = len(content)
    lengths = _sum_on_hosts(lengths, cluster)
    rows = np.zeros((cluster.size, lengths.max()), np.int64)
    rows[cluster.index, : len(content)] = content
    rows = _sum_on_hosts(rows, cluster)
    return [json.loads(row.astype(np.uint8).tobytes().rstrip(b"\0")) for row in rows]


def _sum_on_hosts(array: np.ndarray, cluster: Cluster) -> np.ndarray:
    with tf.device("/device:CPU:0"):
        total = tf.raw_ops.CollectiveReduceV2(
            input=array,
            group_size=cluster.size,
            group_key=_HOSTS_GROUP_KEY,
            instance_key=next(_instance_keys),
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )
    return np.asarray(total)


def _resolver(cluster: Cluster) -> tf.distribute.cluster_resolver.ClusterResolver:
    chiefs = int(cluster.has_chief_task)
    jobs = {"chief": cluster.addresses[:chiefs], "worker": cluster.addresses[chiefs:]}
    is_chief_task = cluster.index < chiefs
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(
            {job: list(addresses) for job, addresses in jobs.items() if addresses}
        ),
        task_type="chief" if is_chief_task else "worker",
        task_id=0 if is_chief_task else cluster.index - chiefs,
        rpc_layer="grpc",
    )


def _check_port_is_free(address: str) -> None:
    try:
        network.listen_everywhere(split_address(address)[1]).close()
    except OSError as error:
        raise UserError(
            f"This worker cannot listen at {address}: {os.strerror(error.errno or 0)}.",
            advice="End the run that holds the port, or give this one another.",
        ) from None

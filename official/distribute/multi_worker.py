"""TensorFlow's MultiWorkerMirroredStrategy, on the devices that we choose.

The stock class takes all GPUs or else one CPU, and aborts the process with a stack dump when it
misses a peer. Neither can be changed through its public arguments, so its inside
is replaced.
"""

import os
import socket

import tensorflow as tf

from official import internals
from official.distribute.cluster import Cluster, bypass_proxies, split_address
from official.errors import UserError


class MultiWorkerStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """Mirrors variables over `devices` on each worker of `cluster`."""

    def __init__(self, cluster: Cluster, devices: list[str], all_reduce_alg: str | None) -> None:
        if cluster.addresses:
            _check_port_is_free(cluster.addresses[cluster.index])
            bypass_proxies([split_address(address)[0] for address in cluster.addresses])
            internals.disable_coordination_service()
        algorithm = tf.distribute.experimental.CommunicationImplementation[
            (all_reduce_alg or "auto").upper()
        ]
        options = tf.distribute.experimental.CommunicationOptions(implementation=algorithm)
        extended = internals.ExtendedOnDevices(devices, self, _resolver(cluster), options)
        tf.distribute.Strategy.__init__(self, extended)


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
        socket.create_server(("", split_address(address)[1])).close()
    except OSError as error:
        raise UserError(
            f"This worker cannot listen at {address}: {os.strerror(error.errno or 0)}. "
            "End the run that holds the port, or give this one another."
        ) from None

"""Brings the workers of a cluster together, in bounded time, and puts them under the watchdog."""

import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import tensorflow as tf

from official.distribute import network, self_check
from official.distribute.cluster import LAUNCHER_VARIABLE, Cluster, split_address
from official.distribute.heartbeats import Peers
from official.distribute.process_group import ProcessGroup
from official.distribute.watchdog import Watchdog
from official.errors import RunError, UserError

_ASKED_AT_ONCE = 64


def assemble(
    make_strategy: Callable[[], tf.distribute.Strategy],
    cluster: Cluster,
    watchdog: Watchdog,
    heartbeat_port: int = 0,
) -> ProcessGroup:
    """Returns the process group once every worker has come. Ends the process if one never does."""
    if cluster.size == 1:
        process_group = ProcessGroup(make_strategy(), watchdog)
        if process_group.device_type == "GPU" and process_group.num_replicas > 1:
            watchdog.watch_devices()
        return process_group
    with watchdog.deadline(lambda: _explain_absence(cluster, watchdog.seconds_to_join)):
        process_group = ProcessGroup(make_strategy(), watchdog)
        if cluster.is_horovod and process_group.size != cluster.size:
            raise UserError(
                f"The launcher started {cluster.size} ranks, but Horovod sees "
                f"{process_group.size}.",
                advice="Start them with horovodrun, or install MPI's headers and build Horovod "
                "again.",
            )
        join(process_group, cluster, heartbeat_port)
    return process_group


def join(process_group: ProcessGroup, cluster: Cluster, heartbeat_port: int) -> None:
    """Checks that the workers hear each other rightly, and starts their heartbeats."""
    self_check.check_sharing(process_group)
    host, port = own_host(cluster), heartbeat_port
    server = process_group.together(lambda: _listen(host, port) if process_group.is_chief else None)
    invitation: Any = server and [host, server.getsockname()[1], secrets.token_hex(16)]
    host, port, token = process_group.value_of(0, invitation)
    place = cluster.addresses[cluster.index] if cluster.addresses else socket.gethostname()
    names = process_group.gather(f"Worker {process_group.index} ({place}, process {os.getpid()})")
    watchdog = process_group.watchdog
    peers = Peers(token, watchdog.timeout)
    if server:
        with peers.accepting(server):
            process_group.share_error(None)  # That of a worker which cannot connect.
        watchdog.serve(peers, names)
    else:
        connection = process_group.together(lambda: _connect(host, port, process_group))
        peers.add_chief(connection, process_group.index)
        watchdog.join(peers, names)


def own_host(cluster: Cluster) -> str:
    """The address at which the other workers can reach this one."""
    if cluster.addresses:
        return split_address(cluster.addresses[cluster.index])[0]
    if cluster.local_size == cluster.size:
        return "127.0.0.1"
    addresses = psutil.net_if_addrs().get(os.environ.get("HOROVOD_GLOO_IFACE", ""), [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for address in addresses:
            is_link_local = "%" in address.address  # It names an interface that peers lack.
            if address.family == family and not is_link_local:
                return str(address.address)
    return socket.gethostname()


def _listen(host: str, port: int) -> socket.socket:
    try:
        return network.listen_as(host, port)
    except OSError as error:
        raise UserError(
            f"Cannot listen for heartbeats: {error}.", advice="Change --heartbeat_port."
        ) from None


def _connect(host: str, port: int, process_group: ProcessGroup) -> socket.socket:
    try:
        return socket.create_connection((host, port), process_group.watchdog.timeout / 2)
    except OSError as error:
        raise UserError(
            f"Cannot reach the chief's heartbeat port {host}:{port} ({error}).",
            advice="Open a port in the firewall and name it with --heartbeat_port.",
        ) from None


def _explain_absence(cluster: Cluster, timeout: float) -> RunError:
    def answers(address: str) -> bool:
        try:
            socket.create_connection(split_address(address), timeout=2).close()
        except OSError:
            return False
        return True

    # If each of many workers asked all others, they would flood the network.
    asked = cluster.addresses if cluster.index == 0 else cluster.addresses[:_ASKED_AT_ONCE]
    with ThreadPoolExecutor(_ASKED_AT_ONCE) as pool:
        found = list(pool.map(answers, asked))
    absent = [f"Worker {i} ({cluster.addresses[i]})" for i, ok in enumerate(found) if not ok]
    who = ", ".join(absent) or f"One of the {cluster.size} workers"
    # Where a launcher or scheduler starts the workers, nobody forgot one, and a retry may work.
    is_kubernetes_job = "JOB_COMPLETION_INDEX" in os.environ
    is_scheduled = is_kubernetes_job or cluster.origin == "Slurm"
    started_for_us = is_scheduled or LAUNCHER_VARIABLE in os.environ
    return (RunError if started_for_us else UserError)(
        f"{who} did not join within {timeout:g} s. Start every worker with the same "
        f"{cluster.origin}, check the network between them, or raise --peer_timeout."
    )

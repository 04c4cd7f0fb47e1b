"""The one place that chooses a distribution strategy."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.distribute import all_reduce
from official.distribute.cluster import Cluster
from official.distribute.devices import claim_devices
from official.distribute.layout import Layout, check_all_reduce, choose_layout
from official.distribute.multi_worker import MultiWorkerStrategy
from official.distribute.resolvers import find_cluster
from official.errors import UserError

__all__ = [
    "configure_cluster",
    "get_distribution_strategy",
    "get_strategy_scope",
    "per_replica_batch_size",
]


def get_distribution_strategy(
    distribution_strategy: str = "auto",
    num_gpus: int | None = None,
    all_reduce_alg: str | None = None,
    num_packs: int = 1,
    *,
    worker_hosts: Sequence[str] = (),
    task_index: int | None = None,
    cpu_fallback: bool = True,
    cluster: Cluster | None = None,
    num_workers: int | None = None,
    tpu_address: str | None = None,
) -> tf.distribute.Strategy:
    """Returns a strategy for this process. Call it before TensorFlow runs its first op.

    Args:
        distribution_strategy: `auto`, `off`, `one_device`, `mirrored`, `multi_worker_mirrored` or
            `horovod`. `auto`, also called `default`, goes by the launcher, `TF_CONFIG`, Slurm and
            `num_gpus`. `off` gives TensorFlow's default strategy.
        num_gpus: Replicas for each worker; 0 is one on the CPU, -1 all GPUs. By default one GPU
            if there is one, else the CPU.
        all_reduce_alg: `nccl` or `hierarchical_copy` for `mirrored`; `ring` or `nccl` for
            `multi_worker_mirrored`. By default GPUs take NCCL wherever it can work.
        num_packs: How many packs `mirrored` puts gradients into; 0 packs nothing.
        worker_hosts: The `host:port` of each worker, in place of `TF_CONFIG`.
        task_index: This worker's place in `worker_hosts`.
        cpu_fallback: Whether CPU replicas stand in on a machine that has no GPU.
        cluster: This worker's place, if the caller has found that already. The environment is
            then not looked at, and the strategy must be named.
        num_workers: As scripts of tensorflow/models give it. It is checked against the cluster.
        tpu_address: Likewise. It must be empty, as TPUs are not supported.

    Raises:
        UserError: The arguments contradict each other, the launcher or the machine.
    """
    name = distribution_strategy.lower()
    if name == "default":
        name = "auto"
    if tpu_address:
        raise UserError("TPUs are not supported.", advice="Leave out tpu_address.")
    if cluster is None:
        layout = choose_layout(name, num_gpus, 1, worker_hosts, task_index)
    else:
        layout = Layout(name, num_gpus, cluster)
    if num_workers not in (None, 1, layout.cluster.size):
        raise UserError(
            f"num_workers is {num_workers}, but {layout.cluster.origin} has {layout.cluster.size}. "
            "This function starts no processes; describe the cluster with `configure_cluster`."
        )
    if layout.workers_to_start:
        raise UserError(
            "A Horovod rank has one device, and this function starts no processes.",
            advice="Start one rank for each GPU with `horovodrun -np N`.",
        )
    return strategy_for(layout, all_reduce_alg, num_packs, cpu_fallback)


def get_strategy_scope(
    strategy: tf.distribute.Strategy | None,
) -> contextlib.AbstractContextManager[Any]:
    """Returns the scope in which to make variables. Without a strategy, it does nothing."""
    return strategy.scope() if strategy else contextlib.nullcontext()


def configure_cluster(worker_hosts: str | Sequence[str] | None = None, task_index: int = -1) -> int:
    """Sets `TF_CONFIG`, unless a launcher has described a cluster. Returns the number of workers.

    Args:
        worker_hosts: The `host:port` of each worker, as a list or with commas between.
        task_index: This worker's place among them. A lone worker may leave it out.

    Raises:
        ValueError: There are several workers, and no `task_index`.
        UserError: An address or the index is wrong.
    """
    if existing := find_cluster():
        return existing.size
    if not worker_hosts:
        return 1
    if isinstance(worker_hosts, str):
        worker_hosts = [address.strip() for address in worker_hosts.split(",")]
    if len(worker_hosts) == 1:
        task_index = 0
    elif task_index < 0:
        raise ValueError(f"There are {len(worker_hosts)} workers, so each needs its task_index.")
    find_cluster(worker_hosts, task_index)  # This refuses a bad address or index.
    task = {"type": "worker", "index": task_index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": list(worker_hosts)}, "task": task})
    return len(worker_hosts)


def per_replica_batch_size(batch_size: int, num_gpus: int) -> int:
    """Divides a global batch among `num_gpus` replicas, for an input pipeline of your own.

    Raises:
        ValueError: It does not divide evenly. Samestep's own loop has no such limit.
    """
    if num_gpus <= 1:
        return batch_size
    each, left_over = divmod(batch_size, num_gpus)
    if left_over:
        raise ValueError(
            f"The batch size must be a multiple of the {num_gpus} GPUs, but is {batch_size}. "
            f"Try --batch_size={max(each, 1) * num_gpus}."
        )
    return each


def strategy_for(
    layout: Layout, all_reduce_alg: str | None = None, num_packs: int = 1, cpu_fallback: bool = True
) -> tf.distribute.Strategy:
    """Makes the strategy of a layout that is already chosen."""
    check_all_reduce(layout.strategy, all_reduce_alg, num_packs)
    devices = claim_devices(layout, cpu_fallback)
    on_gpu = "GPU" in devices[0]
    if all_reduce_alg in ("nccl", "hierarchical_copy") and not on_gpu:
        raise UserError(
            f"--all_reduce_alg {all_reduce_alg} needs GPUs.", advice="Leave it out on the CPU."
        )
    if num_packs != 1 and not on_gpu:
        raise UserError("--num_packs needs GPUs.", advice="Leave it out on the CPU.")
    if layout.strategy == "horovod":
        try:
            from official.distribute.horovod_strategy import HorovodStrategy
        except (ImportError, tf.errors.NotFoundError) as error:
            raise UserError(
                f"Horovod is installed, but does not load with this TensorFlow ({error}).",
                advice="Build it again with `python utils/install_horovod.py`.",
            ) from None
        return HorovodStrategy(devices[0])
    if layout.strategy == "multi_worker_mirrored":
        return MultiWorkerStrategy(layout.cluster, devices, all_reduce_alg)
    if layout.strategy == "mirrored":
        equipment = all_reduce.Equipment.here(on_gpu)
        cross_device_ops, name = all_reduce.for_mirrored(all_reduce_alg, num_packs, equipment)
        strategy = tf.distribute.MirroredStrategy(devices, cross_device_ops)
        all_reduce.record(strategy, name)
        return strategy
    if len(devices) > 1:
        raise UserError(
            f"{layout.strategy} runs on one device, not {len(devices)}.", advice="Use mirrored."
        )
    if layout.strategy == "off":
        return tf.distribute.get_strategy()
    return tf.distribute.OneDeviceStrategy(devices[0])

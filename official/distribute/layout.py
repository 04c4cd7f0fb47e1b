"""Turns the hardware flags and the environment into a layout, without importing TensorFlow."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Literal, get_args

from official.distribute.cluster import LAUNCHER_VARIABLE, Cluster
from official.distribute.resolvers import find_cluster
from official.errors import UserError

StrategyName = Literal["auto", "off", "one_device", "mirrored", "multi_worker_mirrored", "horovod"]
STRATEGIES: tuple[str, ...] = get_args(StrategyName)
ALL_REDUCE_ALGORITHMS = {
    "mirrored": ("nccl", "hierarchical_copy"),
    "multi_worker_mirrored": ("ring", "nccl"),
}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Who computes: the strategy, the workers, and the replicas of each."""

    strategy: str
    num_gpus: int | None  # For each worker. None: one if there is one. -1: all. 0: the CPU.
    cluster: Cluster = dataclasses.field(default_factory=Cluster)
    workers_to_start: int = 0  # If not 0, this process is only their launcher. -1: one a GPU.


def choose_layout(
    strategy: str = "auto",
    num_gpus: int | None = None,
    num_workers: int = 1,
    worker_hosts: Sequence[str] = (),
    task_index: int | None = None,
    env: Mapping[str, str] = os.environ,
) -> Layout:
    """Resolves `auto`, and refuses flags that contradict each other or the launcher."""
    if strategy not in STRATEGIES:
        raise UserError(
            f"Unknown distribution strategy {strategy!r}.", advice=f"Use {', '.join(STRATEGIES)}."
        )
    if num_gpus is not None and num_gpus < -1:
        raise UserError(
            f"--num_gpus is {num_gpus}.", advice="Give a count, 0 for the CPU, or -1 for all."
        )
    cluster = find_cluster(worker_hosts, task_index, env)
    if cluster and num_workers not in (1, cluster.size) and LAUNCHER_VARIABLE not in env:
        raise UserError(
            f"--num_workers {num_workers} starts workers on this machine, but this process is "
            f"already one of {cluster.size} from {cluster.origin}.",
            advice="Leave the flag out.",
        )
    if strategy == "auto":
        strategy = _automatic_strategy(cluster, num_workers, num_gpus)
    if strategy == "horovod":
        return _horovod_layout(cluster, num_workers, num_gpus, LAUNCHER_VARIABLE in env)
    if strategy == "multi_worker_mirrored":
        if cluster and cluster.is_horovod:
            raise UserError(
                "horovodrun and mpirun start Horovod ranks.",
                advice="Use --distribution_strategy horovod, or start multi_worker_mirrored with "
                "--num_workers, TF_CONFIG or srun.",
            )
        to_start = num_workers if num_workers > 1 and not cluster else 0
        return Layout(strategy, num_gpus, cluster or Cluster(), to_start)
    if num_workers > 1 or (cluster and cluster.size > 1):
        raise UserError(
            f"--distribution_strategy {strategy} runs in one process, but "
            f"{cluster.origin if cluster else '--num_workers'} asks for several.",
            advice="Use auto, multi_worker_mirrored or horovod.",
        )
    if strategy != "mirrored" and (num_gpus or 0) > 1:
        raise UserError(
            f"--distribution_strategy {strategy} runs on one device, but --num_gpus is {num_gpus}.",
            advice="Use mirrored or auto.",
        )
    return Layout(strategy, num_gpus)


def check_all_reduce(strategy: str, algorithm: str | None, num_packs: int) -> None:
    known = ALL_REDUCE_ALGORITHMS.get(strategy, ())
    if algorithm is not None and algorithm not in known:
        advice = f"Use {' or '.join(known)}." if known else "Leave it out."
        raise UserError(
            f"--all_reduce_alg {algorithm} does not work with {strategy}.", advice=advice
        )
    if num_packs != 1 and strategy != "mirrored":
        raise UserError(
            f"--num_packs works with mirrored only, not {strategy}.", advice="Leave it out."
        )


def _automatic_strategy(cluster: Cluster | None, num_workers: int, num_gpus: int | None) -> str:
    if cluster and cluster.is_horovod:
        return "horovod"
    if cluster or num_workers > 1:
        return "multi_worker_mirrored"
    return "one_device" if num_gpus in (None, 0, 1) else "mirrored"


def _horovod_layout(
    cluster: Cluster | None, num_workers: int, num_gpus: int | None, launched_here: bool
) -> Layout:
    if find_spec("horovod") is None:
        raise UserError(
            "Horovod is not installed, and `pip install horovod` fails on this TensorFlow.",
            advice="Build it with `python utils/install_horovod.py` from a Samestep checkout.",
        )
    one_each = num_gpus if num_gpus in (None, 0, -1) else 1
    if cluster is None:
        ranks = -1 if num_gpus == -1 else num_workers * (num_gpus or 1)
        if ranks == -1 and num_workers > 1:
            raise UserError(
                "With Horovod, --num_gpus -1 starts a rank a GPU.", advice="Drop --num_workers."
            )
        return Layout("horovod", one_each, workers_to_start=0 if ranks == 1 else ranks)
    if not cluster.is_horovod:
        raise UserError(
            f"Horovod cannot find its ranks through {cluster.origin}.",
            advice="Start it with horovodrun or mpirun, or use --distribution_strategy "
            "multi_worker_mirrored.",
        )
    if (num_gpus or 0) > 1 and num_gpus != cluster.local_size and not launched_here:
        raise UserError(
            f"--num_gpus is {num_gpus}, but the launcher started {cluster.local_size} ranks on "
            "this host, and a Horovod rank has one device.",
            advice="Leave the flag out.",
        )
    return Layout("horovod", None if one_each == -1 else one_each, cluster)

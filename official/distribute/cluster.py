"""Finds this process's place among the workers, from flags and from the launcher's environment."""

import dataclasses
import ipaddress
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence

import psutil

from official.errors import UserError

# Set by the local launcher for its workers: the folder in which they leave their last words.
LAUNCHER_VARIABLE = "SAMESTEP_LAUNCHER"

# For each launcher of Horovod ranks, the variables that hold: rank, size, local rank, local size.
_RANK_VARIABLES = [
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The workers of a job, as one of them sees them. Worker 0 is the chief."""

    origin: str = "this process"
    index: int = 0
    size: int = 1
    local_index: int = 0  # Among the workers on this host.
    local_size: int = 1
    addresses: tuple[str, ...] = ()  # Empty for Horovod, whose ranks find each other.
    has_chief_task: bool = False  # TF_CONFIG names the first address "chief" or "master".
    is_elastic: bool = False  # Horovod ranks come and go; the numbers above are the first ones.

    @property
    def is_horovod(self) -> bool:
        return self.origin == "horovodrun or mpirun"


def find_cluster(
    worker_hosts: Sequence[str] = (),
    task_index: int | None = None,
    env: Mapping[str, str] = os.environ,
) -> Cluster | None:
    """Returns the cluster that this process was started in, if any."""
    if worker_hosts or task_index is not None:
        if not worker_hosts or task_index is None:
            raise UserError("--worker_hosts and --task_index go together. Give both.")
        return _from_addresses("--worker_hosts", worker_hosts, task_index, "--task_index")
    for variables in _RANK_VARIABLES:
        if all(name in env for name in variables):
            index, size, local_index, local_size = (int(env[name]) for name in variables)
            elastic = env.get("HOROVOD_ELASTIC") == "1"
            return Cluster(
                "horovodrun or mpirun", index, size, local_index, local_size, is_elastic=elastic
            )
    if env.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return _from_tf_config(env["TF_CONFIG"])
    if LAUNCHER_VARIABLE in env or _is_in_slurm_terminal(env):
        return None
    # Only `srun` sets the step's variables; a batch script's own shell is a single process.
    if int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return _from_slurm(env)
    _refuse_unknown_launcher(env)
    return None


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def bypass_proxies(hosts: Sequence[str]) -> None:
    """gRPC and Horovod send even cluster traffic to `http_proxy`, unless the host is listed."""
    for name in ("no_grpc_proxy", "no_proxy"):
        listed = os.environ.get(name) or os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ[name] = ",".join(filter(None, [listed, *dict.fromkeys(hosts)]))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_in_slurm_terminal(env: Mapping[str, str]) -> bool:
    """Whether this was typed into the shell of `srun --pty`, so that no other task runs it."""
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        # The tasks of an `srun` that is typed there inherit the variable, but not the terminal.
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, psutil.Error):
        return True


def _refuse_unknown_launcher(env: Mapping[str, str]) -> None:
    """Ranks that cannot find each other would each train alone, and all seem to succeed."""
    for rank, size, *local in _RANK_VARIABLES:
        if rank in env and env.get(size) != "1":
            missing = " and ".join(name for name in (size, *local) if name not in env)
            raise UserError(
                f"{rank} is set, but not {missing}, so this rank cannot find its place. Start the "
                "ranks with horovodrun, mpirun or srun, or give --worker_hosts and --task_index. "
                f"For a run of its own, unset {rank}."
            )


def _from_addresses(origin: str, addresses: Sequence[str], index: int, field: str) -> Cluster:
    for position, address in enumerate(addresses):
        match = re.fullmatch(r"[^\s/]+:(\d+)", address) if isinstance(address, str) else None
        if not match or not 0 < int(match[1]) < 65536:
            raise UserError(f"{origin} has the address {address!r}. Write it as host:port.")
        if address in addresses[:position]:
            raise UserError(f"{origin} has the address {address} twice. Give each worker its own.")
    if not 0 <= index < len(addresses):
        raise UserError(f"{field} is {index}, but {origin} has tasks 0 to {len(addresses) - 1}.")
    hosts = [split_address(address)[0] for address in addresses]
    hosts = ["localhost" if is_loopback(host) else host for host in hosts]
    local_index, local_size = hosts[:index].count(hosts[index]), hosts.count(hosts[index])
    return Cluster(origin, index, len(addresses), local_index, local_size, tuple(addresses))


def _from_tf_config(text: str) -> Cluster:
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"TF_CONFIG is not valid JSON: {error}.") from None
    for field in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(field), dict):
            raise UserError(f'TF_CONFIG needs an object under "{field}".')
    jobs, task = config["cluster"], config["task"]
    for job, addresses in jobs.items():
        if job not in ("chief", "master", "worker"):
            raise UserError(
                f'TF_CONFIG has cluster.{job}. Only "chief" or "master", and "worker" tasks run.'
            )
        if not isinstance(addresses, list):
            raise UserError(f"cluster.{job} in TF_CONFIG must be a list of host:port.")
    if jobs.get("chief") and jobs.get("master"):
        raise UserError("TF_CONFIG has both cluster.chief and cluster.master. Give one.")
    chief_job = "master" if jobs.get("master") else "chief"  # Kubeflow's TFJob allows either.
    chiefs = jobs.get(chief_job, [])
    if len(chiefs) > 1:
        raise UserError(f"cluster.{chief_job} in TF_CONFIG has {len(chiefs)} addresses. Give one.")
    job, index = task.get("type"), str(task.get("index"))
    if not isinstance(job, str) or not jobs.get(job):
        raise UserError(f"task.type in TF_CONFIG is {job!r}, but the cluster has {list(jobs)}.")
    if not index.isdecimal() or int(index) >= len(jobs[job]):
        raise UserError(
            f"task.index in TF_CONFIG is {index}, "
            f"but cluster.{job} has tasks 0 to {len(jobs[job]) - 1}."
        )
    position = int(index) + (len(chiefs) if job == "worker" else 0)
    cluster = _from_addresses("TF_CONFIG", chiefs + jobs.get("worker", []), position, "task.index")
    return dataclasses.replace(cluster, has_chief_task=bool(chiefs))


def _from_slurm(env: Mapping[str, str]) -> Cluster:
    try:
        nodes = _expand_nodes(env["SLURM_STEP_NODELIST"])
        tasks = [
            int(count)
            for count, repeats in re.findall(
                r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"]
            )
            for _ in range(int(repeats or 1))
        ]
        # Jobs that share a node must not share ports, and all stay below the ephemeral range.
        first_port = 12000 + int(env["SLURM_JOB_ID"]) % 1000 * 16
        addresses = [
            f"{node}:{first_port + slot}"
            for node, count in zip(nodes, tasks, strict=True)
            for slot in range(count)
        ]
        # SLURM_PROCID would give the wrong host when tasks are dealt out to nodes in turn.
        index = sum(tasks[: int(env["SLURM_NODEID"])]) + int(env["SLURM_LOCALID"])
    except (KeyError, ValueError) as error:
        raise UserError(f"Slurm's environment is incomplete ({error}). Start with srun.") from None
    return _from_addresses("Slurm", addresses, index, "SLURM_LOCALID")


def _expand_nodes(nodes: str) -> list[str]:
    """Expands Slurm's notation: "n[08-09],gpu3" is n08, n09 and gpu3."""

    def numbers(ranges: str) -> list[str]:
        bounds = [part.split("-") for part in ranges.split(",")]
        return [str(n).zfill(len(b[0])) for b in bounds for n in range(int(b[0]), int(b[-1]) + 1)]

    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", nodes):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [numbers(part) if i % 2 else [part] for i, part in enumerate(parts)]
        names += ["".join(choice) for choice in itertools.product(*choices)]
    return names

"""Finds this process's place among the workers, from flags and from the launcher's environment."""

import dataclasses
import ipaddress
import itertools
import json
import math
import os
import re
import reprlib
from collections.abc import Mapping, Sequence

import psutil

from official.errors import UserError

# Set by the local launcher for its workers: the folder in which they leave their last words.
LAUNCHER_VARIABLE = "SAMESTEP_LAUNCHER"
MAX_WORKERS = 2**16

_MAX_HOST_LENGTH = 255
_SLURM_TASKS = re.compile(r"(\d{1,9})(?:\(x(\d{1,9})\))?")  # "2(x3)" is 2 on each of 3 nodes.
_SLURM_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_SLURM_ADVICE = "Start with srun, and leave its variables as they are."
_LAUNCHER_ADVICE = (
    "Start the ranks with horovodrun, mpirun or srun, or give --worker_hosts and --task_index. "
    "For a run of its own, unset {}."
)

# For each launcher of Horovod ranks, the variables that hold: rank, size, local rank, local size.
_RANK_VARIABLES = [
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]
# Variables of PMIx, of HPE's PALS and of torchrun, with the value that a lone process has.
_SIGNS_OF_OTHER_RANKS = {"PMIX_RANK": "0", "PALS_RANKID": "0", "WORLD_SIZE": "1"}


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

    @property
    def joins_only_once(self) -> bool:
        """Whether a worker that starts anew can no longer join the others, as under MPI."""
        return self.is_horovod and "HOROVOD_GLOO_RENDEZVOUS_ADDR" not in os.environ


def find_cluster(
    worker_hosts: Sequence[str] = (),
    task_index: int | None = None,
    env: Mapping[str, str] = os.environ,
) -> Cluster | None:
    """Returns the cluster that this process was started in, if any."""
    if worker_hosts or task_index is not None:
        if not worker_hosts or task_index is None:
            raise UserError("--worker_hosts and --task_index go together.", advice="Give both.")
        return _from_addresses("--worker_hosts", worker_hosts, task_index, "--task_index")
    for variables in _RANK_VARIABLES:
        if all(name in env for name in variables):
            return _from_ranks(env, variables)
    if env.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return _from_tf_config(env["TF_CONFIG"])
    if LAUNCHER_VARIABLE in env or _is_in_slurm_terminal(env):
        return None
    # Only `srun` sets the step's variables; a batch script's own shell is a single process.
    if "SLURM_STEP_NUM_TASKS" in env and _number(env, "SLURM_STEP_NUM_TASKS") > 1:
        return _from_slurm(env)
    _refuse_unknown_launcher(env)
    return None


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def bypass_proxies(variable: str, hosts: Sequence[str]) -> None:
    """gRPC and Horovod send even cluster traffic to a proxy, unless `variable` lists the host."""
    listed = os.environ.get(variable) or os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ[variable] = ",".join(filter(None, [listed, *dict.fromkeys(hosts)]))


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
        task = psutil.Process(_number(env, "SLURM_TASK_PID"))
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
                f"{rank} is set, but not {missing}, so this rank cannot find its place.",
                advice=_LAUNCHER_ADVICE.format(rank),
            )
    for name, when_alone in _SIGNS_OF_OTHER_RANKS.items():
        if env.get(name, when_alone) != when_alone:
            raise UserError(
                f"{name} is {_quoted(env[name])}, so this is one of several ranks, but their "
                "launcher does not say where the others are.",
                advice=_LAUNCHER_ADVICE.format(name),
            )


def _number(env: Mapping[str, str], name: str, least: int = 0, below: int = 2**31) -> int:
    text = env[name].strip()
    if not re.fullmatch(r"[0-9]{1,18}", text) or not least <= int(text) < below:
        raise UserError(
            f"{name} is {_quoted(text)}, but must be a whole number from {least} to {below - 1}.",
            advice="Leave it to the launcher, or unset it for a run of its own.",
        )
    return int(text)


def _from_ranks(env: Mapping[str, str], variables: Sequence[str]) -> Cluster:
    rank_name, size_name, local_rank_name, local_size_name = variables
    size = _number(env, size_name, least=1, below=MAX_WORKERS + 1)
    local_size = _number(env, local_size_name, least=1, below=MAX_WORKERS + 1)
    index = _number(env, rank_name, below=size)
    local_index = _number(env, local_rank_name, below=local_size)
    elastic = env.get("HOROVOD_ELASTIC") == "1"
    return Cluster("horovodrun or mpirun", index, size, local_index, local_size, is_elastic=elastic)


def _is_address(address: object) -> bool:
    if not isinstance(address, str) or not re.fullmatch(r"[^\s/]+:[0-9]{1,9}", address):
        return False
    host, port = split_address(address)
    if not (0 < len(host) <= _MAX_HOST_LENGTH and host.isprintable()):
        return False
    try:
        host.encode("idna")  # As sockets do. It refuses "a..b".
    except UnicodeError:
        return False
    return 0 < port < 65536


def _check_count(origin: str, count: int, noun: str) -> None:
    if count > MAX_WORKERS:
        raise UserError(
            f"{origin} has more than the limit of {MAX_WORKERS:,} {noun}.", advice="Use fewer."
        )


def _from_addresses(origin: str, addresses: Sequence[str], index: int, field: str) -> Cluster:
    _check_count(origin, len(addresses), "workers")
    seen = set()
    for address in addresses:
        if not _is_address(address):
            raise UserError(
                f"{origin} has the address {_quoted(address)}.", advice="Write it as host:port."
            )
        if address in seen:
            raise UserError(
                f"{origin} has the address {address} twice.", advice="Give each worker its own."
            )
        seen.add(address)
    if not 0 <= index < len(addresses):
        raise UserError(f"{field} is {index}, but {origin} has tasks 0 to {len(addresses) - 1}.")
    hosts = [split_address(address)[0] for address in addresses]
    loopbacks = set(filter(is_loopback, set(hosts)))
    hosts = ["localhost" if host in loopbacks else host for host in hosts]
    local_index, local_size = hosts[:index].count(hosts[index]), hosts.count(hosts[index])
    return Cluster(origin, index, len(addresses), local_index, local_size, tuple(addresses))


def _from_tf_config(text: str) -> Cluster:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"TF_CONFIG is not valid JSON: {error}.") from None
    for field in ("cluster", "task"):
        if not isinstance(config, dict) or not isinstance(config.get(field), dict):
            raise UserError(f'TF_CONFIG needs an object under "{field}".')
    # Kubeflow writes an empty list for a kind of task that has no replicas.
    jobs = {job: addresses for job, addresses in config["cluster"].items() if addresses != []}
    task = config["task"]
    for job, addresses in jobs.items():
        if job not in ("chief", "master", "worker"):
            raise UserError(
                f'TF_CONFIG has cluster.{job}. Only "chief" or "master", and "worker" tasks run.'
            )
        if not isinstance(addresses, list):
            raise UserError(f"cluster.{job} in TF_CONFIG must be a list of host:port.")
    if jobs.get("chief") and jobs.get("master"):
        raise UserError("TF_CONFIG has both cluster.chief and cluster.master.", advice="Give one.")
    chief_job = "master" if jobs.get("master") else "chief"  # Kubeflow's TFJob allows either.
    chiefs = jobs.get(chief_job, [])
    if len(chiefs) > 1:
        raise UserError(
            f"cluster.{chief_job} in TF_CONFIG has {len(chiefs)} addresses.", advice="Give one."
        )
    job, index = task.get("type"), task.get("index")
    if not isinstance(job, str) or not jobs.get(job):
        raise UserError(
            f"task.type in TF_CONFIG is {_quoted(job)}, but the cluster has {list(jobs)}."
        )
    if isinstance(index, str) and re.fullmatch(r"\d{1,18}", index):
        index = int(index)
    if type(index) is not int or not 0 <= index < len(jobs[job]):
        raise UserError(
            f"task.index in TF_CONFIG is {_quoted(index)}, "
            f"but cluster.{job} has tasks 0 to {len(jobs[job]) - 1}."
        )
    position = index + (len(chiefs) if job == "worker" else 0)
    cluster = _from_addresses("TF_CONFIG", chiefs + jobs.get("worker", []), position, "task.index")
    return dataclasses.replace(cluster, has_chief_task=bool(chiefs))


def _quoted(value: object) -> str:
    """A value of any length or depth, short enough for a message."""
    return repr(value[:300]) if isinstance(value, str) else reprlib.repr(value)


def _from_slurm(env: Mapping[str, str]) -> Cluster:
    try:
        nodes = _expand_nodes(env["SLURM_STEP_NODELIST"])
        tasks = _expand_tasks(env["SLURM_STEP_TASKS_PER_NODE"])
        if len(nodes) != len(tasks):
            raise UserError(
                f"SLURM_STEP_NODELIST has {len(nodes)} nodes, but SLURM_STEP_TASKS_PER_NODE has "
                f"{len(tasks)}.",
                advice=_SLURM_ADVICE,
            )
        job_id = _number(env, "SLURM_JOB_ID", below=2**32)
        # SLURM_PROCID would give the wrong host when tasks are dealt out to nodes in turn.
        node_id = _number(env, "SLURM_NODEID", below=len(nodes))
        index = sum(tasks[:node_id]) + _number(env, "SLURM_LOCALID", below=tasks[node_id])
    except KeyError as error:
        raise UserError(
            f"Slurm's environment is incomplete ({error}).", advice="Start with srun."
        ) from None
    # Jobs that share a node must not share ports, and all stay below the ephemeral range.
    first_port = 12000 + job_id % 1000 * 16
    addresses = [
        f"{node}:{first_port + slot}"
        for node, count in zip(nodes, tasks, strict=True)
        for slot in range(count)
    ]
    return _from_addresses("Slurm", addresses, index, "SLURM_LOCALID")


def _expand_tasks(notation: str) -> list[int]:
    """Returns the number of tasks on each node: "1,2(x3)" is 1, 2, 2 and 2."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    groups = []
    for part in notation.split(","):
        match = _SLURM_TASKS.fullmatch(part.strip())
        if not match or int(match[1]) == 0:
            raise UserError(
                f"{name} has {_quoted(part)}, not such as 2 or 2(x3).", advice=_SLURM_ADVICE
            )
        groups.append((int(match[1]), int(match[2] or 1)))
    _check_count(name, sum(count * repeats for count, repeats in groups), "workers")
    return [count for count, repeats in groups for _ in range(repeats)]


def _expand_nodes(notation: str) -> list[str]:
    """Expands Slurm's notation: "n[08-09],gpu3" is n08, n09 and gpu3."""
    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", notation):
        parts = re.split(r"\[([^\[\]]*)\]", pattern)  # Text and ranges alternate.
        choices = []
        for position, part in enumerate(parts):
            choices.append(_expand_ranges(part) if position % 2 else [part])
            count = len(names) + math.prod(map(len, choices))
            _check_count("SLURM_STEP_NODELIST", count, "nodes")
            if sum(len(choice[0]) for choice in choices) > _MAX_HOST_LENGTH:
                raise _bad_nodes(pattern)
        names += map("".join, itertools.product(*choices))
    return names


def _expand_ranges(ranges: str) -> list[str]:
    """Returns "08", "09" and "11" for "08-09,11"."""
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _SLURM_RANGE.fullmatch(part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise _bad_nodes(part)
        _check_count("SLURM_STEP_NODELIST", len(numbers) + len(span), "nodes")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _bad_nodes(part: str) -> UserError:
    return UserError(
        f"SLURM_STEP_NODELIST has {_quoted(part)}, which names no node.", advice=_SLURM_ADVICE
    )

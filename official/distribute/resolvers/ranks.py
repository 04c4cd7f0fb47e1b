"""A cluster from the rank that horovodrun or mpirun gives each process."""

from collections.abc import Mapping, Sequence

from official.distribute.cluster import MAX_WORKERS, Cluster
from official.distribute.resolvers import values
from official.errors import UserError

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


def resolve(env: Mapping[str, str]) -> Cluster | None:
    for variables in _RANK_VARIABLES:
        if all(name in env for name in variables):
            return _from_ranks(env, variables)
    return None


def refuse_unknown_launcher(env: Mapping[str, str]) -> None:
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
                f"{name} is {values.quoted(env[name])}, so this is one of several ranks, but their "
                "launcher does not say where the others are.",
                advice=_LAUNCHER_ADVICE.format(name),
            )


def _from_ranks(env: Mapping[str, str], variables: Sequence[str]) -> Cluster:
    rank_name, size_name, local_rank_name, local_size_name = variables
    size = values.number(env, size_name, least=1, below=MAX_WORKERS + 1)
    local_size = values.number(env, local_size_name, least=1, below=MAX_WORKERS + 1)
    index = values.number(env, rank_name, below=size)
    local_index = values.number(env, local_rank_name, below=local_size)
    elastic = env.get("HOROVOD_ELASTIC") == "1"
    return Cluster("horovodrun or mpirun", index, size, local_index, local_size, is_elastic=elastic)

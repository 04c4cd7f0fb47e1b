"""The layouts that tests compare, and which scenarios each of them runs."""

from tests.support import processes
from tests.support.processes import PYTHON

MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca mpi_yield_when_idle 1"
)
# name: (replicas, what comes before the command, its flags)
ALL = {
    "one_device": (1, (), ""),
    "mirrored_2": (2, (), "--num_gpus 2"),
    "mirrored_3": (3, (), "--num_gpus 3"),
    "workers_2": (2, (), "--num_workers 2"),
    "workers_3": (3, (), "--num_workers 3"),
    "workers_2x2": (4, (), "--num_workers 2 --num_gpus 2"),
    "gloo_2": (2, (PYTHON, "-m horovod.runner.launch --gloo -np 2"), ""),
    "gloo_3": (3, (), "--distribution_strategy horovod --num_gpus 3"),
    "mpi_2": (2, (MPIRUN, "-np 2"), ""),
    "mpi_3": (3, (MPIRUN, "-np 3"), ""),
}
WITH_CASES = ["one_device", "mirrored_2", "workers_2", "workers_2x2", "gloo_3"]
WITH_MODELS = ["one_device", "mirrored_2", "workers_2", "workers_3", "gloo_2", "gloo_3"]
STOPS, FINISHES = "workers_2", "gloo_3"  # A run goes from the first to the second.


def replicas(name):
    return ALL[name][0]


def launch(name, root):
    if name.startswith(("gloo", "mpi")):
        processes.require_horovod(mpi=name.startswith("mpi"))
    _, launcher, flags = ALL[name]
    command = (
        PYTHON,
        "-m tests.support.scenarios --deterministic",
        flags,
        "--model_dir",
        root / name,
    )
    return processes.finish(*launcher, *command, cwd=root, timeout=550)

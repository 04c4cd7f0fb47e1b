"""The layouts that tests compare, and which scenarios each of them runs."""

import json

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
    "workers_2x2": (4, (), "--num_workers 2 --num_gpus 2"),
    "gloo_2": (2, (PYTHON, "-m horovod.runner.launch --gloo -np 2"), ""),
    "gloo_3": (3, (), "--distribution_strategy horovod --num_gpus 3"),
    "mpi_2": (2, (MPIRUN, "-np 2"), ""),
}
WITH_CASES = ["one_device", "mirrored_2", "workers_2", "gloo_3"]
# The larger models take long to trace in each process. The mock's tests have them mirrored too.
WITH_MODELS = ["one_device", "workers_2", "gloo_2"]
STOPS, FINISHES = "workers_2", "gloo_3"  # A run goes from the first to the second.


def replicas(name):
    return ALL[name][0]


def assert_same_run(ours, reference):
    assert (ours["weights_sha256"], ours["eval"]) == (
        reference["weights_sha256"],
        reference["eval"],
    )


class Launches:
    """Runs the scenarios in a layout when a test first asks for it."""

    def __init__(self, root):
        self._root, self._launched = root, {}

    def observed(self, name):
        if name == FINISHES:
            self.observed(STOPS)
        if name not in self._launched:
            self._launch(name)
        done = self._launched[name]
        assert done.status == 0, done.output
        return json.loads((self._root / name / "observed.json").read_text())

    def _launch(self, name):
        if name.startswith(("gloo", "mpi")):
            processes.require_horovod(mpi=name.startswith("mpi"))
        _, launcher, flags = ALL[name]
        command = (PYTHON, "-m tests.support.scenarios --deterministic", flags)
        with processes.Process(
            *launcher, *command, "--model_dir", self._root / name, cwd=self._root
        ) as launch:
            self._launched[name] = launch  # So that one that hangs is not started again.
            launch.finish(timeout=900)

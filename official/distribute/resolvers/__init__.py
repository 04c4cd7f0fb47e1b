"""Finds this process's place among the workers, from flags and from the launcher's environment."""

import os
from collections.abc import Mapping, Sequence

from official.distribute.cluster import LAUNCHER_VARIABLE, Cluster
from official.distribute.resolvers import host_list, ranks, slurm, tf_config, values
from official.errors import UserError


def find_cluster(
    worker_hosts: Sequence[str] = (),
    task_index: int | None = None,
    env: Mapping[str, str] = os.environ,
) -> Cluster | None:
    """Returns the cluster that this process was started in, if any."""
    if worker_hosts or task_index is not None:
        if not worker_hosts or task_index is None:
            raise UserError("--worker_hosts and --task_index go together.", advice="Give both.")
        return host_list.resolve("--worker_hosts", worker_hosts, task_index, "--task_index")
    if cluster := ranks.resolve(env):
        return cluster
    if env.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return tf_config.resolve(env["TF_CONFIG"])
    if LAUNCHER_VARIABLE in env or slurm.is_in_terminal(env):
        return None
    # Only `srun` sets the step's variables; a batch script's own shell is a single process.
    if "SLURM_STEP_NUM_TASKS" in env and values.number(env, "SLURM_STEP_NUM_TASKS") > 1:
        return slurm.resolve(env)
    ranks.refuse_unknown_launcher(env)
    return None

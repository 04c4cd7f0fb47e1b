"""The batch script, with scripts in place of Slurm's commands."""

import os
import subprocess

import pytest

from tests.support import ROOT


def submit(folder, status, **env):
    """Returns the script's status, and the commands that it ran."""
    bodies = {"srun": f'echo "srun on $SRUN_CPUS_PER_TASK cores"; exit {status}'}
    bodies["scontrol"] = 'echo "$@"'
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    env |= {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "utils/train.sbatch", "official.mnist"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    return done.returncode, done.stdout


@pytest.mark.parametrize(
    ("status", "restarts", "is_requeued"),
    [(0, 0, False), (2, 0, False), (1, 0, True), (75, 9, True), (75, 10, False)],
)
def test_only_what_may_work_next_time_is_requeued(tmp_path, status, restarts, is_requeued):
    returned, output = submit(tmp_path, status, SLURM_RESTART_COUNT=str(restarts))
    assert (returned, "requeue 7" in output) == (status, is_requeued)


def test_the_workers_get_the_jobs_cores(tmp_path):
    assert "srun on 12 cores" in submit(tmp_path, 0, SLURM_CPUS_PER_TASK="12")[1]

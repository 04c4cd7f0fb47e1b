"""`utils/train.sbatch` under a real Slurm of one node, whose daemons run on loopback."""

import contextlib
import getpass
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from official.distribute.cluster import split_address
from tests.clusters import fit_script
from tests.support import ROOT, processes, require, run, slow_toy, words
from tests.support.processes import PYTHON, Process

pytestmark = pytest.mark.slow

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits until its credential has expired, by default for two minutes.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def slurm():
    """Returns a function that runs one of Slurm's commands, and returns its output."""
    path = os.pathsep.join([str(PYTHON.parent), os.environ["PATH"], "/usr/sbin"])
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    is_installed = all(shutil.which(program, path=path) for program in programs)
    require(is_installed, "Slurm is not installed: `make test-clusters` does that on Debian")

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Sockets need it short.
        for name in ("state", "spool"):
            (folder / name).mkdir()
        ports = [split_address(address)[1] for address in processes.free_addresses(2)]
        config = CONFIG.format(
            host=socket.gethostname().partition(".")[0],
            controller_port=ports[0],
            node_port=ports[1],
            user=getpass.getuser(),
            folder=folder,
        )
        (folder / "slurm.conf").write_text(config)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        env = {"PATH": path, "SLURM_CONF": str(folder / "slurm.conf")}

        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        stack.enter_context(Process("munged --foreground --force", *options, env=env))
        assert processes.until((folder / "munge.socket").exists, 30)
        controller = stack.enter_context(Process("slurmctld -D", env=env))
        node = stack.enter_context(Process("slurmd -D -N localhost", env=env))
        # Jobs get the environment of `sbatch`. With the node's mark, they are ended with it.
        jobs_env = node.environment

        def command(*parts):
            done = subprocess.run(
                words(*parts), env=jobs_env, capture_output=True, text=True, timeout=60
            )
            return done.stdout.strip() or done.stderr

        is_up = processes.until(lambda: command("sinfo --noheader --format %T") == "idle", 60)
        assert is_up, controller.output + node.output
        yield command


def train_stop_and_resume(slurm, sign_of_training, *program):
    """Returns the hash of the run's last weights."""
    Path("hold-train").touch()
    job = slurm("sbatch --parsable --ntasks 2", ROOT / "utils/train.sbatch", *program)
    assert job.isdigit(), job
    log = Path(f"slurm-{job}.out")

    def field(name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol show job", job))[1]

    def wait_until(condition):
        has_ended = ("COMPLETED", "FAILED")
        processes.until(lambda: condition() or field("JobState") in has_ended, 300)
        assert condition(), log.read_text()

    wait_until(lambda: sign_of_training(log))
    slurm("scancel --signal TERM", job)  # As --signal does before the time limit.
    wait_until(lambda: field("Restarts") == "1")
    Path("hold-train").unlink()
    wait_until(lambda: field("JobState") == "COMPLETED")

    assert field("Restarts") == "1", log.read_text()
    [saved] = set(re.findall(r"Stopped and saved at step (\d+)", log.read_text()))
    assert f"Resuming at step {saved}." in log.read_text()
    results = json.loads(Path(f"runs/slurm-{job}/results.json").read_text())
    assert (results["strategy"], results["num_replicas"]) == ("multi_worker_mirrored", 2)
    assert 0 < int(saved) < results["step"]
    return results["weights_sha256"]


def test_a_task_is_stopped_and_requeued_and_ends_in_the_undisturbed_hash(slurm):
    def has_trained(log):
        return log.exists() and "step 2 " in log.read_text()

    resumed = train_stop_and_resume(slurm, has_trained, "tests.support.slow_toy", slow_toy.FLAGS)
    task = slow_toy.SlowSettings, slow_toy.load_task()
    assert resumed == run(task, slow_toy.FLAGS)["weights_sha256"]


def test_so_is_a_keras_script(slurm):
    resumed = train_stop_and_resume(slurm, lambda _: Path("trains").exists(), fit_script.__name__)
    fit_script.fit("alone")
    assert resumed == json.loads(Path("alone/results.json").read_text())["weights_sha256"]

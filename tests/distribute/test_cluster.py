import contextlib
import json
import os
import subprocess

import pytest

from official.distribute import assembly, devices
from official.distribute.cluster import Cluster
from official.distribute.layout import Layout
from official.distribute.resolvers import find_cluster
from official.errors import UserError


def tf_config(workers=("a:1", "b:1"), kind="worker", index=0, **jobs):
    return json.dumps(
        {"cluster": {"worker": workers, **jobs}, "task": {"type": kind, "index": index}}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'cluster': {}}", "TF_CONFIG is not valid JSON"),
        ('{"cluster": {}}', 'under "task"'),
        (tf_config(index=2), r"task\.index in TF_CONFIG is 2"),
        (tf_config(index=-1), r"task\.index in TF_CONFIG is -1"),
        (tf_config(["a:1", "a:1"]), "a:1 twice"),
        (tf_config(["a"]), "host:port"),
        (tf_config("a:1"), r"cluster\.worker"),
        (tf_config(kind="chief"), r"task\.type"),
        (tf_config(ps=["c:1"]), r"cluster\.ps"),
        (tf_config(chief=["c:1"], master=["d:1"]), "both"),
        (tf_config(master=["c:1", "d:1"]), r"cluster\.master in TF_CONFIG has 2"),
    ],
)
def test_a_bad_tf_config_names_the_field(text, message):
    with pytest.raises(UserError, match=message):
        find_cluster(env={"TF_CONFIG": text})


def test_a_chief_task_comes_first():
    cluster = find_cluster(env={"TF_CONFIG": tf_config(index="0", chief=["a:2"])})
    assert (cluster.index, cluster.size, cluster.local_index, cluster.local_size) == (1, 3, 1, 2)


@pytest.mark.parametrize(("kind", "index"), [("master", 0), ("worker", 1)])
def test_kubeflows_master_is_the_chief(kind, index):
    cluster = find_cluster(env={"TF_CONFIG": tf_config(kind=kind, master=["m:1"])})
    assert (cluster.index, cluster.addresses) == (index, ("m:1", "a:1", "b:1"))


def slurm(nodes, tasks, node=1, local=1):
    names = (
        "STEP_NODELIST",
        "STEP_TASKS_PER_NODE",
        "NODEID",
        "LOCALID",
        "STEP_NUM_TASKS",
        "JOB_ID",
    )
    values = (nodes, tasks, node, local, 4, 77)
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


def test_slurm_gives_distinct_ports_and_a_rank_takes_the_gpu_it_sees(monkeypatch):
    cluster = find_cluster(env=slurm("n[08-09]", "2(x2)"))
    assert [address.split(":")[0] for address in cluster.addresses] == ["n08", "n08", "n09", "n09"]
    assert (len(set(cluster.addresses)), cluster.index, cluster.local_index) == (4, 3, 1)
    monkeypatch.setenv("SLURM_LOCALID", "1")
    assert devices.choose_gpus(Layout("any", None, cluster), visible=1) == [0]
    assert devices.choose_gpus(Layout("any", None, cluster), visible=2) == [1]


def test_slurms_other_notations():
    cluster = find_cluster(env=slurm("gpu7,r[1-2]n[3,10]", "1,2,1(x3)"))
    hosts = [address.split(":")[0] for address in cluster.addresses]
    assert hosts == ["gpu7", "r1n3", "r1n3", "r1n10", "r2n3", "r2n10"]


def test_a_batch_scripts_own_shell_is_no_cluster():
    assert find_cluster(env={"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) is None


@contextlib.contextmanager
def slurm_task(has_terminal):
    """Yields the id of a process that stands for the one that srun has started."""
    controller, terminal = os.openpty()
    command = ["bash", "-c", 'exec 3<>"$0"; echo ready; read']  # Opening a terminal adopts it.
    command.append(os.ttyname(terminal) if has_terminal else os.devnull)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as task:
        task.stdout.readline()
        yield str(task.pid)
    os.close(controller)
    os.close(terminal)


def test_the_shell_of_srun_pty_is_no_cluster_but_an_srun_from_it_is():
    env = slurm("n1", "4", node=0, local=0) | {"SLURM_PTY_PORT": "40000", "SLURM_PROCID": "0"}
    env |= {"PMI_RANK": "0", "PMI_SIZE": "4"}
    with slurm_task(has_terminal=True) as shell:
        assert find_cluster(env=env | {"SLURM_TASK_PID": shell}) is None
    with slurm_task(has_terminal=False) as wrapper:
        assert find_cluster(env=env | {"SLURM_TASK_PID": wrapper}).size == 4
    assert find_cluster(env=env | {"SLURM_TASK_PID": str(os.getpid())}).size == 4
    assert find_cluster(env=env | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}).index == 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"PMI_RANK": "0"}, "PMI_RANK is set, but not PMI_SIZE"),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, "PMI_RANK is set, but not MPI_LOCALRANKID"),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "LOCAL_RANK"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK is '1', so this is one of several"),
        ({"PALS_RANKID": "3"}, "PALS_RANKID"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "WORLD_SIZE"),
    ],
)
def test_ranks_that_cannot_find_each_other_do_not_train_apart(env, message):
    with pytest.raises(UserError, match=message):
        find_cluster(env=env)


def test_a_kind_of_task_without_replicas_is_passed_over():
    cluster = {"ps": [], "worker": ["a:1", "b:1"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}})
    assert find_cluster(env={"TF_CONFIG": config}).size == 2


def test_a_lone_rank_runs_and_so_do_ranks_with_addresses():
    assert find_cluster(env={"PMI_RANK": "0", "PMI_SIZE": "1"}) is None
    assert find_cluster(["a:1", "b:1"], 1, env={"PMI_RANK": "1", "PMI_SIZE": "2"}).index == 1


def test_a_pod_that_is_late_is_worth_another_try(monkeypatch):
    by_hand = assembly._explain_absence(Cluster(size=2), timeout=1)
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "0")
    in_a_job = assembly._explain_absence(Cluster(size=2), timeout=1)
    assert (by_hand.status, in_a_job.status) == (2, 1)

import json

import pytest

from official.distribute import devices
from official.distribute.cluster import find_cluster
from official.distribute.layout import Layout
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
    ],
)
def test_a_bad_tf_config_names_the_field(text, message):
    with pytest.raises(UserError, match=message):
        find_cluster(env={"TF_CONFIG": text})


def test_a_chief_task_comes_first():
    cluster = find_cluster(env={"TF_CONFIG": tf_config(index="0", chief=["a:2"])})
    assert (cluster.index, cluster.size, cluster.local_index, cluster.local_size) == (1, 3, 1, 2)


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

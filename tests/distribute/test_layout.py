import json
import os
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from official.command import process
from official.distribute import devices, launcher
from official.distribute.cluster import Cluster
from official.distribute.layout import Layout, choose_layout
from official.errors import UserError
from official.utils.misc.distribution_utils import get_distribution_strategy
from tests.support.toy import ToySettings

TF_CONFIG = {
    "TF_CONFIG": json.dumps(
        {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}
    )
}
RANKS = {
    "HOROVOD_RANK": "3",
    "HOROVOD_SIZE": "4",
    "HOROVOD_LOCAL_RANK": "1",
    "HOROVOD_LOCAL_SIZE": "2",
}


@pytest.fixture(autouse=True)
def horovod_is_found(monkeypatch):
    monkeypatch.setattr("official.distribute.layout.find_spec", lambda name: True)


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (("auto", None, 1), {}, ("one_device", None, 0)),
        (("auto", 0, 1), {}, ("one_device", 0, 0)),
        (("auto", 2, 1), {}, ("mirrored", 2, 0)),
        (("auto", -1, 1), {}, ("mirrored", -1, 0)),
        (("auto", 2, 3), {}, ("multi_worker_mirrored", 2, 3)),
        (("auto", 2, 1), TF_CONFIG, ("multi_worker_mirrored", 2, 0)),
        (("auto", 2, 1), RANKS, ("horovod", 1, 0)),
        (("horovod", 2, 1), {}, ("horovod", 1, 2)),
        (("horovod", 2, 3), {}, ("horovod", 1, 6)),
        (("horovod", 0, 2), {}, ("horovod", 0, 2)),
    ],
)
def test_flags_and_launchers_give_the_documented_layout(arguments, env, expected):
    layout = choose_layout(*arguments, env=env)
    assert (layout.strategy, layout.num_gpus, layout.workers_to_start) == expected


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (("tpu",), {}, "Unknown distribution strategy"),
        (("one_device", 2), {}, "runs on one device"),
        (("off", 2), {}, "runs on one device"),
        (("mirrored", 1, 2), {}, "runs in one process"),
        (("mirrored",), TF_CONFIG, "TF_CONFIG asks for several"),
        (("auto", 4), RANKS, "started 2 ranks"),
        (("auto", 1, 3), TF_CONFIG, "already one of 2"),
        (("horovod",), TF_CONFIG, "horovodrun"),
        (("multi_worker_mirrored",), RANKS, "start Horovod ranks"),
    ],
)
def test_contradictions_are_refused(arguments, env, message):
    with pytest.raises(UserError, match=message):
        choose_layout(*arguments, env=env)


def test_missing_horovod_names_the_installer(monkeypatch):
    monkeypatch.setattr("official.distribute.layout.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"utils/install_horovod\.py"):
        choose_layout("horovod", env={})


@pytest.mark.parametrize(
    ("num_gpus", "local", "visible", "chosen"),
    [
        (None, (0, 1), 4, [0]),
        (0, (0, 1), 4, []),
        (-1, (0, 1), 3, [0, 1, 2]),
        (2, (1, 2), 4, [2, 3]),
        (-1, (1, 2), 4, [2, 3]),
        (1, (3, 4), 4, [3]),
    ],
)
def test_local_workers_get_separate_gpus(num_gpus, local, visible, chosen):
    layout = Layout("any", num_gpus, Cluster(local_index=local[0], local_size=local[1]))
    assert devices.choose_gpus(layout, visible) == chosen


@pytest.mark.parametrize("resources", ["gres/gpu:4", "cpu=8,gres/gpu=4", "gres:gpu:a100:4"])
def test_a_slurm_task_takes_all_the_gpus_that_are_its_own(resources, monkeypatch):
    monkeypatch.setenv("SLURM_TRES_PER_TASK", resources)
    layout = Layout("any", -1, Cluster(size=2, local_index=1, local_size=2))
    assert devices.choose_gpus(layout, 4) == [0, 1, 2, 3]


def test_nccl_stays_on_loopback_only_on_one_machine():
    def interface(**cluster):
        layout = Layout("any", 2, Cluster(**cluster))
        return process.environment(ToySettings(), layout).get("NCCL_SOCKET_IFNAME")

    assert interface() == interface(size=2, local_size=2) == "lo"
    assert interface(size=2) is interface(is_elastic=True) is None


@pytest.mark.parametrize(("dtype", "value"), [("fp32", None), ("fp16", "1"), ("bf16", "1")])
def test_persistent_batch_norm_is_for_16_bits(dtype, value, monkeypatch):
    name = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"
    monkeypatch.delenv(name, raising=False)
    assert process.environment(ToySettings(dtype=dtype), Layout("any", 1)).get(name) == value


def test_too_few_gpus_and_an_unusable_card_are_errors(monkeypatch):
    with pytest.raises(UserError, match=r"needs 2 GPUs .* sees 1"):
        devices.choose_gpus(Layout("mirrored", 2), 1)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr(devices, "_has_nvidia_card", lambda: True)
    with pytest.raises(UserError, match="and-cuda"):
        get_distribution_strategy()


@pytest.mark.parametrize(("name", "num_gpus"), [("off", 0), ("one_device", 1), ("mirrored", 3)])
def test_every_name_gives_a_strategy(name, num_gpus):
    strategy = get_distribution_strategy(name, num_gpus)
    assert isinstance(strategy, tf.distribute.Strategy)
    assert strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None) == max(num_gpus, 1)


def test_each_local_worker_gets_a_mig_slice_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    write = "import json, os; json.dump(dict(os.environ), open(f'{os.getpid()}.json', 'w'))"
    layout = choose_layout(num_workers=2, env={})
    launcher.launch([sys.executable, "-c", write], layout, timeout=60)

    environments = [json.loads(path.read_text()) for path in Path().glob("*.json")]
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in environments) == ["MIG-a", "MIG-b"]
    for env in environments:
        monkeypatch.setattr(os, "environ", env)
        assert devices.choose_gpus(choose_layout(env=env), visible=1) == [0]

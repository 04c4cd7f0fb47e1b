"""`distribution_utils` as the scripts of tensorflow/models call it."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import tensorflow as tf

from official.errors import UserError
from official.utils.misc import distribution_utils
from tests.support import processes
from tests.support.processes import PYTHON

SCRIPT = """
import sys
import tensorflow as tf
from official.utils.misc import distribution_utils

num_workers = distribution_utils.configure_cluster(sys.argv[1], int(sys.argv[2]))
strategy = distribution_utils.get_distribution_strategy(
    distribution_strategy="default", num_gpus=0, num_workers=num_workers, tpu_address=None
)
with distribution_utils.get_strategy_scope(strategy):
    share = tf.Variable(distribution_utils.per_replica_batch_size(6, num_workers))
print("batch", int(strategy.reduce("SUM", strategy.run(share.read_value), axis=None)))
"""


@pytest.mark.slow
def test_a_script_runs_on_two_workers():
    Path("script.py").write_text(SCRIPT)
    hosts = ",".join(processes.free_addresses(2))
    with (
        processes.Process(PYTHON, "script.py", hosts, 0) as chief,
        processes.Process(PYTHON, "script.py", hosts, 1) as worker,
    ):
        for process in (chief, worker):
            assert "batch 6" in process.finish().output


def test_configure_cluster_sets_tf_config_once():
    with mock.patch.dict(os.environ):
        assert (distribution_utils.configure_cluster(), os.environ.get("TF_CONFIG")) == (1, None)
        with pytest.raises(ValueError, match="task_index"):
            distribution_utils.configure_cluster("a:1,b:1")
        with pytest.raises(UserError, match="host:port"):
            distribution_utils.configure_cluster("a,b", 0)
        assert distribution_utils.configure_cluster("a:1, b:1", 1) == 2
        assert distribution_utils.configure_cluster("c:1") == 2
        assert json.loads(os.environ["TF_CONFIG"]) == {
            "cluster": {"worker": ["a:1", "b:1"]},
            "task": {"type": "worker", "index": 1},
        }


def test_per_replica_batch_size():
    assert [distribution_utils.per_replica_batch_size(12, n) for n in (0, 1, 4)] == [12, 12, 3]
    with pytest.raises(ValueError, match="--batch_size=10"):
        distribution_utils.per_replica_batch_size(12, 5)


def test_no_strategy_has_a_scope_too():
    with distribution_utils.get_strategy_scope(None):
        assert not tf.distribute.has_strategy()


def test_workers_that_do_not_exist_are_refused():
    with pytest.raises(UserError, match="num_workers is 2"):
        distribution_utils.get_distribution_strategy("mirrored", num_workers=2)

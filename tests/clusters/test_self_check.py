"""Collectives are right where TensorFlow's own are not, and a wrong one stops the run."""

import json
from pathlib import Path

import pytest

from tests.distribute import planted
from tests.support import processes, run
from tests.support.processes import PYTHON
from tests.support.toy import ToySettings

pytestmark = pytest.mark.slow
FLAGS = "--deterministic --batch_size 32 --learning_rate 0.3"


def launch(flags):
    return processes.finish(PYTHON, "-m tests.distribute.planted --model_dir run", FLAGS, flags)


@pytest.mark.parametrize("fault", ["all-to-all", "all-reduce", "gather"])
def test_a_planted_fault_is_named_before_the_first_step(fault, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    done = launch("--num_workers 2")
    assert done.status == 2, done.output
    assert done.output.count("a wrong answer") == 1
    assert f"The {fault} " in done.output and "--distribution_strategy" in done.output
    assert not list(Path().glob("run/checkpoints/*"))


@pytest.mark.parametrize(
    "layout", ["--num_workers 2 --num_gpus 16", "-ds multi_worker_mirrored --num_gpus 3"]
)
def test_many_devices_or_no_cluster_give_the_bits_of_one_device(layout):
    done = launch(layout)
    assert done.status == 0, done.output
    expected = run((ToySettings, planted.load_task()), FLAGS)["weights_sha256"]
    assert json.loads(Path("run/results.json").read_text())["weights_sha256"] == expected

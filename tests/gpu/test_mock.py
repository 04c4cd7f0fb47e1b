"""The mock counts what arithmetic says, sees the faults that it is for, and says when it cannot."""

import pickle
from pathlib import Path

import pytest

from tests.gpu import launches
from tests.gpu.launches import mock_environment, mock_only
from tests.gpu.mock import Event, compiler
from tests.support import processes

PROGRAM = """
import pickle
import numpy as np
import tensorflow as tf
from tests.gpu import mock

def events_of(function, dtype):
    graph = tf.function(function)
    for _ in range(2):  # The first call builds kernels.
        mock.take_events()
        with tf.device("CPU:0"):
            values = tf.constant(np.ones([200, 200], dtype))
        with tf.device("GPU:1"):
            result = graph(values).numpy()
    return mock.take_events(), float(result.max())

seen = {
    "product": events_of(lambda x: x @ x, np.float32),
    "int32": events_of(lambda x: x + 1, np.int32),
    "no_kernel": events_of(lambda x: tf.gather(tf.cast(x, tf.uint8), [0, 1]), np.float32),
}
mock.set_dry_run(True)
seen["dry_product"] = events_of(lambda x: x @ x, np.float32)
with open("seen.pickle", "wb") as file:
    pickle.dump(seen, file)
"""
ELEMENTS = 200 * 200
BYTES = 4 * ELEMENTS


@pytest.mark.slow
@mock_only
def test_the_counts_of_small_graphs():
    Path("program.py").write_text(PROGRAM)
    done = processes.finish(processes.PYTHON, "program.py", env=mock_environment(gpus=2))
    assert done.status == 0, done.output
    seen = pickle.loads(Path("seen.pickle").read_bytes())

    events, largest = seen["product"]
    assert largest == 200
    assert sorted((e.kind, e.gpu, e.count, e.bytes) for e in events) == [
        ("from_gpu", 1, 1, BYTES),
        ("kernel", 1, 1, 3 * BYTES),
        ("to_gpu", 1, 1, BYTES),
    ]
    assert seen["dry_product"] == (events, 0)

    events, _ = seen["int32"]
    assert Event("host_kernel", 1, "AddV2", "int32", ELEMENTS, 1, 2 * BYTES + 4) in events
    events, _ = seen["no_kernel"]
    assert ("cpu_kernel", "GatherV2", ELEMENTS) in [(e.kind, e.name, e.elements) for e in events]


@pytest.mark.slow
@mock_only
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("NCCL's all-to-all", "The all-to-all gave replica 0 a wrong answer"),
        ("no ordering", "NCCL could hang"),
    ],
)
def test_what_nccl_gets_wrong_goes_wrong(fault, message):
    command = "-m tests.distribute.planted --deterministic --num_workers 2 --nocpu_fallback"
    env = mock_environment(gpus=2) | {"FAULT": fault}
    done = processes.finish(processes.PYTHON, command, env=env)
    assert done.status and message in done.output, done.output


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_compiler_that_fails_skips_with_the_reason_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setattr(compiler, "CACHE", Path("cache"))
    monkeypatch.setattr(launches, "_library_or_reason", launches._library_or_reason.__wrapped__)
    with pytest.raises(outcome.Exception, match=r"The mock GPU (does not compile|needs)"):
        mock_environment(gpus=1)
